//! One GPU, and the requests that wait for it.

use std::borrow::Cow;

use warmset_core::{ModelKey, Priority, Tier};

use crate::plan::Warmth;
use crate::snapshot::{Gpu, Job, Node, Resources, Worker, WorkerAge};

/// A job's request for one worker. A batch makes several.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// Its index among the cycle's requests.
    pub id: usize,
    pub job: &'a Job<'a>,
    /// The job's index in the snapshot.
    pub job_index: usize,
    /// How many workers the job has, or has asked for, before this one.
    pub workers: usize,
    /// The queue sets this and the next when the request's turn comes.
    pub aged_levels: u8,
    pub is_overtaken: bool,
}

impl Request<'_> {
    /// 0 if it is for the job's first worker, and 1 if it is for one more.
    pub fn kind(self) -> usize {
        usize::from(self.workers > 0)
    }
}

/// What the plan does with a GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    None,
    /// It gets at least one task.
    Assigned,
    /// It gets no more tasks, because its worker is removed or one of its tasks is deferred.
    Closed,
}

#[expect(
    clippy::struct_excessive_bools,
    reason = "they are independent of each other"
)]
pub struct Slot<'a> {
    pub gpu: &'a Gpu<'a>,
    /// A batch for which the GPU is kept counts as one.
    pub tasks: usize,
    pub worker: Worker<'a>,
    /// As [`Gpu::members`].
    pub members: Cow<'a, [usize]>,
    /// A job that needs several GPUs is waiting for it, and no later job may have it.
    pub is_reserved: bool,
    /// No GPU of its node was in use when the cycle began. Of equally good GPUs such a one is taken
    /// last, so that its node stays free for a job that needs several.
    pub is_on_empty_node: bool,
    /// The highest priority of its tasks, if they can all be preempted.
    pub priority: Option<Priority>,
    /// The batch that has just finished a task here, and is about to have another.
    pub kept_for: Option<&'a Job<'a>>,
    pub change: Change,
    /// Its worker mounts a PVC that a job needs elsewhere, so its queue must be left to empty.
    pub is_draining: bool,
    /// The first request of each [kind](Request::kind) that is waiting for it. No later one may join
    /// its queue, or a stream of them could keep it busy for ever.
    pub(super) awaited: [Option<Request<'a>>; 2],
    /// As [`Gpu::worker_size`].
    pub worker_size: Resources,
    /// The largest worker that its node has room for in place of its present one.
    pub room: Resources,
    /// It gets a new worker in this cycle, and what the old one held is gone.
    replaced: bool,
    /// The models of the jobs given to it in this cycle that it lacked, with their bytes.
    added: Vec<(&'a ModelKey, u64)>,
}

impl<'a> Slot<'a> {
    pub(super) fn new(gpu: &'a Gpu<'a>, node: &Node, is_on_empty_node: bool) -> Self {
        Self {
            gpu,
            tasks: gpu.tasks.len(),
            worker: gpu.worker,
            members: Cow::Borrowed(&gpu.members),
            is_reserved: false,
            is_on_empty_node,
            priority: (gpu.tasks.iter().map(|task| task.priority))
                .reduce(|a, b| Some(a?.max(b?)))
                .flatten()
                .filter(|_| gpu.worker != Worker::Unavailable),
            kept_for: None,
            change: Change::None,
            is_draining: false,
            awaited: [None; 2],
            worker_size: gpu.worker_size,
            room: gpu.room(node),
            replaced: false,
            added: Vec::new(),
        }
    }

    pub(super) fn assign(&mut self, job: &'a Job<'a>, warmth: Warmth, model_bytes: u64) {
        if !warmth.keeps_worker() {
            (self.worker, self.replaced) = (Worker::Usable(job.tenant()), true);
        }
        if warmth != Warmth::Warm {
            self.added.push((job.model, model_bytes));
        }
        (self.tasks, self.priority) = (self.tasks + 1, None);
    }

    /// Its worker stops, because another of that worker's GPUs has gone to a new one.
    pub(super) fn lose_worker(&mut self) {
        self.close();
        (self.members, self.priority) = (Cow::default(), None);
        self.worker_size = Resources::default();
    }

    /// How many GPUs its worker holds.
    pub fn width(&self) -> usize {
        self.members.len().max(1)
    }

    /// What its node has free.
    pub fn node_free(&self) -> Resources {
        self.room.minus(self.worker_size)
    }

    pub fn is_awaited(&self) -> bool {
        self.awaited.iter().any(Option::is_some)
    }

    /// Whose worker it has.
    pub fn namespace(&self) -> Option<&'a str> {
        Some(self.worker.tenant()?.namespace)
    }

    pub fn is_idle(&self) -> bool {
        self.tasks == 0 && !matches!(self.worker, Worker::Unavailable) && !self.is_reserved
    }

    pub fn has_room_for(&self, job: &Job) -> bool {
        job.requests.fits_in(self.room)
    }

    /// Whether the job could start here at once.
    pub fn is_idle_for(&self, job: &Job) -> bool {
        self.is_idle() && self.has_room_for(job)
    }

    /// Keeps the GPU from every later job of this cycle.
    pub fn close(&mut self) {
        (self.worker, self.change) = (Worker::Unavailable, Change::Closed);
    }

    pub fn is_unchanged(&self) -> bool {
        self.change == Change::None
    }

    pub fn add_waiter(&mut self, request: Request<'a>) {
        self.awaited[request.kind()].get_or_insert(request);
    }

    /// Whether the job could be assigned now: to start at once, or behind its worker's other tasks.
    pub fn accepts(&self, job: &Job) -> bool {
        let is_awaited = self.is_draining || self.is_awaited();
        let may_queue = || job.may_wait_for_busy_gpu() && !is_awaited && self.serves(job);
        self.is_idle_for(job) || ((1..self.gpu.max_tasks).contains(&self.tasks) && may_queue())
    }

    pub fn serves(&self, job: &Job) -> bool {
        let age = self.replaced.then_some(WorkerAge::Starting);
        (self.worker).serves(job.tenant(), age.unwrap_or(self.gpu.worker_age))
    }

    /// A model that a task is about to load counts as held.
    pub fn warmth(&self, job: &Job) -> Warmth {
        match self.worker {
            Worker::None => return Warmth::NoWorker,
            Worker::Outdated | Worker::Unavailable => {
                return Warmth::OutdatedWorker;
            }
            Worker::Usable(own) if own.namespace != job.namespace => {
                return Warmth::OtherNamespace;
            }
            Worker::Usable(_) if !self.serves(job) => return Warmth::OtherProfile,
            Worker::Usable(_) => {}
        }
        if self.models(0).any(|(model, _)| model == job.model) {
            Warmth::Warm
        } else if self.holds(Tier::Host).any(|(model, _)| model == job.model) {
            Warmth::Parked
        } else if self.is_empty() {
            Warmth::EmptyWorker
        } else {
            Warmth::OtherModel
        }
    }

    /// What the driver last said was free, less the models given to it since.
    pub fn free_bytes(&self) -> u64 {
        let free = self.gpu.memory.map_or(0, |memory| memory.free_bytes);
        (self.added.iter()).fold(free, |free, &(_, bytes)| free.saturating_sub(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.models(0).next().is_none()
    }

    /// Each model on the GPU or on its way there, with its bytes, which a task does not give.
    pub fn models(&self, assumed_bytes: u64) -> impl Iterator<Item = (&'a ModelKey, u64)> {
        let incoming = self.incoming().enumerate().filter(|&(position, model)| {
            self.incoming().take(position).all(|it| it != model)
                && self.holds(Tier::Gpu).all(|(held, _)| held != model)
        });
        (self.holds(Tier::Gpu))
            .chain(incoming.map(move |(_, model)| (model, assumed_bytes)))
            .chain(self.added.iter().copied())
    }

    /// The models that its tasks load, and that of the batch it is kept for. Its status may not show them yet.
    pub fn incoming(&self) -> impl Iterator<Item = &'a ModelKey> + use<'a> {
        let models = self.gpu.tasks.iter().map(|task| &task.model);
        models.chain(self.kept_for.map(|job| job.model))
    }

    fn holds(&self, tier: Tier) -> impl Iterator<Item = (&'a ModelKey, u64)> {
        (self.gpu.resident.iter())
            .filter(move |resident| !self.replaced && resident.tier == tier)
            .map(|resident| (&resident.model, resident.bytes))
    }
}
