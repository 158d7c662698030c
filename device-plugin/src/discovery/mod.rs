//! Finds the node's devices, and decides which of them Warmset offers.
//!
//! ```text
//! NVML ─▶ monitor ─▶ slot_record ─▶ presence ─▶ inventory ─▶ selection ─▶ the slots
//! ```
//!
//! The device `monitor` polls NVML. `slot_record` gives each GPU a slot number that survives
//! reboots, and `presence` keeps one failed poll from removing a GPU. `selection` then leaves out the
//! GPUs that an admin has excluded, or that another device plugin may allocate.

mod command;
mod inventory;
pub mod monitor;
mod presence;
mod selection;
pub mod slot_record;

pub use command::discover;
pub use inventory::{Inventory, Occupant};
pub use selection::{Selection, conflicting_resource};
