//! Puts queue, filter and policy together.

use foldhash::HashSet;

use crate::fastest::Forecast;
use crate::fleet::{Fleet, Slot};
use crate::policy::Policies;
use crate::preempt::Victims;
use crate::queue::Queue;
use crate::reach::Reaches;
use crate::turns::Backlogs;
use crate::{
    Decision, Gpu, Job, Learner, Obstacle, Outcome, Prefetch, Snapshot, Time, Warmth, Worker,
};

/// While a job has [`Sooner`](crate::Wait::Sooner), plan again at least this often: a task that overruns changes
/// the answer, and no event says so.
pub const REPLAN_AFTER: Time = Time::from_secs(1);

/// One decision for each job, in the order of their turns.
///
/// Each takes those before it as carried out and is made only when asked for, so a caller may stop
/// at any point and pays only for what it used.
pub fn plan<'a>(snapshot: &'a Snapshot<'a>, learner: &'a Learner, now: Time) -> Plan<'a> {
    let fleet = Fleet::new(snapshot, learner);
    Plan {
        snapshot,
        learner,
        now,
        queue: Queue::new(&fleet, learner, now),
        victims: Victims::new(&fleet, learner, now),
        fleet,
        reaches: Reaches::new(snapshot),
        policies: Policies::new(snapshot, now),
        forecast: None,
        backlogs: None,
        out_of_turn: None,
    }
}

pub struct Plan<'a> {
    pub(crate) snapshot: &'a Snapshot<'a>,
    pub(crate) learner: &'a Learner,
    pub(crate) now: Time,
    pub(crate) queue: Queue<'a>,
    pub(crate) fleet: Fleet<'a>,
    pub(crate) reaches: Reaches<'a>,
    pub(crate) policies: Policies,
    pub(crate) victims: Victims<'a>,
    /// Made only once there is an idle GPU to use it on.
    pub(crate) forecast: Option<Forecast<'a>>,
    /// Made only once a job would replace a new worker.
    pub(crate) backlogs: Option<Backlogs<'a>>,
    /// The job that was just placed ahead of the one whose turn it is.
    pub(crate) out_of_turn: Option<usize>,
}

impl<'a> Iterator for Plan<'a> {
    type Item = Decision<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let turn = self.queue.peek()?;
        let (job, outcome) = (turn.job, self.decide(turn));
        if let Some(job) = self.out_of_turn.take() {
            self.queue.remove(job, &self.fleet);
            return Some(Decision { job, outcome });
        }
        (self.queue).advance(turn, matches!(outcome, Outcome::Place(_)), &self.fleet);
        Some(Decision { job, outcome })
    }
}

impl<'a> Plan<'a> {
    /// What the GPUs that no job took should load. There is none until every job has had its turn.
    pub fn prefetches(self) -> Vec<Prefetch<'a>> {
        let (fleet, learner, now) = (&self.fleet, self.learner, self.now);
        if self.queue.peek().is_some()
            || !learner.expects_jobs(now)
            || !fleet.slots.iter().any(Slot::is_idle)
        {
            return Vec::new();
        }
        (self.forecast)
            .unwrap_or_else(|| Forecast::new(self.snapshot, learner, now))
            .prefetches(fleet)
    }

    /// Ends the next job's turn with no decision, if `is_held` says so, and then returns its index.
    pub fn pass_over(&mut self, is_held: impl FnOnce(&Job<'a>) -> bool) -> Option<usize> {
        let turn = self.queue.peek()?;
        is_held(&self.snapshot.jobs[turn.job]).then(|| {
            self.queue.advance(turn, false, &self.fleet);
            turn.job
        })
    }

    /// Whether some GPU in service could take the job once it was idle.
    pub fn could_run(&self, job: &Job) -> bool {
        let footprint = job.sized(self.learner.known(job.namespace, job.model));
        self.snapshot.gpus.iter().any(|gpu| {
            let node = &self.snapshot.nodes[gpu.node];
            gpu.obstacle(node, None).is_none()
                && job.may_use(gpu, node)
                && footprint.is_none_or(|footprint| footprint.fits(gpu.usable_bytes()))
        })
    }

    /// Whether a batch can go on where it has been running: the GPU is in service, is warm for it,
    /// has been given to no job in this plan, and is within its namespace's limit.
    pub fn may_keep(&self, job: &Job, gpu: usize) -> bool {
        let slot = &self.fleet.slots[gpu];
        let node = &self.snapshot.nodes[slot.gpu.node];
        slot.gpu.out_of_service(node).is_none()
            && job.may_use(slot.gpu, node)
            && slot.tasks == slot.gpu.tasks.len()
            && slot.warmth(job) == Warmth::Warm
            && self.is_within_limit(job.namespace, gpu)
    }

    /// Past a limit that was lowered, the first of the busy GPUs are kept.
    fn is_within_limit(&self, namespace: &str, gpu: usize) -> bool {
        let share = self.fleet.shares.get(namespace);
        (self.snapshot.max_gpus(namespace).zip(share)).is_none_or(|(max_gpus, share)| {
            share.workers.max(share.busy.len()) <= max_gpus
                || share.busy.iter().take(max_gpus).any(|&busy| busy == gpu)
        })
    }

    /// The GPUs of the idle workers that take their namespaces past their limits, the emptiest first.
    pub fn surplus_workers(&self) -> Vec<usize> {
        let mut surplus = Vec::new();
        for (&namespace, share) in &self.fleet.shares {
            let max_gpus = self.snapshot.max_gpus(namespace).unwrap_or(usize::MAX);
            if share.workers > max_gpus {
                let mut idle: Vec<_> = (self.fleet.slots.iter().enumerate())
                    .filter(|(_, slot)| slot.is_idle() && slot.namespace() == Some(namespace))
                    .map(|(gpu, slot)| (slot.models(0).count(), gpu))
                    .collect();
                idle.sort_unstable();
                idle.truncate(share.workers - max_gpus);
                surplus.extend(idle.into_iter().map(|(_, gpu)| gpu));
            }
        }
        surplus.sort_unstable();
        surplus
    }

    /// Whether a batch that holds so many GPUs should let this one go to a job that waits for it.
    pub fn is_owed(&self, gpu: usize, batch: &Job, holds: usize) -> bool {
        self.fleet.is_owed(gpu, batch, holds)
    }

    /// For a job that only full nodes could take: the GPU of an idle worker whose removal would
    /// make room for it. The plan goes on as if that worker were stopping.
    pub fn make_room(&mut self, job: &Job) -> Option<usize> {
        let Snapshot { gpus, nodes, .. } = self.snapshot;
        let slots = &mut self.fleet.slots;
        let known = self.learner.known(job.namespace, job.model);
        let footprint = job.sized(known).filter(|_| !job.is_sized_by_hearsay(known));
        let lacks_only_room = |gpu: &&Gpu| {
            let node = &nodes[gpu.node];
            gpu.obstacle(node, None) == Some(Obstacle::NodeFull)
                && job.may_use(gpu, node)
                && footprint.is_none_or(|footprint| footprint.fits(gpu.usable_bytes()))
        };
        let wanted: HashSet<_> = gpus
            .iter()
            .filter(lacks_only_room)
            .map(|gpu| gpu.node)
            .collect();
        let mut neighbours = (0..gpus.len()).filter(|&gpu| wanted.contains(&gpus[gpu].node));
        if neighbours
            .clone()
            .any(|gpu| slots[gpu].worker == Worker::Stopping)
        {
            return None;
        }
        let idle =
            neighbours.find(|&gpu| slots[gpu].is_idle() && slots[gpu].worker != Worker::None)?;
        slots[idle].worker = Worker::Stopping;
        Some(idle)
    }
}
