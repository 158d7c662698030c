//! From a pinned model to a loaded engine.
//!
//! ```text
//! Version ─┬─ with any to blend in ─open─▶ Model: outline (headers only), fetch, load
//!          └─ an adapter's ──────measure─▶ Adapter: fetch, load
//! ```

mod adapter;
mod model;
mod outline;

pub use self::adapter::Adapter;
pub use self::model::{Commits, FailedUpdate, Model, Versions, fingerprint};
