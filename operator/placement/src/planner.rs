//! Puts queue, filter and policy together.

use foldhash::HashSet;
use warmset_core::Policy;

use crate::fastest::{Choice, Forecast};
use crate::fleet::{Fleet, Slot};
use crate::learner::weight_bytes;
use crate::policy::Policies;
use crate::queue::Queue;
use crate::reach::Reaches;
use crate::{
    Assignment, Decision, Gpu, Job, Learner, LoadAhead, Obstacle, Outcome, Snapshot, Time, Wait,
    Warmth, Why, Worker,
};

/// While a job has [`Wait::Sooner`], plan again at least this often: a task that overruns changes
/// the answer, and no event says so.
pub const REPLAN_AFTER: Time = Time::from_secs(1);

/// One decision for each job, in the order of their turns.
///
/// Each takes those before it as carried out and is made only when asked for, so a caller may stop
/// at any point and pays only for what it used.
pub fn plan<'a>(snapshot: &'a Snapshot<'a>, learner: &'a Learner, now: Time) -> Plan<'a> {
    Plan {
        snapshot,
        learner,
        now,
        queue: Queue::new(snapshot, learner, now),
        fleet: Fleet::new(snapshot),
        reaches: Reaches::new(snapshot),
        policies: Policies::new(snapshot, now),
        forecast: None,
    }
}

pub struct Plan<'a> {
    snapshot: &'a Snapshot<'a>,
    learner: &'a Learner,
    now: Time,
    queue: Queue,
    fleet: Fleet<'a>,
    reaches: Reaches<'a>,
    policies: Policies,
    /// Made only once there is an idle GPU to use it on.
    forecast: Option<Forecast<'a>>,
}

impl<'a> Iterator for Plan<'a> {
    type Item = Decision<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let job = self.queue.peek()?;
        let outcome = self.decide(&self.snapshot.jobs[job]);
        (self.queue).advance(matches!(outcome, Outcome::Place(_)).then_some(self.now));
        Some(Decision { job, outcome })
    }
}

impl<'a> Plan<'a> {
    /// What the GPUs that no job took should load. There is none until every job has had its turn.
    pub fn loads_ahead(self) -> Vec<LoadAhead<'a>> {
        let (fleet, learner, now) = (&self.fleet, self.learner, self.now);
        if self.queue.peek().is_some()
            || !learner.expects_jobs(now)
            || !fleet.slots.iter().any(Slot::is_idle)
        {
            return Vec::new();
        }
        (self.forecast)
            .unwrap_or_else(|| Forecast::new(self.snapshot, learner, now))
            .loads_ahead(fleet)
    }

    /// Ends the next job's turn with no decision, if `is_held` says so, and then returns its index.
    pub fn pass_over(&mut self, is_held: impl FnOnce(&Job<'a>) -> bool) -> Option<usize> {
        let job = self.queue.peek()?;
        is_held(&self.snapshot.jobs[job]).then(|| {
            self.queue.advance(None);
            job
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
    /// and has been given to no job in this plan.
    pub fn may_keep(&self, job: &Job, gpu: usize) -> bool {
        let slot = &self.fleet.slots[gpu];
        let node = &self.snapshot.nodes[slot.gpu.node];
        slot.gpu.out_of_service(node).is_none()
            && job.may_use(slot.gpu, node)
            && slot.tasks == slot.gpu.tasks.len()
            && slot.warmth(job) == Warmth::Warm
    }

    /// Whether a batch that holds so many GPUs should let this one go to a job that waits for it.
    /// A move that would only swap two batches' counts is not worth making.
    pub fn is_owed(&self, gpu: usize, holds: usize) -> bool {
        (self.fleet.slots[gpu].awaited).is_some_and(|theirs| theirs == 0 || theirs + 1 < holds)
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

    fn decide(&mut self, job: &'a Job<'a>) -> Outcome<'a> {
        let (snapshot, learner, now) = (self.snapshot, self.learner, self.now);
        if now < job.not_before {
            return Outcome::BackOff;
        }
        let reach = self.reaches.of(job.placement, &job.volumes);
        if let Some(pin) = job.placement.and_then(|placement| placement.gpus.first())
            && !reach.names_a_gpu()
        {
            let gpus = &snapshot.gpus;
            return Outcome::Wait(Wait::UnknownGpu { pin, gpus });
        }
        let known = learner.known(job.namespace, job.model);
        let mut footprint = job.sized(known);
        let mut fitting = reach.fitting(snapshot, footprint.as_ref());
        // No job waits for ever on hearsay: a worker measures the model again.
        if fitting == 0 && job.is_sized_by_hearsay(known) {
            (footprint, fitting) = (None, reach.gpus.len());
        }
        let (struck, spared) = sort_out_struck(snapshot, job, &reach.gpus[..fitting]);
        let (eligible, unsearched) = if struck.is_empty() {
            let fitting = &reach.gpus[..fitting];
            (fitting, &fitting[reach.exhausted.min(fitting.len())..])
        } else {
            (&spared[..], &spared[..])
        };

        let slots = &mut self.fleet.slots;
        let has_candidate = unsearched.iter().any(|&gpu| match job.policy {
            Policy::Fastest => slots[gpu].is_idle(),
            _ => slots[gpu].accepts(job),
        });
        if !has_candidate {
            for &gpu in unsearched {
                slots[gpu].reserve_for(job);
            }
            if struck.is_empty() {
                reach.exhausted = reach.exhausted.max(fitting);
            }
            let tally = reach.tally(snapshot, footprint.as_ref(), &struck);
            return Outcome::Wait(Wait::RuledOut(tally));
        }

        let (gpu, why, evict) = if job.policy == Policy::Fastest {
            let forecast =
                (self.forecast).get_or_insert_with(|| Forecast::new(snapshot, learner, now));
            let suits = |gpu: usize| {
                let usable_bytes = snapshot.gpus[gpu].usable_bytes();
                footprint.is_none_or(|f| f.fits(usable_bytes)) && !struck.contains(&gpu)
            };
            match forecast.choose(&self.fleet, job, eligible, &suits) {
                Choice::Take { gpu, why, evict } => (gpu, why, evict),
                Choice::Await { gpu } => {
                    self.fleet.await_gpu(job, gpu);
                    let gpu = snapshot.gpus[gpu].name;
                    return Outcome::Wait(Wait::Sooner { gpu });
                }
            }
        } else {
            let model = (job.namespace, job.model);
            let stays_warm = job.policy == Policy::Residency
                && job.holds.is_none()
                && job.profile.is_plain()
                && job.failed_on.is_empty()
                && job.sizing.is_default()
                && struck.is_empty();
            let behind = |gpu: usize| {
                Outcome::Wait(Wait::Behind {
                    gpu: snapshot.gpus[gpu].name,
                })
            };
            if let Some(&gpu) = reach.behind.get(&model).filter(|_| stays_warm) {
                return behind(gpu);
            }
            let (gpu, why) = match self.policies.choose(&self.fleet, job, known, unsearched) {
                Ok(choice) => choice,
                Err(error) => return Outcome::Reject(error),
            };
            if stays_warm
                && why == Why::MostHeadroom
                && let Some(&gpu) = (eligible.iter())
                    .find(|&&gpu| self.fleet.slots[gpu].warmth(job) == Warmth::Warm)
            {
                self.fleet.slots[gpu].reserve_for(job);
                reach.behind.insert(model, gpu);
                return behind(gpu);
            }
            (gpu, why, Vec::new())
        };
        let model_bytes = weight_bytes(known);
        Outcome::Place(Assignment {
            warmth: self.fleet.assign(job, gpu, model_bytes),
            gpu,
            why,
            evict,
        })
    }
}

/// Those of `gpus` that the job passes over for an OOM, and the rest. Both are empty if it passes
/// over none.
fn sort_out_struck(snapshot: &Snapshot, job: &Job, gpus: &[usize]) -> (Vec<usize>, Vec<usize>) {
    if job.struck.is_empty() {
        return Default::default();
    }
    let (struck, spared): (Vec<_>, Vec<_>) =
        (gpus.iter()).partition(|&&gpu| job.struck.contains(&snapshot.gpus[gpu].name));
    if struck.is_empty() || spared.is_empty() {
        return Default::default();
    }
    (struck, spared)
}
