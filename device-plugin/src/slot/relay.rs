//! Tasks on their way to a worker, and reports on their way back. It does no I/O.
//!
//! What to say to the worker follows from comparing what it holds with what exists, so a first
//! connection, a reconnection and a restart of the plugin are all the same case.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use warmset_core::{Failure, Reason, Report};
use warmset_crds::{Gpu, InferenceTask};
use warmset_wire::{TaskId, ToWorker};

use super::tracked::Tracked;
use super::write::{Outcome, Pace, Write};

/// A task that is quicker than this costs one write: its finished report.
pub const FIRST_PROGRESS: Duration = Duration::from_secs(1);
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Relay {
    tasks: BTreeMap<TaskId, Task>,
    /// The tasks that the worker holds, while it is connected.
    held: Option<BTreeSet<TaskId>>,
}

struct Task {
    object: Tracked<InferenceTask>,
    /// Whether it belongs to the worker that has the lease. The worker hears of no other.
    is_holders: bool,
    /// The worker's latest report. It outlives the worker, whose last word it may be.
    latest: Option<Report>,
    pace: Pace,
}

impl Task {
    fn has_ended(&self) -> bool {
        self.object.get().is_finished() || self.latest.as_ref().is_some_and(Report::is_finished)
    }

    fn unstored(&self) -> Option<&Report> {
        let object = self.object.get();
        (self.latest.as_ref())
            .filter(|&latest| !object.is_finished() && object.status.as_ref() != Some(latest))
    }
}

fn id_of(task: &InferenceTask) -> TaskId {
    TaskId(task.uid().unwrap_or_default())
}

impl Relay {
    /// `tasks` are all those that name this slot's `Gpu`.
    pub fn observe(&mut self, gpu: Option<&Gpu>, tasks: Vec<Arc<InferenceTask>>) {
        let mut before = std::mem::take(&mut self.tasks);
        for object in tasks {
            let id = id_of(&object);
            let mut task = before.remove(&id).unwrap_or_else(|| Task {
                object: Tracked::new(object.clone()),
                is_holders: false,
                latest: None,
                pace: Pace::default(),
            });
            task.is_holders = gpu.is_some_and(|gpu| object.is_for(gpu));
            task.object.watched(object);
            self.tasks.insert(id, task);
        }
    }

    pub fn connected(&mut self, held: Vec<TaskId>) {
        self.held = Some(held.into_iter().collect());
    }

    pub fn disconnected(&mut self) {
        self.held = None;
    }

    /// Takes a report from the worker, and says whether it ends its task.
    pub fn reported(&mut self, id: &TaskId, report: Report) -> bool {
        let task = self.tasks.get_mut(id);
        let Some(task) = task.filter(|task| task.is_holders && !task.has_ended()) else {
            return false;
        };
        let ends = report.is_finished();
        if ends {
            task.pace.hurry();
        }
        task.latest = Some(report.bounded());
        ends
    }

    /// The task that the worker is on, or is to take next.
    fn current(&self) -> Option<&TaskId> {
        let is_held = |id| self.held.as_ref().is_some_and(|held| held.contains(id));
        (self.tasks.iter())
            .filter(|(_, task)| task.is_holders && !task.has_ended())
            .min_by_key(|(id, task)| (!is_held(*id), task.object.get().creation_timestamp()))
            .map(|(id, _)| id)
    }

    /// The running task, once it has lasted long enough to have its progress stored.
    pub fn long_running(&self) -> Option<&InferenceTask> {
        let object = self.tasks[self.current()?].object.get();
        object.status.is_some().then_some(object)
    }

    /// What the worker has yet to be told.
    pub fn next_messages(&mut self, max_resident_models: u32, now: Instant) -> Vec<ToWorker> {
        let current = self.current().cloned();
        let Some(held) = &mut self.held else {
            return Vec::new();
        };
        let mut messages = Vec::new();
        held.retain(|id| {
            messages.push(match self.tasks.get(id).filter(|task| task.is_holders) {
                None => ToWorker::Cancel { task: id.clone() },
                Some(task) if task.object.get().is_finished() => {
                    ToWorker::Acknowledge { task: id.clone() }
                }
                Some(_) => return true,
            });
            false
        });
        if let Some(id) = current
            && let Some(task) = self.tasks.get_mut(&id)
            && held.insert(id.clone())
        {
            task.pace.hold_until(now + FIRST_PROGRESS);
            let work = task.object.get().spec.work.clone();
            messages.push(ToWorker::Assign {
                task: id,
                work,
                max_resident_models,
            });
        }
        messages
    }

    pub fn next_write(&mut self, now: Instant) -> Option<Write> {
        let mut due = self.tasks.values_mut().filter(|task| task.pace.is_due(now));
        due.find_map(|task| {
            let report = task.unstored()?.clone();
            task.pace.hold_until(now + PROGRESS_INTERVAL);
            Some(Write::TaskStatus(task.object.get().clone(), report))
        })
    }

    pub fn wrote(&mut self, base: &InferenceTask, report: &Report, outcome: Outcome, now: Instant) {
        let Some(task) = self.tasks.get_mut(&id_of(base)) else {
            return;
        };
        match outcome {
            Outcome::Task(stored) => {
                task.object.written(base, stored);
                task.pace.succeeded();
                // The server may round a number, so what it stored is not compared with what was sent.
                task.latest.take_if(|latest| latest == report);
            }
            Outcome::Refused if report.is_finished() => {
                let message = "the API server refused the worker's last report";
                task.latest = Some(Report::failed(Failure::new(Reason::WorkerLost, message)));
                task.pace.failed(now);
            }
            _ => task.pace.failed(now),
        }
    }
}
