//! The planner: a pure function from a snapshot and a time to decisions, each with its reason.
//!
//! It has no clock, no I/O and no Kubernetes types. For each waiting job, [`plan`] goes through
//! three steps, a module each:
//!
//! 1. `queue` says whose turn it is;
//! 2. `filter` rules GPUs out, and counts them by reason;
//! 3. `policy` picks one of the rest.
//!
//! Setting out takes O(GPUs + jobs × log jobs). After that a placement looks once at each free GPU,
//! and a job that must wait looks at none.

mod filter;
mod planner;
mod policy;
mod queue;
mod snapshot;

pub use filter::{Obstacle, Tally};
pub use planner::{Decision, Outcome, plan};
pub use policy::Warmth;
pub use snapshot::{Gpu, Job, NodeState, Snapshot, Time, Worker};
