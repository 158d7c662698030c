//! The planner: a pure function from a snapshot, what has been learnt and a time to decisions, each
//! with its reason. The [`simulator`] replays a trace through the same code.
//!
//! It has no clock, no I/O and no Kubernetes types. For each waiting job, [`plan`] asks
//!
//! 1. `queue` whose turn it is;
//! 2. `reach` which GPUs the job may use, with the rest counted by `filter`'s reasons;
//! 3. `fastest` or `policy` which of those it gets or, if none is idle, `preempt` whose it takes;
//! 4. `turns` whether the worker that it would replace is too new for that.
//!
//! Setting out takes O(n log n) in GPUs and jobs. After that a job that must wait looks at no GPU,
//! `Fastest` prices a few dozen, and the other policies look once at each.

#![expect(
    clippy::cast_precision_loss,
    reason = "counts and sizes become floats only to make estimates"
)]

mod choice;
mod decision;
mod fastest;
mod filter;
mod fleet;
mod learner;
mod planner;
mod policy;
mod preempt;
mod quality;
mod queue;
pub mod ranges;
mod reach;
pub mod simulator;
mod snapshot;
mod teams;
mod turns;
mod updates;
mod volumes;

pub use decision::{Assignment, Decision, Outcome, Prefetch, Wait, Warmth, Why};
pub use filter::{Obstacle, Tally};
pub use learner::{Learner, Observation};
pub use planner::{Plan, REPLAN_AFTER, plan};
pub use policy::{Expression, ExpressionError};
pub use quality::{Candidate, Cause, Choice, Haste, Switch};
pub use snapshot::{
    Gpu, Health, Job, Memory, Node, NodeState, Resident, Scope, Snapshot, Taint, Task, Time,
    Worker, WorkerAge,
};
pub use teams::{Limits, Teams};
pub use volumes::{NodeAffinity, Requirement, Volumes};
