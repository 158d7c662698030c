//! All that the planner knows.

use std::collections::HashMap;

use warmset_core::ModelKey;

/// The time since an epoch of the caller's choosing.
pub type Time = std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Snapshot<'a> {
    /// Of equally good GPUs, the first is chosen.
    pub gpus: Vec<Gpu<'a>>,
    /// The jobs that need a GPU. Of equally old ones, the first goes first.
    pub jobs: Vec<Job<'a>>,
    /// When each namespace was last given a GPU.
    pub last_served: HashMap<&'a str, Time>,
}

#[derive(Clone, Debug)]
pub struct Gpu<'a> {
    pub name: &'a str,
    pub healthy: bool,
    pub schedulable: bool,
    pub node: NodeState,
    /// The namespace of the task assigned to it, whether or not that task has started.
    pub busy_for: Option<&'a str>,
    pub worker: Worker<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Ready,
    NotReady,
    Cordoned,
    /// It has a taint that workers do not tolerate.
    Tainted,
    /// Its kubelet does not offer this GPU.
    PluginNotReady,
}

/// The worker that holds a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Worker<'a> {
    None,
    /// It can run its namespace's jobs.
    Usable {
        namespace: &'a str,
        resident: Vec<ModelKey>,
    },
    /// It was made with other settings, so any job replaces it.
    Outdated,
    /// It is on its way out, and nothing says how long that takes.
    Stopping,
}

#[derive(Clone, Debug)]
pub struct Job<'a> {
    pub namespace: &'a str,
    pub model: &'a ModelKey,
    pub created: Time,
    /// The end of its back-off after a failed attempt.
    pub not_before: Time,
    /// The GPUs on which its earlier attempts failed.
    pub failed_on: Vec<&'a str>,
}
