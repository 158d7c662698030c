//! Why a GPU cannot take a job.

use std::fmt;

use crate::{Gpu, NodeState, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Busy,
    WorkerStopping,
    Unhealthy,
    Unschedulable,
    NodeNotReady,
    NodeCordoned,
    NodeTainted,
    PluginNotReady,
}

impl Obstacle {
    const ALL: [Self; 8] = [
        Self::Busy,
        Self::WorkerStopping,
        Self::Unhealthy,
        Self::Unschedulable,
        Self::NodeNotReady,
        Self::NodeCordoned,
        Self::NodeTainted,
        Self::PluginNotReady,
    ];
}

/// Reads on from "the GPU is", or from a count.
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "busy",
            Self::WorkerStopping => "waiting for a worker to stop",
            Self::Unhealthy => "unhealthy",
            Self::Unschedulable => "marked unschedulable",
            Self::NodeNotReady => "on a node that is not ready",
            Self::NodeCordoned => "on a cordoned node",
            Self::NodeTainted => "on a node with a taint that workers do not tolerate",
            Self::PluginNotReady => "on a node whose device plugin is not ready",
        })
    }
}

impl Gpu<'_> {
    /// Why the GPU would take no work even if it were idle.
    pub fn out_of_service(&self) -> Option<Obstacle> {
        match self.node {
            _ if !self.healthy => Some(Obstacle::Unhealthy),
            _ if !self.schedulable => Some(Obstacle::Unschedulable),
            NodeState::NotReady => Some(Obstacle::NodeNotReady),
            NodeState::Cordoned => Some(Obstacle::NodeCordoned),
            NodeState::Tainted => Some(Obstacle::NodeTainted),
            NodeState::PluginNotReady => Some(Obstacle::PluginNotReady),
            NodeState::Ready => None,
        }
    }

    /// What keeps every job off the GPU. The longest-lasting cause is the one worth telling.
    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        self.out_of_service()
            .or(self.busy_for.map(|_| Obstacle::Busy))
            .or((self.worker == Worker::Stopping).then_some(Obstacle::WorkerStopping))
    }
}

/// How many GPUs each obstacle ruled out. Each GPU counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally([usize; Obstacle::ALL.len()]);

impl Tally {
    pub(crate) fn add(&mut self, obstacle: Obstacle) {
        self.0[obstacle as usize] += 1;
    }

    pub fn count(&self, obstacle: Obstacle) -> usize {
        self.0[obstacle as usize]
    }

    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    /// Whether some GPU will come free with nobody's help.
    pub fn clears_by_itself(&self) -> bool {
        self.count(Obstacle::Busy) + self.count(Obstacle::WorkerStopping) > 0
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0 of {} GPUs can take the job", self.total())?;
        let mut separator = ':';
        for obstacle in Obstacle::ALL.into_iter().filter(|&o| self.count(o) > 0) {
            write!(f, "{separator} {} {obstacle}", self.count(obstacle))?;
            separator = ',';
        }
        Ok(())
    }
}
