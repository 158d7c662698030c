//! The life of a worker.
//!
//! A worker is identified by its namespace and its pod's name, from the moment that a task names it.
//! It runs on one node and holds a set of that node's GPUs, one lease for each.
//!
//! Usually its tasks list the set, and the pod is created once every lease is held. If they list no
//! GPU, the pod is created first, and the set is whatever is leased to the worker afterwards.

pub mod health;
pub mod idle;
pub mod lease;
pub mod progress;
pub mod schedulable;
