//! The tasks that the worker holds, and what the plugin has yet to hear of them.
//!
//! This is all that the thread with the engine and the threads with the socket share, and nobody
//! does I/O while holding it. So a plugin that is slow or gone never slows the work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use warmset_core::limits::MAX_QUEUED_TASKS;
use warmset_core::{Failure, Reason, Report, ResidentModel, Stage, Work};
use warmset_storage::CancelToken;
use warmset_wire::{PULSE_INTERVAL, TaskId, ToPlugin};

/// A task as the plugin assigned it.
pub struct Task {
    pub id: TaskId,
    pub work: Work,
    pub max_resident_models: u32,
    pub cancel: CancelToken,
}

impl Task {
    /// How long the engine may work on each request.
    pub fn time_limit(&self) -> Option<Duration> {
        let seconds = self.work.request_timeout_seconds?;
        Some(Duration::from_secs(seconds.into()))
    }
}

#[derive(Default)]
pub struct Ledger {
    state: Mutex<State>,
    changed: Condvar,
    /// Every task's token shares its signs of life, since one that was cancelled may still be busy.
    life: CancelToken,
    is_on_device: AtomicBool,
    /// What the last pulse on this connection said.
    was_on_device: AtomicBool,
}

#[derive(Default)]
struct State {
    /// In the order of arrival.
    held: Vec<Held>,
    residency: Vec<ResidentModel>,
    device_bytes: u64,
    owes_residency: bool,
    is_connected: bool,
    is_closed: bool,
    exit_holds: usize,
}

struct Held {
    id: TaskId,
    /// Until the task starts.
    waiting: Option<Task>,
    cancel: CancelToken,
    /// How it is to end, if it has been told to stop.
    stop: Option<Failure>,
    report: Option<Report>,
    owes_report: bool,
}

impl Held {
    fn is_open(&self) -> bool {
        !self.report.as_ref().is_some_and(Report::is_finished)
    }

    fn fail(&mut self, failure: Failure) {
        self.report = Some(Report {
            stage: Stage::Finished,
            failure: Some(failure),
            ..self.report.take().unwrap_or_default()
        });
        self.owes_report = true;
    }
}

/// While it lives, [`Ledger::close`] waits.
pub struct ExitHold<'a>(&'a Ledger);

impl Drop for ExitHold<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.exit_holds -= 1);
    }
}

/// While it lives, a hang is the device's fault, and not that of storage or the network.
pub struct OnDevice<'a>(&'a Ledger);

impl Drop for OnDevice<'_> {
    fn drop(&mut self) {
        self.0.is_on_device.store(false, Ordering::Relaxed);
    }
}

impl Ledger {
    pub fn on_device(&self) -> OnDevice<'_> {
        self.is_on_device.store(true, Ordering::Relaxed);
        OnDevice(self)
    }

    pub fn new_token(&self) -> CancelToken {
        self.life.detached()
    }

    pub fn held_tasks(&self) -> Vec<TaskId> {
        self.lock()
            .held
            .iter()
            .map(|held| held.id.clone())
            .collect()
    }

    /// Queues the task, or fails it if the queue is full.
    pub fn assign(&self, task: Task) {
        self.update(|state| {
            if state.find(&task.id).is_some() {
                return;
            }
            let open = state.held.iter().filter(|held| held.is_open());
            let is_full = open.count() >= MAX_QUEUED_TASKS;
            let refusal = is_full.then(|| {
                let message = format!("the worker has {MAX_QUEUED_TASKS} unfinished tasks already");
                Report::failed(Failure::new(Reason::WorkerBusy, message))
            });
            state.held.push(Held {
                id: task.id.clone(),
                cancel: task.cancel.clone(),
                waiting: (!is_full).then_some(task),
                stop: None,
                report: refusal,
                owes_report: is_full,
            });
        });
    }

    /// Forgets a task, and stops it if it is running.
    pub fn release(&self, id: &TaskId) {
        self.update(|state| {
            for held in state.held.extract_if(.., |held| held.id == *id) {
                held.cancel.cancel();
            }
        });
    }

    /// Has a task end with `failure`: at once if it has not started, or else at its next step.
    pub fn stop(&self, id: &TaskId, failure: Failure) {
        self.update(|state| {
            let Some(held) = state.find(id) else { return };
            if held.waiting.take().is_some() {
                held.fail(failure);
            } else {
                held.stop = Some(failure);
                held.cancel.cancel();
            }
        });
    }

    /// Ends every unfinished task and starts no other. One that was told to stop ends as it was told.
    pub fn fail_all(&self, failure: &Failure) {
        self.update(|state| {
            state.is_closed = true;
            for held in state.held.iter_mut().filter(|held| held.is_open()) {
                held.fail(held.stop.clone().unwrap_or_else(|| failure.clone()));
            }
        });
    }

    /// How a cancelled task is to end, unless nobody waits for its report.
    pub fn stop_of(&self, id: &TaskId) -> Option<Failure> {
        self.lock().find(id)?.stop.clone()
    }

    /// Replaces the task's report. One that was not sent yet never will be.
    pub fn report(&self, id: &TaskId, report: Report) {
        let report = report.bounded();
        self.update(|state| {
            if let Some(held) = state.find(id) {
                held.report = Some(report);
                held.owes_report = true;
            }
        });
    }

    /// Waits, for at most `patience`, until the task's report is on its way to the plugin.
    pub fn flush(&self, id: &TaskId, patience: Duration) {
        drop(self.wait_until(patience, |state| {
            !state.is_connected || !(state.held.iter()).any(|it| it.id == *id && it.owes_report)
        }));
    }

    pub fn set_residency(&self, models: Vec<ResidentModel>, device_bytes: u64) {
        self.update(|state| {
            state.owes_residency |= state.residency != models || state.device_bytes != device_bytes;
            (state.residency, state.device_bytes) = (models, device_bytes);
        });
    }

    /// A plugin remembers nothing of an earlier connection, so it is owed everything.
    pub fn connected(&self) {
        self.was_on_device.store(false, Ordering::Relaxed);
        self.update(|state| {
            state.is_connected = true;
            state.owes_residency = true;
            for held in &mut state.held {
                held.owes_report = held.report.is_some();
            }
        });
    }

    pub fn disconnected(&self) {
        self.update(|state| state.is_connected = false);
    }

    /// Waits for something to tell the plugin. `None` once the connection has broken.
    pub fn next_message(&self) -> Option<ToPlugin> {
        let has_news = |state: &State| {
            !state.is_connected
                || state.owes_residency
                || state.held.iter().any(|held| held.owes_report)
        };
        let mut state = loop {
            let state = self.wait_until(PULSE_INTERVAL, has_news);
            if has_news(&state) {
                break state;
            }
            let on_device = self.is_on_device.load(Ordering::Relaxed);
            let has_moved = self.was_on_device.swap(on_device, Ordering::Relaxed) != on_device;
            if self.life.take_pulse() || has_moved {
                return Some(ToPlugin::Pulse { on_device });
            }
        };
        if !state.is_connected {
            return None;
        }
        // Residency goes first, so that the job after this one is placed on what is true.
        if std::mem::take(&mut state.owes_residency) {
            return Some(ToPlugin::Residency {
                models: state.residency.clone(),
                device_bytes: state.device_bytes,
            });
        }
        let held = state.held.iter_mut().find(|held| held.owes_report)?;
        held.owes_report = false;
        self.changed.notify_all();
        Some(ToPlugin::Report {
            task: held.id.clone(),
            report: held.report.clone()?,
        })
    }

    /// Waits for a task that has not started, for at most `patience`.
    pub fn next_task(&self, patience: Duration) -> Option<Task> {
        let mut state = self.wait_until(patience, |state| {
            !state.is_closed && state.held.iter().any(|held| held.waiting.is_some())
        });
        state.take_next_if(|_| true)
    }

    /// The next task that has not started, if there is one now and it is `wanted`.
    pub fn next_task_if(&self, wanted: impl FnOnce(&Work) -> bool) -> Option<Task> {
        self.lock().take_next_if(wanted)
    }

    /// Queues a task again, in its old place.
    pub fn put_back(&self, task: Task) {
        self.update(|state| {
            if let Some(held) = state.find(&task.id) {
                held.waiting = Some(task);
            }
        });
    }

    pub fn hold_exit(&self) -> ExitHold<'_> {
        self.update(|state| state.exit_holds += 1);
        ExitHold(self)
    }

    /// Stops every task and starts no other. Waits, for at most `patience`, until their answers are
    /// saved.
    pub fn close(&self, patience: Duration) {
        self.update(|state| {
            state.is_closed = true;
            for held in &state.held {
                held.cancel.cancel();
            }
        });
        drop(self.wait_until(patience, |state| state.exit_holds == 0));
    }

    /// Waits, for at most `patience`, until the plugin has stored every report.
    pub fn drain(&self, patience: Duration) {
        drop(self.wait_until(patience, |state| {
            state.held.iter().all(|held| held.report.is_none())
        }));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_until(
        &self,
        patience: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self
            .changed
            .wait_timeout_while(self.lock(), patience, |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl State {
    fn take_next_if(&mut self, wanted: impl FnOnce(&Work) -> bool) -> Option<Task> {
        let next = self.held.iter_mut().find(|held| held.waiting.is_some())?;
        next.waiting
            .take_if(|task| !self.is_closed && wanted(&task.work))
    }

    fn find(&mut self, id: &TaskId) -> Option<&mut Held> {
        self.held.iter_mut().find(|held| held.id == *id)
    }
}
