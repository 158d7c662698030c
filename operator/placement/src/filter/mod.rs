//! Which GPUs a job may use.
//!
//! To add a filter, add an [`Obstacle`], list it in `Obstacle::ALL`, and check for it in `checks.rs`.
//! A waiting job's status then counts the GPUs under it. `feasible.rs` applies the checks to the fleet,
//! and adds those that depend on the sizes of the worker and the model, on recent out-of-memory errors
//! and on `quota.rs`.

mod checks;
mod feasible;
mod need;
mod obstacle;
mod quota;

pub use self::checks::Filter;
pub use self::feasible::{Feasible, FeasibleSets, groups};
pub use self::need::Need;
pub use self::obstacle::{Obstacle, Tally};
pub use self::quota::Quotas;
