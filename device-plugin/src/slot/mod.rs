//! The node's slots: each one's device and `Gpu` object, and the sessions with the workers that hold them.
//!
//! [`NodeState`] makes every decision and does no I/O. It joins two halves that know little of each
//! other: the per-GPU state in `device`, and a [`Session`](crate::session::Session) for each worker.
//! The `driver` feeds it events, and carries out what it asks for through each slot's `io`.

mod device;
mod driver;
mod external_memory;
mod io;
mod socket_folders;
mod state;
mod status;
#[cfg(test)]
mod tests;

pub use device::View;
pub use driver::run;
pub use io::Shared;
pub use state::NodeState;
