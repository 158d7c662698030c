//! Replays a trace through the real planner, on a model of the operator and its workers.
//!
//! ```text
//! Trace ─▶ replay ── arrivals, reports, what each GPU shows ─▶ control ─▶ plan()
//!            ▲                                                    │
//!            └───────────────────── orders ───────────────────────┘
//! ```
//!
//! Only `replay` and `worker` hold the trace. `control` is given a job when it arrives and its
//! times when it has finished, and no type that crosses to it can hold a run time before then.
//!
//! A worker runs one task at a time, and a load occupies its GPU. Every load takes the same time:
//! the host-memory tier, which makes some real loads quicker, is not modelled.

mod control;
mod outcome;
mod replay;
mod trace;
mod worker;

use warmset_core::Policy;

pub use self::outcome::{Activity, Replay, Span, Summary};
pub use self::replay::replay;
pub use self::trace::{Request, Synthetic, Trace};
use crate::{Expression, Time};

#[derive(Clone, Debug)]
pub struct Cluster {
    pub gpus: Vec<Hardware>,
    pub models_per_gpu: usize,
    /// What each model takes of a GPU's memory.
    pub model_bytes: u64,
    pub load: Time,
    /// How long a worker's pod takes to start.
    pub start: Time,
    /// How long an idle worker is kept. With none, for ever.
    pub idle_limit: Option<Time>,
    /// For `WeightedRandom`.
    pub seed: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    pub product: String,
    /// A job takes its time in the trace divided by this. It also stands for the GPU's compute
    /// capability and its weight.
    pub speed: f64,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug)]
pub enum Strategy {
    /// Any but `Custom`.
    Policy(Policy),
    Custom(Expression),
    /// What a `batch/v1` Job does: first come, first served, with a start and a load each time.
    PodPerJob,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no GPU has the memory for one model")]
    NothingFits,
    #[error(transparent)]
    Expression(#[from] crate::ExpressionError),
}
