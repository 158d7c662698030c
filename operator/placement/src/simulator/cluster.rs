//! The cluster that a trace is replayed on.

use warmset_core::Policy;

use crate::expression::{Expression, ExpressionError};
use crate::time::Time;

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
    /// What a `batch/v1` Job does: first come, first served, with a start and a load each time. A
    /// batch is split evenly among its workers, as an Indexed Job would split it.
    PodPerJob,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no GPU has the memory for one model")]
    NothingFits,
    #[error(transparent)]
    Expression(#[from] ExpressionError),
}
