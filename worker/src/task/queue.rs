//! The tasks that the worker holds, and the messages that it has yet to send to the device plugin.
//!
//! This is all that the runner's thread and the connection's threads share, and no I/O is done under
//! its lock. So a plugin that is slow or gone never slows the work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use warmset_core::limits::MAX_QUEUED_TASKS;
use warmset_core::{Failure, Reason, Report, ResidentModel, Stage, Work};
use warmset_storage::CancelToken;
use warmset_wire::{PULSE_INTERVAL, TaskId, ToPlugin};

use super::spec::Task;

const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a worker that must exit waits to tell the plugin why.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct TaskQueue {
    state: Mutex<State>,
    changed: Condvar,
    /// Every task's token sends its pulses here, because a cancelled task may still be busy.
    pulses: CancelToken,
    is_on_device: AtomicBool,
}

#[derive(Default)]
struct State {
    /// In the order of arrival.
    entries: Vec<Entry>,
    residency: Vec<ResidentModel>,
    device_bytes: u64,
    is_residency_unsent: bool,
    is_connected: bool,
    is_closed: bool,
    exit_guards: usize,
}

struct Entry {
    id: TaskId,
    /// `None` once the task has started.
    waiting: Option<Task>,
    cancel: CancelToken,
    /// The failure to end with, if the plugin has told the task to stop.
    stop_reason: Option<Failure>,
    report: Option<Report>,
    is_report_unsent: bool,
}

impl Entry {
    fn is_unfinished(&self) -> bool {
        !self.report.as_ref().is_some_and(Report::is_finished)
    }

    fn fail(&mut self, failure: Failure) {
        let report = self.report.get_or_insert_default();
        (report.stage, report.failure) = (Stage::Finished, Some(failure));
        self.is_report_unsent = true;
    }
}

/// [`TaskQueue::close`] waits until this is dropped.
pub struct ExitGuard<'a>(&'a TaskQueue);

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.exit_guards -= 1);
    }
}

/// Until this is dropped, a hang is blamed on the device and not on storage or the network.
pub struct OnDevice<'a>(&'a TaskQueue);

impl Drop for OnDevice<'_> {
    fn drop(&mut self) {
        self.0.is_on_device.store(false, Ordering::Relaxed);
    }
}

/// The connection's side.
impl TaskQueue {
    pub fn new_token(&self) -> CancelToken {
        self.pulses.detached()
    }

    pub fn task_ids(&self) -> Vec<TaskId> {
        self.lock().entries.iter().map(|it| it.id.clone()).collect()
    }

    /// Queues the task, or fails it if it is contradictory or the queue is full.
    pub fn assign(&self, id: TaskId, work: Work, max_resident_models: u32) {
        let cancel = self.new_token();
        let mut task = Task::parse(id.clone(), work, max_resident_models, cancel.clone());
        self.update(|state| {
            if state.find(&id).is_some() {
                return;
            }
            if state.entries.iter().filter(|it| it.is_unfinished()).count() >= MAX_QUEUED_TASKS {
                let message = format!("the worker has {MAX_QUEUED_TASKS} unfinished tasks already");
                task = Err(Failure::new(Reason::WorkerBusy, message));
            }
            state.entries.push(Entry {
                id,
                cancel,
                stop_reason: None,
                report: task.as_ref().err().cloned().map(Report::failed),
                is_report_unsent: task.is_err(),
                waiting: task.ok(),
            });
        });
    }

    /// Forgets a task, and cancels it if it is running.
    pub fn remove(&self, id: &TaskId) {
        self.update(|state| {
            for entry in state.entries.extract_if(.., |entry| entry.id == *id) {
                entry.cancel.cancel();
            }
        });
    }

    /// Ends a task with `failure`: at once if it has not started, or else at its next step.
    pub fn stop(&self, id: &TaskId, failure: Failure) {
        self.update_entry(id, |entry| {
            if entry.waiting.take().is_some() {
                entry.fail(failure);
            } else {
                entry.stop_reason = Some(failure);
                entry.cancel.cancel();
            }
        });
    }

    /// The plugin remembers nothing of an earlier connection, so everything is sent again.
    pub fn set_connected(&self, is_connected: bool) {
        self.update(|state| {
            state.is_connected = is_connected;
            state.is_residency_unsent = true;
            for entry in &mut state.entries {
                entry.is_report_unsent = entry.report.is_some();
            }
        });
    }

    /// Waits for the next message to send. It returns `None` once the connection has broken.
    /// `was_on_device` is what the last pulse on this connection said.
    pub fn next_message(&self, was_on_device: &mut bool) -> Option<ToPlugin> {
        loop {
            let mut state = self.wait_until(PULSE_INTERVAL, |state| {
                !state.is_connected
                    || state.is_residency_unsent
                    || state.entries.iter().any(|entry| entry.is_report_unsent)
            });
            if !state.is_connected {
                return None;
            }
            // Residency goes before reports, so that the next job is placed on current facts.
            if std::mem::take(&mut state.is_residency_unsent) {
                return Some(ToPlugin::Residency {
                    models: state.residency.clone(),
                    device_bytes: state.device_bytes,
                });
            }
            if let Some(entry) = state.entries.iter_mut().find(|it| it.is_report_unsent) {
                entry.is_report_unsent = false;
                self.changed.notify_all();
                let (task, report) = (entry.id.clone(), entry.report.clone()?);
                return Some(ToPlugin::Report { task, report });
            }
            let on_device = self.is_on_device.load(Ordering::Relaxed);
            let has_changed = std::mem::replace(was_on_device, on_device) != on_device;
            if self.pulses.take_pulse() || has_changed {
                return Some(ToPlugin::Pulse { on_device });
            }
        }
    }
}

/// The runner's side.
impl TaskQueue {
    /// Waits up to `timeout` for a task that has not started, and takes it if it is `wanted`.
    pub fn next_task(&self, timeout: Duration, wanted: impl FnOnce(&Task) -> bool) -> Option<Task> {
        let has_task =
            |state: &State| !state.is_closed && state.entries.iter().any(|it| it.waiting.is_some());
        let mut state = Some(self.wait_until(timeout, has_task)).filter(|state| has_task(state))?;
        let next = state.entries.iter_mut().find(|it| it.waiting.is_some())?;
        next.waiting.take_if(|task| wanted(task))
    }

    /// Queues a task again, in its old position.
    pub fn put_back(&self, task: Task) {
        self.update_entry(&task.id.clone(), |entry| entry.waiting = Some(task));
    }

    pub fn stop_reason(&self, id: &TaskId) -> Option<Failure> {
        self.lock().find(id)?.stop_reason.clone()
    }

    /// Replaces the task's report, even if the previous one has not been sent.
    pub fn report(&self, id: &TaskId, report: Report) {
        let report = Some(report.bounded());
        self.update_entry(id, |it| (it.report, it.is_report_unsent) = (report, true));
    }

    /// Waits briefly until the task's report is on its way to the plugin.
    pub fn flush(&self, id: &TaskId) {
        let is_unsent = |entry: &Entry| entry.id == *id && entry.is_report_unsent;
        drop(self.wait_until(FLUSH_TIMEOUT, |state| {
            !state.is_connected || !state.entries.iter().any(is_unsent)
        }));
    }

    pub fn set_residency(&self, models: Vec<ResidentModel>, device_bytes: u64) {
        self.update(|state| {
            state.is_residency_unsent |=
                state.residency != models || state.device_bytes != device_bytes;
            (state.residency, state.device_bytes) = (models, device_bytes);
        });
    }

    pub fn on_device(&self) -> OnDevice<'_> {
        self.is_on_device.store(true, Ordering::Relaxed);
        OnDevice(self)
    }
}

/// Shutting down.
impl TaskQueue {
    pub fn delay_exit(&self) -> ExitGuard<'_> {
        self.update(|state| state.exit_guards += 1);
        ExitGuard(self)
    }

    /// Cancels every task and starts no other. Waits up to `timeout` for their answers to be saved.
    pub fn close(&self, timeout: Duration) {
        self.update(|state| {
            state.is_closed = true;
            state.entries.iter().for_each(|entry| entry.cancel.cancel());
        });
        drop(self.wait_until(timeout, |state| state.exit_guards == 0));
    }

    /// Fails every unfinished task and starts no other. A stopped task keeps its own reason.
    pub fn fail_all(&self, failure: &Failure) {
        self.update(|state| {
            state.is_closed = true;
            for entry in state.entries.iter_mut().filter(|it| it.is_unfinished()) {
                entry.fail(entry.stop_reason.clone().unwrap_or_else(|| failure.clone()));
            }
        });
    }

    /// Waits a few seconds until the plugin has stored every report.
    pub fn drain(&self) {
        let is_drained = |state: &State| state.entries.iter().all(|it| it.report.is_none());
        drop(self.wait_until(DRAIN_TIMEOUT, is_drained));
    }
}

impl TaskQueue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn update_entry(&self, id: &TaskId, change: impl FnOnce(&mut Entry)) {
        self.update(|state| state.find(id).map(change));
    }

    fn wait_until(
        &self,
        timeout: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = (self.changed).wait_timeout_while(self.lock(), timeout, |it| !is_ready(it));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl State {
    fn find(&mut self, id: &TaskId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.id == *id)
    }
}
