//! The user's storage: PVCs, buckets and local paths, behind one blocking interface.
//!
//! Wherever a file lies, it appears whole or not at all, it is durable once its write has returned,
//! and a read gives the version that was asked for or fails.
//!
//! ```text
//! StorageUri ─Storage::locate─▶ Location ─▶ Backend ─┬─ disk/     pvc:// and local paths
//!                                                    └─ bucket/ ─ Provider ── s3/
//! ```
//!
//! # Adding a scheme
//!
//! 1. Add it to `Scheme` in `warmset-core`, and to the URI rules in `warmset-crds`.
//! 2. Add a folder beside `s3/`. For a service that the `object_store` crate supports, it only builds
//!    a `Bucket` from the environment, and implements `Provider` for its credentials and its error
//!    messages. `bucket/` does the listing, reading, uploading and retrying. Any other kind of storage
//!    implements `Backend`.
//! 3. Give it an arm in [`Storage::locate`], in `schemes.rs`.

mod backend;
mod bucket;
mod cancel;
mod disk;
mod error;
mod location;
pub mod net;
mod s3;
mod schemes;
pub mod tls;

pub use self::backend::{Blocks, Entry, Stat};
pub use self::cancel::{CancelToken, Cancelled};
pub use self::error::{Access, Fault, StorageError};
pub use self::location::{Location, Reader, Writer};
pub use self::schemes::Storage;
