//! The plugin's folder on the node.
//!
//! ```text
//! slots.json                          which GPU has which slot
//! faults.json                         what has gone wrong on each device
//! v1/caches/<namespace>.<uid>/        a worker's only writable mount
//! v1/trash/                           a model or a compile cache that is being removed
//! v1/locks/<device>                   mounted read-only
//! v1/sockets/<slot>/<lease>/          mounted read-only, and only into that lease's pod. A worker with
//!                                     several slots has its first slot's, with the others' locks in it
//! v1/links/<device ID>/<random>/      in shared allocation, links to a worker's three mounts
//! ```
//!
//! A tenant can change only what is inside its cache, so the plugin never follows a link that a
//! tenant has made. If a former worker is still alive, its socket folder has been removed, so it
//! cannot reach the plugin.

mod layout;
mod links;
pub mod record;
pub mod selinux;

pub use layout::{Mounts, Owner, SlotDevices, StateDir, Tenant, device_name};
