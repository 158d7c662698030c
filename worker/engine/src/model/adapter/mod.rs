//! Low-rank adapters, as PEFT saves them.
//!
//! An adapter makes a projection `x·Wᵀ + scale × x·Aᵀ·Bᵀ`. It is never merged into `W`, so the base
//! stays as it was loaded, quantised or not, and serves the next adapter.

mod any_model;
mod config;
mod lora;
mod outline;
mod targets;

pub use self::any_model::{adapter_rank, check_adapter};
pub(crate) use self::lora::Lora;
pub use self::outline::{AdapterFootprint, AdapterOutline};
pub(crate) use self::outline::{Site, open};
