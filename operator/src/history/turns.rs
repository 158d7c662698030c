//! How long a GPU is kept for the work that it has just been made ready for.

use std::collections::HashMap;

use jiff::Timestamp;
use warmset_core::Stage;
use warmset_crds::InferenceTask;
use warmset_placement::{Time, turn_end};

use crate::meta::since_epoch;

/// The latest worker of each GPU, by the GPU's name.
#[derive(Default)]
pub struct WorkerTurns(HashMap<String, Turn>);

struct Turn {
    worker: String,
    /// When its first task was placed, which is before the old worker was stopped.
    joined: Time,
    ready: Option<Time>,
    /// Whether kubelet has given the worker this very GPU.
    is_allocated: bool,
}

impl WorkerTurns {
    pub fn task_seen(&mut self, task: &InferenceTask, gpu: &str, is_new: bool, now: Timestamp) {
        let now = since_epoch(now);
        let is_ready = (task.status.as_ref()).is_some_and(|report| report.stage != Stage::Loading);
        match self.0.get_mut(gpu) {
            Some(turn) if turn.worker == task.spec.worker => {
                turn.ready = turn.ready.or(is_ready.then_some(now));
            }
            _ if is_new => {
                let turn = Turn {
                    worker: task.spec.worker.clone(),
                    joined: now,
                    ready: None,
                    is_allocated: false,
                };
                self.0.insert(gpu.to_owned(), turn);
            }
            _ => {}
        }
    }

    /// kubelet has given `gpu` to a worker that may have been planned for another.
    pub fn worker_allocated(&mut self, worker: &str, gpu: &str) {
        let own = self
            .0
            .iter()
            .filter(|(name, turn)| turn.worker == worker && (*name == gpu || !turn.is_allocated));
        let planned = own
            .map(|(name, _)| name)
            .min_by_key(|&name| (name != gpu, name));
        if let Some((planned, mut turn)) = planned.cloned().and_then(|it| self.0.remove_entry(&it))
        {
            turn.is_allocated = true;
            if let Some(displaced) = self.0.insert(gpu.to_owned(), turn) {
                self.0.insert(planned, displaced);
            }
        }
    }

    pub fn gpu_gone(&mut self, gpu: &str) {
        self.0.remove(gpu);
    }

    pub fn is_in_turn(&self, gpu: &str, now: Timestamp) -> bool {
        (self.0.get(gpu)).is_some_and(|turn| since_epoch(now) < turn_end(turn.joined, turn.ready))
    }
}
