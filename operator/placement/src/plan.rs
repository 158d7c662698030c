//! What the planner decides, and why. Each reason reads as part of a job's status.
//!
//! Jobs and GPUs are named by their indices in the snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use warmset_core::{ModelKey, Priority, Range, Size, Variant};

use crate::expression::ExpressionError;
use crate::filter::Tally;
use crate::snapshot::{Gpu, GpuQuota};
use crate::time::Time;

/// How many GPUs' names a message lists.
const MAX_NAMES: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Plan<'a> {
    /// In the order in which they were made, each taking those before it as carried out. A batch may
    /// have several.
    pub decisions: Vec<Decision<'a>>,
    /// For each job, how many more workers it could use once the plan is applied.
    pub vacancies: Vec<usize>,
    /// Each job whose pod must pass a dry run before it evicts a worker, with the GPU that it wants.
    pub dry_runs: Vec<(usize, usize)>,
    /// A GPU whose second task, a batch's range, is deleted so that another job gets its turn sooner.
    pub recall: Option<usize>,
    /// By job: the node whose GPUs are reserved for it, because it needs several at once. The caller
    /// passes it back as [`Job::reserved_node`](crate::Job::reserved_node).
    pub reservations: BTreeMap<usize, usize>,
    /// The first GPU of each idle worker that is removed.
    pub removals: BTreeSet<usize>,
    /// The namespaces that need quota for a worker, and have no idle worker to remove for it.
    pub short_of_quota: BTreeSet<&'a str>,
    pub prefetches: Vec<Prefetch<'a>>,
    /// The first GPU of each busy worker that downloads a waiting job's model, with that job.
    pub downloads: Vec<(usize, usize)>,
    pub scale_up: ScaleUp,
    /// When to plan again, even if nothing has changed.
    pub replan_at: Option<Time>,
    /// False if the snapshot's `max_actions` ran out before every job had had its turn.
    pub is_complete: bool,
}

#[derive(Clone, Debug)]
pub struct Decision<'a> {
    pub job: usize,
    /// Whether it is about one more worker for a batch that has one, or has just asked for one.
    pub is_extra: bool,
    pub outcome: Outcome<'a>,
}

#[derive(Clone, Debug)]
pub enum Outcome<'a> {
    Place(Assignment),
    /// A GPU is kept for the job, but its task must wait for a later plan: for a dry run, or to see
    /// where another task of this plan mounts a PVC.
    Defer,
    Wait(Wait<'a>),
    /// An earlier job is waiting to mount one of the job's PVCs.
    PvcWithheld,
    /// The job's back-off has not ended.
    BackOff,
    /// The job's model is cooling down.
    CoolDown,
    /// The job changes to another of its variants, and is placed by a later plan.
    Switch(&'a ModelKey, Cause),
    /// The job changes to workers with this many GPUs, and is placed by a later plan.
    Resize(usize),
    /// The job's expression is at fault.
    Reject(ExpressionError),
}

/// Why a job changes its variant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The present variant fits no GPU that the job may use.
    TooLarge,
    CoolingDown,
    /// An idle GPU would finish the job this much sooner than any would with the best variant, and
    /// the new variant's quality is at or above the threshold.
    Sooner {
        saves_seconds: f64,
        threshold: f64,
    },
    /// The reason for the present variant has passed.
    BetterCanRun,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The GPUs of the worker that runs the task. They are on one node.
    pub gpus: Vec<usize>,
    /// The node's other GPUs that would do as well, if kubelet has yet to choose the worker's GPUs.
    pub alternatives: Vec<usize>,
    /// The requests that the task answers, if the job asked for ranges.
    pub range: Option<Range>,
    pub warmth: Warmth,
    pub why: Why,
    /// The models to evict, least wanted first. With none named, the worker chooses.
    pub evict: Vec<ModelKey>,
    /// The levels that the job has gained by waiting. Its task keeps them against preemption.
    pub aged_levels: u8,
}

/// Reads on from "the GPU was chosen because".
impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.why {
            Why::Preempts { .. } if !self.warmth.keeps_worker() => {
                write!(f, "{}; its worker is replaced", self.why)
            }
            Why::Continues => self.why.fmt(f),
            _ => write!(f, "{}; {}", self.why, self.warmth),
        }
    }
}

/// A model for an idle GPU's present worker to load before any job asks for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefetch<'a> {
    pub gpu: usize,
    pub namespace: &'a str,
    pub model: &'a Variant,
    pub evict: Vec<ModelKey>,
    /// The waiting that it should spare later jobs, less what it should cause.
    pub saves_seconds: f64,
}

impl fmt::Display for Prefetch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.saves_seconds;
        write!(f, "prefetching should save {seconds:.1} s of waiting")
    }
}

/// The GPUs that the autoscaled pools should gain. Pools are named by their indices too.
#[derive(Clone, Debug, Default)]
pub struct ScaleUp {
    /// The most deserved first. Each stands for all the GPUs of one worker.
    pub gpus: Vec<NewGpu>,
    /// For each job that needs a new GPU, what becomes of its first request.
    pub verdicts: BTreeMap<usize, Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewGpu {
    pub pool: usize,
    /// The first job that waits for it. The others' workers are of the same size.
    pub job: usize,
    /// Whether one of its jobs can use no GPU that exists, however long it waits.
    pub is_urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// An index into [`ScaleUp::gpus`].
    Awaits(usize),
    /// This pool suits the job best, and can gain no more.
    PoolFull(usize),
    /// Its namespace may have at most this many GPUs.
    AtTeamLimit(usize),
    /// Its namespace's quota has no room for another of the pools' GPUs.
    OverQuota,
    NoPool(NoPool),
}

/// Why no pool suits a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPool {
    NotSelected,
    /// No pool that it may use has this `gpusPerNode`.
    TooFewGpus(usize),
    TooSmall {
        needed_bytes: u64,
        largest_bytes: u64,
    },
}

impl fmt::Display for NoPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NotSelected => f.write_str(
                "no pool's nodeSelector has all the labels that the job's placement.nodeSelector \
                 and its PVCs need",
            ),
            Self::TooFewGpus(gpus) => {
                write!(f, "no pool that the job may use has {gpus} GPUs on a node")
            }
            Self::TooSmall {
                needed_bytes,
                largest_bytes,
            } => write!(
                f,
                "the model needs {}, while the largest pool that the job may use has {} on a GPU",
                Size(needed_bytes),
                Size(largest_bytes)
            ),
        }
    }
}

/// What a GPU offers a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warmth {
    Warm,
    Parked,
    OtherRevision,
    EmptyWorker,
    OtherModel,
    NoWorker,
    OutdatedWorker,
    OtherNamespace,
    OtherProfile,
}

impl Warmth {
    /// Whether the job runs in the worker that the GPU has, or that its tasks are giving it.
    pub fn keeps_worker(self) -> bool {
        matches!(
            self,
            Self::Warm | Self::Parked | Self::OtherRevision | Self::EmptyWorker | Self::OtherModel
        )
    }
}

impl fmt::Display for Warmth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warm => "its worker holds the model",
            Self::Parked => "its worker has the model in host memory",
            Self::OtherRevision => "its worker holds an earlier revision, which gives way",
            Self::EmptyWorker => "its worker holds no model",
            Self::OtherModel => "its worker holds other models",
            Self::NoWorker => "it is empty",
            Self::OutdatedWorker => "its idle worker is out of date, and is replaced",
            Self::OtherNamespace => "its idle worker is another namespace's, and is replaced",
            Self::OtherProfile => {
                "its idle worker has another runtime, Secret, service account or set of GPUs, or lacks a PVC or the job's resources, and is replaced"
            }
        })
    }
}

/// What made the policy pick the GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Why {
    EarliestFinish {
        seconds: f64,
    },
    WarmAndIdle,
    Updates,
    SmallestEmpty,
    BehindWarm {
        tasks: usize,
    },
    MostHeadroom,
    InTurn,
    FewestTasks {
        tasks: usize,
    },
    MostMemoryFree,
    BestCompute,
    Drawn {
        weight: u32,
    },
    HighestValue {
        value: f64,
    },
    /// Another job would have replaced its worker, which has yet to pay for its start.
    KeepsNewWorker,
    /// The worker has the batch's ranges already.
    Continues,
    /// The GPU is too small, and no better one can be had.
    Offloads,
    /// Every task that the GPU has is stopped. The highest had this priority.
    Preempts {
        victim: Priority,
    },
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EarliestFinish { seconds } => {
                write!(f, "Fastest: it should finish in {seconds:.1} s")
            }
            Self::WarmAndIdle => f.write_str("Residency: it is warm and idle"),
            Self::Updates => f.write_str("Residency: it is idle, and has the model to update"),
            Self::SmallestEmpty => f.write_str("Residency: it is the smallest empty GPU that fits"),
            Self::BehindWarm { tasks } => {
                write!(f, "Residency: it is warm, with {tasks} in flight")
            }
            Self::MostHeadroom => f.write_str("Residency: it has the most headroom"),
            Self::InTurn => f.write_str("RoundRobin: it is next in turn"),
            Self::FewestTasks { tasks } => write!(f, "LeastLoaded: it has {tasks} in flight"),
            Self::MostMemoryFree => f.write_str("MostMemoryFree: it has the most free memory"),
            Self::BestCompute => f.write_str("BestCompute: it has the best compute capability"),
            Self::Drawn { weight } => write!(f, "WeightedRandom: it was drawn at weight {weight}"),
            Self::HighestValue { value } => write!(f, "Custom: its value, {value}, is the highest"),
            Self::KeepsNewWorker => f.write_str("its worker has only just started"),
            Self::Continues => f.write_str("it is working on the job already"),
            Self::Offloads => {
                f.write_str("no GPU that fits is idle or warm, and its runtime can offload")
            }
            Self::Preempts { victim } => {
                write!(f, "it preempts {victim} work")
            }
        }
    }
}

/// Why a job stays pending. The text holds no time, so it changes only when the cause does.
#[derive(Clone, Copy, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost every waiting job an allocation in every cycle"
)]
pub enum Wait<'a> {
    /// No GPU can take the job.
    RuledOut(Tally),
    /// A GPU is idle, but this busy one should finish the job sooner.
    Sooner { gpu: &'a str },
    /// `Residency` keeps the job for this GPU, which holds its model and has a full queue.
    Behind { gpu: &'a str },
    /// Its namespace has as many GPUs at work as it may, counting those `kept` for earlier jobs.
    AtLimit { max_gpus: usize, kept: usize },
    /// One of its workers alone would take its namespace past its limit.
    WiderThanLimit { gpus: usize, max_gpus: usize },
    /// Its namespace's quota has no room for a worker with so many GPUs.
    ShortOfQuota { gpus: usize, quota: GpuQuota<'a> },
    /// Its namespace has filled a quota that counts the GPUs which the job could use.
    OverQuota(GpuQuota<'a>),
    /// None of the job's pins names a GPU.
    UnknownGpu { pin: &'a str, gpus: &'a [Gpu<'a>] },
}

impl Wait<'_> {
    /// Whether the job will get a GPU with nobody's help.
    pub fn clears_by_itself(&self) -> bool {
        match self {
            Self::RuledOut(tally) => tally.clears_by_itself(),
            Self::Sooner { .. } | Self::Behind { .. } => true,
            Self::AtLimit { max_gpus, .. } => *max_gpus > 0,
            Self::OverQuota(quota) => quota.limit() > 0,
            Self::ShortOfQuota { gpus, quota } => quota.limit() >= *gpus,
            Self::UnknownGpu { .. } | Self::WiderThanLimit { .. } => false,
        }
    }
}

impl fmt::Display for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RuledOut(tally) => tally.fmt(f),
            Self::Sooner { gpu } => write!(
                f,
                "waiting for {gpu}, which should finish the job sooner than any idle GPU"
            ),
            Self::Behind { gpu } => {
                write!(f, "waiting for {gpu}, which is busy and holds the model")
            }
            Self::AtLimit { max_gpus, kept } => {
                write!(
                    f,
                    "the namespace may use at most {max_gpus} of the GPUs at once"
                )?;
                match kept {
                    0 => {}
                    1 => f.write_str(
                        ", and one is kept for a job of its own that has waited longer",
                    )?,
                    _ => write!(
                        f,
                        ", and {kept} are kept for its jobs that have waited longer"
                    )?,
                }
                f.write_str(": an admin sets its maxGpus in the chart's teams")
            }
            Self::WiderThanLimit { gpus, max_gpus } => write!(
                f,
                "each worker needs {gpus} GPUs, and the namespace may use at most {max_gpus} at \
                 once: an admin sets its maxGpus in the chart's teams"
            ),
            Self::ShortOfQuota { gpus, quota } => write!(
                f,
                "each worker needs {gpus} GPUs, and the ResourceQuota {} leaves {} of {} for all of \
                 the namespace's workers; an admin can raise the quota",
                quota.name,
                quota.limit(),
                quota.resource.key()
            ),
            Self::OverQuota(quota) => write!(f, "{quota}; an admin can raise the quota"),
            Self::UnknownGpu { pin, gpus } => {
                let names: Vec<_> = gpus.iter().take(MAX_NAMES).map(|gpu| gpu.name).collect();
                write!(f, "no GPU is named {pin:?}: ")?;
                match gpus.len() - names.len() {
                    _ if names.is_empty() => f.write_str("the cluster has none"),
                    0 => write!(f, "the GPUs are {}", names.join(", ")),
                    rest => write!(
                        f,
                        "the GPUs are {} and {rest} more, which `kubectl get gpus` lists",
                        names.join(", ")
                    ),
                }
            }
        }
    }
}
