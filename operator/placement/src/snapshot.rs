//! All that the planner knows of the present. Nothing here can hold a job's true run time.

use std::collections::{BTreeMap, HashMap};

use warmset_core::{
    Footprint, ModelKey, Placement, Policy, Priority, Profile, Sizing, Tier, Workload,
};

use crate::{Expression, Teams, Volumes};

/// The time since an epoch of the caller's choosing.
pub type Time = std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Snapshot<'a> {
    pub nodes: Vec<Node<'a>>,
    /// Of equally good GPUs, the first is chosen.
    pub gpus: Vec<Gpu<'a>>,
    /// The jobs that need a GPU. Of equally old ones, the first goes first.
    pub jobs: Vec<Job<'a>>,
    /// When each namespace was last given a GPU.
    pub last_served: HashMap<&'a str, Time>,
    /// When a namespace's job of each priority was last placed with [aged
    /// levels](crate::Assignment::aged_levels).
    pub last_promoted: HashMap<(&'a str, Priority), Time>,
    /// A job gains a level for each such time that it waits. With zero, none does.
    pub ageing: Time,
    /// With none, no namespace has a limit.
    pub teams: Option<&'a Teams>,
    /// The GPU that was last chosen [in turn](crate::Why::InTurn).
    pub last_in_turn: Option<&'a str>,
    /// With the time, it decides the draws of `WeightedRandom`.
    pub seed: u64,
}

impl Snapshot<'_> {
    pub(crate) fn max_gpus(&self, namespace: &str) -> Option<usize> {
        self.teams?.of(namespace).max_gpus
    }

    pub(crate) fn aged_levels(&self, since: Time, now: Time) -> u8 {
        let waited = now.saturating_sub(since).as_millis();
        let steps = waited.checked_div(self.ageing.as_millis()).unwrap_or(0);
        steps.try_into().unwrap_or(u8::MAX)
    }
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub name: &'a str,
    pub state: NodeState,
    /// How many more workers it has the CPU and memory for.
    pub room: usize,
    pub labels: Option<&'a BTreeMap<String, String>>,
    /// Those that keep pods away, less those that every worker tolerates.
    pub taints: Vec<Taint<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Ready,
    NotReady,
    Cordoned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taint<'a> {
    pub key: &'a str,
    pub value: &'a str,
    pub effect: &'a str,
}

#[derive(Clone, Debug)]
pub struct Gpu<'a> {
    pub name: &'a str,
    /// An index into the snapshot's nodes.
    pub node: usize,
    pub product: &'a str,
    /// Major and minor. A CPU slot has (0, 0).
    pub compute_capability: (u32, u32),
    /// `None` for a CPU slot, on which every model is taken to fit.
    pub memory: Option<Memory>,
    pub weight: u32,
    pub health: Health,
    pub schedulable: bool,
    /// Whether its node's kubelet offers it.
    pub offered: bool,
    /// The most models that its worker keeps on the GPU.
    pub max_models: usize,
    /// The most tasks that its worker takes at once, the running one included.
    pub max_tasks: usize,
    /// The worker that it has, or that its tasks are about to give it.
    pub worker: Worker<'a>,
    pub worker_age: WorkerAge,
    /// The tasks assigned to it, started or not, in the order in which they run.
    pub tasks: Vec<Task<'a>>,
    /// What its worker holds, and what its node keeps on disk.
    pub resident: Vec<Resident<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Sound,
    /// It rests after repeated failures, and comes back by itself.
    Degraded,
    Unhealthy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total_bytes: u64,
    /// The total, less what processes other than the worker use.
    pub usable_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Worker<'a> {
    None,
    /// It can run those of its namespace's jobs that have its profile.
    Usable {
        namespace: &'a str,
        profile: &'a Profile,
    },
    /// It was made with other settings, so any job replaces it once it is idle.
    Outdated,
    /// It is on its way out, and nothing says how long that takes.
    Stopping,
}

/// A namespace and a profile: what the jobs that share a worker have in common.
pub(crate) type Tenant<'a> = (&'a str, &'a Profile);

impl<'a> Worker<'a> {
    /// A usable one with no Secret, service account or claim.
    pub fn plain(namespace: &'a str) -> Self {
        let profile = Profile::PLAIN;
        Self::Usable { namespace, profile }
    }

    pub(crate) fn tenant(self) -> Option<Tenant<'a>> {
        match self {
            Self::Usable { namespace, profile } => Some((namespace, profile)),
            Self::None | Self::Outdated | Self::Stopping => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resident<'a> {
    pub model: ModelKey,
    /// As [`Job::lineage`].
    pub lineage: &'a ModelKey,
    pub tier: Tier,
    pub bytes: u64,
    /// Whose copy on disk it is. With none, it is the worker's.
    pub namespace: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub struct Task<'a> {
    pub namespace: &'a str,
    pub model: ModelKey,
    /// As [`Job::size`]. It is zero for a prefetch.
    pub size: u64,
    /// When it was assigned or, if later, when the task before it ended.
    pub since: Time,
    /// Whether it has, or had, to load its model. Until a report says, whether the GPU lacks it.
    pub cold: bool,
    /// Its job's, with its aged levels. With none, it cannot be preempted.
    pub priority: Option<Priority>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerAge {
    /// The GPU's tasks are waiting for it to start, so preempting them loses nothing.
    Starting,
    /// It has not yet run for long enough to pay for its start.
    New,
    /// It has, or there is no worker.
    Established,
}

/// The GPUs that a job may have, by the workers that they have now. A job whose new worker might not
/// start must not remove another's for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Any,
    /// Those whose worker can run it.
    OwnWorkers,
    /// The same, and those with no worker.
    OwnWorkersOrEmpty,
    /// Those with any worker of its namespace.
    OwnNamespace,
}

#[derive(Clone, Debug)]
pub struct Job<'a> {
    pub namespace: &'a str,
    pub profile: &'a Profile,
    pub volumes: Volumes<'a>,
    pub scope: Scope,
    /// Its own, or its namespace's highest if that is lower.
    pub priority: Priority,
    /// Not if something other than a GPU is known to keep it from running.
    pub may_preempt: bool,
    /// If it has been preempted: since when it has had nothing to show. That time ages it too, or it
    /// could be preempted for ever.
    pub thwarted_since: Option<Time>,
    /// For a batch that wants a GPU for its ranges: how many it has already. It takes the best that
    /// is idle, and no second one before its namespace's jobs that have none have had their turn.
    pub holds: Option<usize>,
    pub workload: Workload,
    pub model: &'a ModelKey,
    /// What its model shares with the revisions that it could overwrite.
    pub lineage: &'a ModelKey,
    /// What it says of its model's size.
    pub sizing: Sizing,
    /// What a worker measured for this very job. It goes before what was learnt from others.
    pub footprint: Option<&'a Footprint>,
    /// How much of its model its runtime can keep in host memory, if it can offload at all.
    pub max_offload_bytes: Option<u64>,
    /// How much it asks for, at least 1, in a unit that run time grows with: prompts × `maxTokens`.
    pub size: u64,
    pub created: Time,
    /// The end of its back-off after a failed attempt.
    pub not_before: Time,
    /// The GPUs on which its earlier attempts failed.
    pub failed_on: Vec<&'a str>,
    /// The GPUs on which its model has lately run out of memory. It gets one only if it may use no
    /// other.
    pub struck: Vec<&'a str>,
    /// Its own, or else the cluster's default.
    pub policy: Policy,
    /// Its pins, node selector and tolerations.
    pub placement: Option<&'a Placement>,
    /// Its expression, compiled once by the caller.
    pub expression: Option<&'a Expression>,
}

impl<'a> Job<'a> {
    pub(crate) fn tenant(&self) -> Tenant<'a> {
        (self.namespace, self.profile)
    }

    /// Whether its pins, node selector, tolerations, claims and scope let it use the GPU.
    pub fn may_use(&self, gpu: &Gpu, node: &Node) -> bool {
        let pins = self.placement.map_or(&[][..], |placement| &placement.gpus);
        (pins.is_empty() || pins.iter().any(|pin| pin == gpu.name))
            && node.refusal(self.placement, &self.volumes).is_none()
            && self.volumes.reach_gpu(gpu.name)
            && self.has_in_scope(gpu)
    }

    pub(crate) fn has_in_scope(&self, gpu: &Gpu) -> bool {
        let tenant = gpu.worker.tenant();
        match self.scope {
            Scope::Any => true,
            Scope::OwnWorkersOrEmpty if gpu.worker == Worker::None => true,
            Scope::OwnWorkers | Scope::OwnWorkersOrEmpty => tenant == Some(self.tenant()),
            Scope::OwnNamespace => tenant.is_some_and(|(namespace, _)| namespace == self.namespace),
        }
    }

    /// Whether it has waited so long that being fair to it counts for more than being efficient.
    pub(crate) fn is_overdue(&self, now: Time) -> bool {
        now > self.created + Time::from_mins(10)
    }

    pub(crate) fn failures_on(&self, gpu: &Gpu) -> usize {
        self.failed_on
            .iter()
            .filter(|&&name| name == gpu.name)
            .count()
    }
}
