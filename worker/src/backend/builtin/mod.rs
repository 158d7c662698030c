//! The built-in engine as a back end.
//!
//! ```text
//! loader ─▶ weights (headers, download, load) ─▶ model_cache (what stays in memory) ─▶ Builtin
//! ```

mod engine;
mod loader;
mod model_cache;
mod outline;
mod resident;
mod runtime_need;
mod weights;

pub use self::engine::Builtin;
pub use self::loader::Loader;
pub use self::runtime_need::cannot_run;
pub use self::weights::{Checkpoint, Measured};
