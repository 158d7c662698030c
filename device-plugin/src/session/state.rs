//! What the plugin knows about one worker. It does no I/O and reads no clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;
use warmset_core::limits::{MAX_COUNT, MAX_MODELS_IN_MEMORY};
use warmset_core::{Download, Failure, Reason, ResidentModel, Tier};
use warmset_crds::{GpuStatus, Holder, InferenceTask};
use warmset_wire::{ToPlugin, ToWorker};

use super::relay::{EndedTask, Relay};
use super::watchdog::Watchdog;
use crate::health::Finding;

/// How long a worker may be disconnected before its models are assumed to be gone.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Session {
    /// It outlasts a change of worker, so that the former worker's last reports are still stored.
    pub relay: Relay,
    worker: Option<Holder>,
    /// Whether the worker has hung or lost its CUDA context.
    is_broken: bool,
    watchdog: Watchdog,
    /// Whether the worker's last pulse said that it was waiting for the device.
    is_on_device: bool,
    /// The tasks whose jobs have been deleted, until the worker has been told to discard their files.
    discards: Vec<Arc<InferenceTask>>,
    /// What the worker was last told to download on this connection.
    download: Option<Download>,
    /// The models in the worker's memory. Their sizes are one device's share.
    models: Vec<ResidentModel>,
    /// The memory that they take on each device, once the worker has reported it.
    device_bytes: Option<u64>,
    /// Set while the worker is disconnected.
    models_expire: Option<Instant>,
}

impl Session {
    /// The only worker that may connect. When it changes, close the former worker's connection.
    pub fn worker(&self) -> Option<&Holder> {
        self.worker.as_ref()
    }

    pub fn broken_worker(&self) -> Option<&Holder> {
        self.worker().filter(|_| self.is_broken)
    }

    pub fn models(&self) -> &[ResidentModel] {
        &self.models
    }

    /// The memory that the worker holds on each device. It is known only while the worker is idle.
    pub fn idle_device_bytes(&self) -> Option<u64> {
        self.device_bytes.filter(|_| self.relay.is_idle())
    }

    /// Takes in the current holder of the lease, and all the tasks that name its GPUs.
    pub fn observe(&mut self, worker: Option<&Holder>, tasks: Vec<Arc<InferenceTask>>) {
        if worker != self.worker() {
            self.worker = worker.cloned();
            self.relay.disconnected();
            self.models.clear();
            (self.is_broken, self.device_bytes) = (false, None);
        }
        self.relay.observe(worker, tasks);
    }

    /// After a restart of the plugin, trusts the stored status until the worker has had time to
    /// reconnect. Otherwise every restart would make the worker's models look cold.
    pub fn restore(&mut self, stored: &GpuStatus, now: Instant) {
        if self.worker.is_some() {
            self.models = bounded(stored.resident_models.clone());
            self.models_expire = Some(now + RECONNECT_GRACE);
            self.is_broken = stored.broken_worker == self.worker;
        }
    }

    /// Returns the task that the message ends, if any.
    pub fn receive(&mut self, message: ToPlugin) -> Option<EndedTask> {
        match message {
            ToPlugin::Hello { protocol, tasks } => {
                self.relay.connected(protocol, tasks);
                (self.is_on_device, self.download) = (false, None);
            }
            ToPlugin::Pulse { on_device } => {
                self.watchdog.reset();
                self.is_on_device = on_device;
            }
            ToPlugin::Residency {
                models,
                device_bytes,
            } => {
                self.models = bounded(models);
                (self.device_bytes, self.models_expire) = (Some(device_bytes), None);
            }
            ToPlugin::Report { task, report } => {
                self.watchdog.reset();
                let reason = report.failure.as_ref().map(|failure| &failure.reason);
                let is_fatal = matches!(reason, Some(Reason::CudaContextLost | Reason::WorkerHung));
                let ended = self.relay.reported(&task, report)?;
                self.is_broken |= is_fatal;
                return Some(ended);
            }
        }
        None
    }

    pub fn disconnected(&mut self, now: Instant) {
        self.relay.disconnected();
        self.device_bytes = None;
        self.models_expire.get_or_insert(now + RECONNECT_GRACE);
    }

    /// Applies the timeouts. Returns the task that the watchdog has ended, if any.
    ///
    /// With no `watchdog_timeout`, the worker is not held to account for its tasks.
    pub fn advance(
        &mut self,
        now: Instant,
        watchdog_timeout: Option<Duration>,
    ) -> Option<EndedTask> {
        if self.models_expire.is_some_and(|time| now >= time) {
            self.models.clear();
        }
        let is_watched = !self.is_broken && self.relay.expects_progress();
        let Some(timeout) = watchdog_timeout.filter(|_| is_watched) else {
            self.watchdog.reset();
            return None;
        };
        let has_expired = self.watchdog.has_expired(now, timeout);
        has_expired.then(|| self.time_out(timeout.as_secs()))?
    }

    fn time_out(&mut self, seconds: u64) -> Option<EndedTask> {
        // A worker that is not connected has probably died, and its pod's status will say why.
        let (reason, what) = if self.relay.is_connected() {
            (Reason::WorkerHung, "made no progress")
        } else {
            (Reason::WorkerLost, "was out of contact")
        };
        let message = format!(
            "the worker {what} for {seconds} s, and is replaced; if a healthy worker can take that \
             long, raise the chart's health.watchdogSeconds"
        );
        warn!("{message}");
        let mut ended = self.relay.fail_current(Failure::new(reason, message))?;
        self.is_broken = true;
        if self.relay.is_connected() && self.is_on_device {
            ended.finding = Finding::Failure(Reason::WorkerHung);
        }
        Some(ended)
    }

    /// The times at which the session may have something to do without any new input.
    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let timeouts = [self.models_expire, self.watchdog.next_check];
        timeouts.into_iter().flatten().chain(self.relay.deadlines())
    }

    /// What to send to the worker. A new task is assigned only if `may_assign` accepts it.
    pub fn next_messages(
        &mut self,
        may_assign: impl Fn(&InferenceTask) -> bool,
        max_resident_models: u32,
        now: Instant,
    ) -> Vec<ToWorker> {
        if !self.relay.is_connected() {
            return Vec::new();
        }
        let mut messages = self.relay.releases();
        messages.extend(self.relay.stops());
        let discards = (self.discards.drain(..))
            .filter(|task| self.worker.as_ref() == Some(&task.holder()))
            .filter_map(|task| task.spec.work.batch.clone())
            .map(|batch| ToWorker::Discard { batch });
        messages.extend(discards.filter(|message| self.relay.is_understood(message)));
        if !self.is_broken {
            let assignments = (self.relay).assignments(may_assign, max_resident_models, now);
            if !assignments.is_empty() {
                self.watchdog.start(now);
            }
            messages.extend(assignments);
        }
        messages
    }

    /// Tells the worker which model to download, if that has changed.
    pub fn next_download(&mut self, wanted: Option<Download>) -> Option<ToWorker> {
        if !self.relay.is_connected() || self.download == wanted {
            return None;
        }
        self.download.clone_from(&wanted);
        let message = ToWorker::Download { download: wanted };
        self.relay.is_understood(&message).then_some(message)
    }

    /// Has the worker remove a batch's working folder. Call it for a task from
    /// [`Relay::take_deleted`], and only if the API server says that the job is deleted too.
    pub fn job_deleted(&mut self, task: Arc<InferenceTask>) {
        self.discards.push(task);
    }
}

/// Makes a worker's list of models safe to store. A worker may describe only its own memory, and
/// not any namespace's disk cache.
fn bounded(mut models: Vec<ResidentModel>) -> Vec<ResidentModel> {
    const MAX_REVISION_BYTES: usize = 128;
    models.retain(|model| model.tier != Tier::Disk);
    models.truncate(MAX_MODELS_IN_MEMORY);
    for model in &mut models {
        model.revision.retain(|c| c.is_ascii_graphic());
        model.revision.truncate(MAX_REVISION_BYTES);
        model.bytes = model.bytes.min(MAX_COUNT);
        model.namespace = None;
    }
    models.shrink_to_fit();
    models
}
