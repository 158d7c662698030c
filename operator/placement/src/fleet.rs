//! The GPUs, as the decisions so far in a pass have left them.

use warmset_core::{ModelKey, Tier};

use crate::{Gpu, Job, Snapshot, Warmth, Worker};

pub struct Fleet<'a> {
    pub snapshot: &'a Snapshot<'a>,
    pub slots: Vec<Slot<'a>>,
    /// Each job that was given a GPU or waits for a certain one, with that GPU.
    pub bookings: Vec<(&'a Job<'a>, usize)>,
    /// How many more workers each node can take.
    room: Vec<usize>,
}

pub struct Slot<'a> {
    pub gpu: &'a Gpu<'a>,
    pub tasks: usize,
    pub worker: Worker<'a>,
    /// Set if a job whose turn came earlier is waiting for it, to how many GPUs that job has. No
    /// later one may join its queue, or a stream of them could keep it busy for ever.
    pub awaited: Option<usize>,
    /// It has no worker, and this pass has used up its node's room for one.
    crowded_out: bool,
    /// Its worker is replaced in this pass, and what that held is gone.
    replaced: bool,
    /// The models of the jobs given to it in this pass that it lacked, with their bytes.
    added: Vec<(&'a ModelKey, u64)>,
}

impl<'a> Fleet<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>) -> Self {
        let slots = snapshot.gpus.iter().map(|gpu| Slot {
            gpu,
            tasks: gpu.tasks.len(),
            worker: gpu.worker,
            awaited: None,
            crowded_out: false,
            replaced: false,
            added: Vec::new(),
        });
        Self {
            snapshot,
            slots: slots.collect(),
            bookings: Vec::new(),
            room: snapshot.nodes.iter().map(|node| node.room).collect(),
        }
    }

    pub fn assign(&mut self, job: &'a Job<'a>, gpu: usize, model_bytes: u64) -> Warmth {
        let slot = &mut self.slots[gpu];
        let warmth = slot.warmth(job);
        slot.replaced |= !warmth.keeps_worker();
        slot.worker = Worker::Usable {
            namespace: job.namespace,
            profile: job.profile,
        };
        slot.tasks += 1;
        if warmth != Warmth::Warm {
            slot.added.push((job.model, model_bytes));
        }
        if warmth == Warmth::NoWorker {
            let node = slot.gpu.node;
            self.room[node] -= 1;
            if self.room[node] == 0 {
                for slot in self.slots.iter_mut().filter(|slot| slot.gpu.node == node) {
                    slot.crowded_out = slot.worker == Worker::None;
                }
            }
        }
        self.bookings.push((job, gpu));
        warmth
    }

    pub fn await_gpu(&mut self, job: &'a Job<'a>, gpu: usize) {
        self.slots[gpu].reserve_for(job);
        self.bookings.push((job, gpu));
    }
}

impl Slot<'_> {
    pub fn is_idle(&self) -> bool {
        self.tasks == 0 && self.worker != Worker::Stopping && !self.crowded_out
    }

    pub fn reserve_for(&mut self, job: &Job) {
        self.awaited.get_or_insert(job.holds.unwrap_or(0));
    }

    /// Whether the job could be assigned now: to start at once, or behind its worker's other tasks.
    pub fn accepts(&self, job: &Job) -> bool {
        let may_queue = || job.holds.is_none() && self.awaited.is_none() && self.serves(job);
        self.is_idle() || (self.tasks < self.gpu.max_tasks && may_queue())
    }

    fn serves(&self, job: &Job) -> bool {
        self.worker.tenant() == Some(job.tenant())
    }

    /// A model that a task is about to load counts as held.
    pub fn warmth(&self, job: &Job) -> Warmth {
        match self.worker {
            Worker::None => return Warmth::NoWorker,
            Worker::Outdated | Worker::Stopping => return Warmth::OutdatedWorker,
            Worker::Usable { namespace, .. } if namespace != job.namespace => {
                return Warmth::OtherNamespace;
            }
            Worker::Usable { .. } if !self.serves(job) => return Warmth::OtherProfile,
            Worker::Usable { .. } => {}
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
    pub fn models(&self, assumed_bytes: u64) -> impl Iterator<Item = (&ModelKey, u64)> {
        let tasks = &self.gpu.tasks;
        let incoming = tasks.iter().enumerate().filter(|&(position, task)| {
            tasks[..position].iter().all(|t| t.model != task.model)
                && self.holds(Tier::Gpu).all(|(model, _)| *model != task.model)
        });
        (self.holds(Tier::Gpu))
            .chain(incoming.map(move |(_, task)| (&task.model, assumed_bytes)))
            .chain(self.added.iter().copied())
    }

    fn holds(&self, tier: Tier) -> impl Iterator<Item = (&ModelKey, u64)> {
        (self.gpu.resident.iter())
            .filter(move |resident| !self.replaced && resident.tier == tier)
            .map(|resident| (&resident.model, resident.bytes))
    }
}
