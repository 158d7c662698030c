//! Which GPUs a job may use.
//!
//! To add a filter, add an [`Obstacle`], and check for it in `checks.rs`. Every stage of the planner
//! goes through that file, and a waiting job's status counts the GPUs under each obstacle.

mod checks;
mod feasible;
mod obstacle;

pub use self::checks::Filter;
pub use self::feasible::{Feasible, FeasibleSets};
pub use self::obstacle::{Obstacle, Tally};
