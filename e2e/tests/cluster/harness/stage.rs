//! Says which scenarios may run at the same time.

use super::devices::Devices;
use super::node::Node;
use super::tenant::Tenant;

pub struct Scenario {
    pub name: &'static str,
    pub run: fn(&Tenant),
}

/// One configuration of the chart, and the scenarios that need it. Its tracks run at the same time.
pub struct Stage {
    pub(super) devices: Devices,
    /// More chart values, written as for `helm --set`.
    pub(super) settings: String,
    pub(super) tracks: Vec<(Scope, Vec<Scenario>)>,
}

/// The GPUs that each scenario of a track has to itself. Except in [`Self::Cluster`], its jobs are
/// pinned to them.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Every GPU, so it must be its stage's only track.
    Cluster,
    /// The GPUs of the control plane's node.
    ControlPlaneNode,
    /// The GPUs of the other node.
    WorkerNode,
    /// Slot 0 of both nodes.
    FirstSlots,
    /// Two of the other slots of the control plane's node. As many scenarios run at once as there
    /// are such pairs.
    SpareSlots,
}

impl Stage {
    pub fn new(devices: Devices, settings: &str) -> Self {
        Self {
            devices,
            settings: settings.to_owned(),
            tracks: Vec::new(),
        }
    }

    /// Adds scenarios that start in the order given.
    pub fn track(mut self, scope: Scope, scenarios: Vec<Scenario>) -> Self {
        self.tracks.push((scope, scenarios));
        self
    }
}

impl Scope {
    /// One set of GPUs for each scenario that may run at once.
    pub(super) fn gpu_sets(self, devices: Devices) -> Vec<Vec<String>> {
        let all = devices.gpus();
        let (near, far): (Vec<_>, Vec<_>) =
            (all.iter().cloned()).partition(|gpu| Node::of(gpu) == Node::control_plane());
        match self {
            Self::Cluster => vec![all],
            Self::ControlPlaneNode => vec![near],
            Self::WorkerNode => vec![far],
            Self::FirstSlots => vec![vec![near[0].clone(), far[0].clone()]],
            Self::SpareSlots => near[1..].chunks_exact(2).map(<[_]>::to_vec).collect(),
        }
    }
}
