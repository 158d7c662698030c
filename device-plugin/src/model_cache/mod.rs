//! Keeps the node's model caches within their budget, keeps their disk from filling up, and clears
//! the caches of deleted namespaces.
//!
//! The disk is the only record, so a restart loses nothing. [`warmset_wire::cache`] has the rules
//! that stop a model from being removed while a worker uses it.

mod budget;
mod eviction;
mod folder;
mod manager;
mod requests;
#[cfg(test)]
mod tests;

pub use budget::parse_budget;
pub use eviction::{Disk, Usage};
pub use manager::{CacheHandle, CacheManager};
