//! The GPUs and each namespace's share of them, as the decisions so far in a cycle have left them.

mod slot;
mod updates;
mod workers;

use std::cell::OnceCell;

use foldhash::HashMap;
use warmset_core::ModelKey;

pub use self::slot::{Change, Request, Slot};
pub use self::updates::Updates;
use crate::learner::Learner;
use crate::plan::Warmth;
use crate::snapshot::{Availability, GpuQuota, Job, Resources, Snapshot, Worker};
use crate::time::Time;

pub struct Fleet<'a> {
    pub snapshot: &'a Snapshot<'a>,
    pub learner: &'a Learner,
    pub now: Time,
    /// One for each of the snapshot's GPUs.
    pub slots: Vec<Slot<'a>>,
    pub requests: Vec<Request<'a>>,
    /// Each job that was given a GPU or waits for a certain one, with its worker's first GPU.
    pub bookings: Vec<(&'a Job<'a>, usize)>,
    pub shares: HashMap<&'a str, Share>,
    /// Each node's GPUs. Most cycles never ask.
    by_node: OnceCell<Vec<Vec<usize>>>,
    updates: Updates<'a>,
}

/// What one namespace has of the fleet.
#[derive(Default)]
pub struct Share {
    /// The GPUs that have its tasks.
    pub busy: Vec<usize>,
    /// How many of those count against it in the queue. One that only prefetches does not.
    served: usize,
    /// How many GPUs of new nodes have been asked for on its behalf.
    promised: usize,
    /// How many GPUs have its worker or are about to, idle or not.
    pub workers: usize,
    /// Whether a job that is at the namespace's limit is waiting for the busy ones.
    is_awaited: bool,
    /// Whether one GPU of its limit is kept for an overdue job. The first such job decides.
    keeps_one: Option<bool>,
    /// How many GPUs of its limit are kept for waiting jobs that need several.
    kept: usize,
}

impl Share {
    fn all_kept(&self) -> usize {
        self.kept + usize::from(self.keeps_one == Some(true))
    }
}

impl<'a> Fleet<'a> {
    /// `kept` has the GPUs that have no task but are kept for a batch, each with that batch.
    pub fn new(
        snapshot: &'a Snapshot<'a>,
        learner: &'a Learner,
        now: Time,
        requests: Vec<Request<'a>>,
        kept: Vec<(usize, &'a Job<'a>)>,
    ) -> Self {
        let mut is_empty = vec![true; snapshot.nodes.len()];
        for gpu in &snapshot.gpus {
            is_empty[gpu.node] &=
                matches!(gpu.worker, Worker::None) && gpu.availability == Availability::Available;
        }
        let mut slots: Vec<_> = (snapshot.gpus.iter())
            .map(|gpu| Slot::new(gpu, &snapshot.nodes[gpu.node], is_empty[gpu.node]))
            .collect();
        for (gpu, job) in kept {
            (slots[gpu].tasks, slots[gpu].kept_for) = (1, Some(job));
        }
        let mut shares: HashMap<_, Share> = HashMap::default();
        for (gpu, slot) in slots.iter().enumerate() {
            if let Some(namespace) = slot.namespace() {
                shares.entry(namespace).or_default().workers += 1;
            }
            // While a GPU changes hands it counts for both namespaces.
            let tasks = (slot.gpu.tasks.iter()).map(|task| (task.namespace, task.size));
            for (namespace, size) in tasks.chain(slot.kept_for.map(|it| (it.namespace, it.size))) {
                let share = shares.entry(namespace).or_default();
                if share.busy.last() != Some(&gpu) {
                    share.busy.push(gpu);
                    share.served += usize::from(size > 0);
                }
            }
        }
        Self {
            snapshot,
            learner,
            now,
            slots,
            requests,
            bookings: Vec::new(),
            shares,
            by_node: OnceCell::new(),
            updates: Updates::new(snapshot, learner),
        }
    }

    /// The older revision that the job's model would be written over on this GPU.
    pub fn overwritten(&self, job: &Job<'a>, gpu: usize) -> Option<&'a ModelKey> {
        let slot = &self.slots[gpu];
        let old = (self.updates).overwritten(slot.gpu, job.tenant(), job.lineage)?;
        (slot.warmth(job) == Warmth::OtherModel).then_some(&old.model)
    }

    /// Counts GPUs that have yet to join against the namespace's limit, and its place in the queue.
    pub fn promise(&mut self, namespace: &'a str, gpus: usize) {
        let share = self.shares.entry(namespace).or_default();
        (share.promised, share.served) = (share.promised + gpus, share.served + gpus);
    }

    /// The same for GPUs that a job waits for, which its namespace's later jobs could otherwise take
    /// one by one.
    pub fn keep(&mut self, namespace: &'a str, gpus: usize) {
        let share = self.shares.entry(namespace).or_default();
        (share.kept, share.served) = (share.kept + gpus, share.served + gpus);
    }

    /// Undoes every [`Self::keep`], before the same jobs take their turns for new nodes.
    pub fn release_kept(&mut self) {
        for share in self.shares.values_mut() {
            share.served -= std::mem::take(&mut share.kept);
        }
    }

    /// How many GPUs of the namespace's limit are kept for jobs that wait.
    pub fn kept(&self, namespace: &str) -> usize {
        self.shares.get(namespace).map_or(0, Share::all_kept)
    }

    /// Whether the namespace's busy and promised GPUs leave its quota no room for one of the job's
    /// workers. Its idle workers would give way.
    pub fn fills(&self, job: &Job, quota: GpuQuota) -> bool {
        let is_counted =
            |&&gpu: &&usize| self.slots[gpu].gpu.quota_resource == Some(quota.resource);
        let taken = |share: &Share| share.busy.iter().filter(is_counted).count() + share.promised;
        self.shares.get(job.namespace).map_or(0, taken) + job.gpu_count() > quota.limit()
    }

    pub fn gpus_by_node(&self) -> &[Vec<usize>] {
        self.by_node.get_or_init(|| {
            let mut by_node = vec![Vec::new(); self.snapshot.nodes.len()];
            for (index, gpu) in self.snapshot.gpus.iter().enumerate() {
                by_node[gpu.node].push(index);
            }
            by_node
        })
    }

    /// Keeps the node's free CPU and memory from every later job of this cycle.
    pub fn reserve_node(&mut self, node: usize) {
        self.set_free(node, Resources::default());
    }

    fn set_free(&mut self, node: usize, free: Resources) {
        if self.snapshot.nodes[node].free.is_some() {
            for gpu in self.gpus_by_node()[node].clone() {
                let slot = &mut self.slots[gpu];
                slot.room = free.plus(slot.worker_size);
            }
        }
    }

    /// The job waits for any of its namespace's GPUs, since the end of its task brings the namespace under its limit.
    pub fn await_own(&mut self, request: Request<'a>) {
        if let Some(share) = self.shares.get_mut(request.job.namespace)
            && !share.is_awaited
        {
            share.is_awaited = request.kind() == 0;
            for &gpu in &share.busy {
                self.slots[gpu].add_waiter(request);
            }
        }
    }

    /// The most GPUs that the namespace may have at work, if so many more would take it past that.
    pub fn limit_for(&self, namespace: &str, gpus: usize) -> Option<usize> {
        let max_gpus = self.snapshot.max_gpus(namespace)?;
        let taken = |share: &Share| share.busy.len() + share.promised + share.all_kept();
        (self.shares.get(namespace).map_or(0, taken) + gpus > max_gpus).then_some(max_gpus)
    }

    /// The same for one more of the job's workers.
    pub fn limit_against(&self, job: &Job) -> Option<usize> {
        self.limit_for(job.namespace, job.gpu_count())
    }

    /// Keeps one GPU of its namespace's limit for the first job that waits for one of `gpus`. Later
    /// jobs could otherwise have reached the limit whenever one of those came free. There is no need if
    /// one of them is the namespace's already, since that one counts toward the limit.
    pub fn keep_one(&mut self, job: &Job<'a>, gpus: &[usize]) {
        if self.snapshot.max_gpus(job.namespace).is_some() {
            let is_own = |&gpu: &usize| self.slots[gpu].namespace() == Some(job.namespace);
            let share = self.shares.entry(job.namespace).or_default();
            (share.keeps_one).get_or_insert_with(|| !gpus.iter().any(is_own));
        }
    }

    /// As [`Share::served`].
    pub fn served(&self, namespace: &str) -> usize {
        self.shares.get(namespace).map_or(0, |share| share.served)
    }

    /// Whether a job that waits for the GPU has a better right to it than a batch with so many workers.
    /// A move that would only swap two counts is not worth making.
    pub fn is_owed(&self, gpu: usize, batch: &Job, workers: usize) -> bool {
        let mut waiters = self.slots[gpu].awaited.iter().flatten();
        waiters.any(|request| {
            let job = request.job;
            let [theirs, ours] = [job, batch].map(|job| self.served(job.namespace));
            let [wanted, given] = [job, batch].map(Job::gpu_count);
            let moved = wanted.max(given);
            match request.workers {
                _ if job.priority != batch.priority => {
                    job.priority.raised(request.aged_levels) >= batch.priority
                }
                0 if job.namespace == batch.namespace => true,
                0 => request.is_overtaken || theirs + given <= ours + 1,
                held if job.namespace == batch.namespace => held * wanted + moved < workers * given,
                _ => theirs + moved < ours,
            }
        })
    }
}
