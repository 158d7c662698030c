//! The planner: a pure function, [`plan()`], from a complete [`Snapshot`] to a complete [`Plan`].
//! It has no clock, no I/O and no Kubernetes types. The operator and the [`simulator`] both build a
//! snapshot and apply the plan, and neither makes a placement choice of its own.
//!
//! | module | holds |
//! | --- | --- |
//! | `snapshot`, `learner` | the input: the GPUs and jobs now, and what past tasks have shown |
//! | `plan` | the output |
//! | `cycle` | the steps from one to the other. Start reading here |
//! | `fleet` | the GPUs, as the decisions so far have left them |
//! | `queue` | which job goes next |
//! | `filter` | which GPUs a job may use |
//! | `gpu_sets` | which GPUs of one node a worker that needs several would take |
//! | `score` | which of those its policy prefers |
//! | `preempt` | which running work it may stop |
//! | `ranges` | which of a batch's requests each worker gets |
//! | `prefetch` | which models idle workers load |
//! | `download` | which models busy workers download |
//! | `scale_up` | which autoscaled pools gain GPUs |
//! | `expression` | the `Custom` policy's CEL |
//!
//! Setting up a cycle takes O(n log n) in GPUs and jobs. After that a job that must wait looks at no
//! GPU, `Fastest` prices a few dozen, and the other policies look once at each. A job that needs
//! several GPUs looks once at each when it is placed, and at one node's while it has a reservation.

#![expect(
    clippy::cast_precision_loss,
    reason = "counts and sizes become floats only to make estimates"
)]

mod cycle;
mod download;
mod expression;
mod filter;
mod fleet;
mod gpu_sets;
mod learner;
mod plan;
mod preempt;
mod prefetch;
mod queue;
mod ranges;
mod scale_up;
mod score;
pub mod simulator;
mod snapshot;
mod time;

pub use cycle::{plan, plan_observed};
pub use expression::{Expression, ExpressionError};
pub use filter::{Filter, Need, Obstacle, Tally};
pub use learner::{Learner, Observation};
pub use plan::{
    Assignment, Cause, Decision, NewGpu, NoPool, Outcome, Plan, Prefetch, ScaleUp, Verdict, Wait,
    Warmth, Why,
};
pub use ranges::{Batch, Member, Speed};
pub use snapshot::*;
pub use time::{Time, turn_end};
