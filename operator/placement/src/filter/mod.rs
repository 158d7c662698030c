//! Which GPUs a job may use.
//!
//! To add a filter, add an [`Obstacle`], list it in `Obstacle::ALL`, and check for it in `checks.rs`.
//! A waiting job's status then counts the GPUs under it. `feasible.rs` applies the checks to the fleet,
//! and adds the two that depend on the model's size and its recent out-of-memory errors.

mod checks;
mod feasible;
mod obstacle;

pub use self::checks::Filter;
pub use self::feasible::{Feasible, FeasibleSets};
pub use self::obstacle::{Obstacle, Tally};
