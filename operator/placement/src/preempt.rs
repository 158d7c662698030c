//! Which running work a job may stop in place of waiting for it.
//!
//! A victim is a whole GPU's tasks, all at least two levels below the job. The job must be known to
//! fit there, so that nothing that has started is stopped in vain. Of several, the lowest priority
//! goes, then the worker with the fewest GPUs, and then the one that costs the fewest seconds:
//!
//! ```text
//! what its task has run so far                     at most this is done again
//! + the job's load, unless the GPU is warm for it
//! + two pods' starts and the victim's load         if the worker must be replaced
//! ```

use foldhash::HashMap;
use warmset_core::{ModelKey, Priority, Tier};

use crate::fleet::{Fleet, Slot};
use crate::plan::Warmth;
use crate::snapshot::{Job, WorkerAge};

/// Each search looks at every GPU. A preemption brings on another plan, with as many more.
const MAX_SEARCHES: usize = 64;
/// Each namespace has this many whatever the others have spent, or one's backlog could stop all
/// preemption.
const SEARCHES_FOR_EACH: usize = 4;
/// A job that has failed on a GPU this often is not expected to do better there.
const MAX_FAILURES: usize = 3;

#[derive(Clone, Copy)]
pub enum Search {
    Found {
        gpu: usize,
        victim: Priority,
    },
    /// There is a victim, but nothing says that the job would fit in its place.
    Unproven,
    Nothing,
}

#[derive(Default)]
pub struct Victims<'a> {
    lowest: Option<Priority>,
    searches: usize,
    searches_of: HashMap<&'a str, usize>,
    /// The last search for each model that found none. A backlog is mostly of similar jobs.
    misses: HashMap<(&'a str, &'a ModelKey), (&'a Job<'a>, Search)>,
}

impl<'a> Victims<'a> {
    pub fn new(fleet: &Fleet) -> Self {
        Self {
            lowest: fleet.slots.iter().filter_map(|slot| slot.priority).min(),
            ..Self::default()
        }
    }

    /// Whether a search could find anything.
    pub fn exist_for(&self, job: &Job) -> bool {
        job.may_preempt && (self.lowest).is_some_and(|lowest| job.priority.preempts(lowest))
    }

    /// Counts a search for the job. If it is to have none, the error is the result to go by.
    pub fn begin_search(&mut self, job: &'a Job<'a>) -> Result<(), Search> {
        let miss = self.misses.get(&(job.namespace, job.model));
        if let Some(&(_, search)) = miss.filter(|(other, _)| job.is_similar_to(other)) {
            return Err(search);
        }
        let own = self.searches_of.entry(job.namespace).or_default();
        if self.searches >= MAX_SEARCHES && *own >= SEARCHES_FOR_EACH {
            return Err(Search::Nothing);
        }
        self.searches += 1;
        *own += 1;
        Ok(())
    }

    pub fn note_miss(&mut self, job: &'a Job<'a>, search: Search) -> Search {
        (self.misses).insert((job.namespace, job.model), (job, search));
        search
    }

    /// `gpus` are those that the job may have. If it `is_sized`, it is known to fit them.
    pub fn search(
        &mut self,
        fleet: &Fleet,
        job: &'a Job<'a>,
        gpus: impl Iterator<Item = usize>,
        is_sized: bool,
    ) -> Search {
        if let Err(search) = self.begin_search(job) {
            return search;
        }
        let (mut search, mut cheapest) = (Search::Nothing, None);
        for gpu in gpus {
            match check(fleet, job, gpu, is_sized) {
                Search::Found { victim, .. } => {
                    let slot = &fleet.slots[gpu];
                    let (failures, seconds) =
                        (job.failures_on(slot.gpu), cost_seconds(fleet, job, slot));
                    let cost = (failures, has_job(slot), victim, slot.width(), seconds, gpu);
                    if cheapest.is_none_or(|cheapest| cost < cheapest) {
                        cheapest = Some(cost);
                    }
                }
                Search::Unproven => search = Search::Unproven,
                Search::Nothing => {}
            }
        }
        if let Some((.., victim, _, _, gpu)) = cheapest {
            return Search::Found { gpu, victim };
        }
        self.note_miss(job, search)
    }
}

fn cost_seconds(fleet: &Fleet, job: &Job, slot: &Slot) -> f64 {
    let (learner, running) = (fleet.learner, &slot.gpu.tasks[0]);
    let load = |namespace, model| learner.reload_seconds(learner.known(namespace, model));
    let setup = match slot.warmth(job) {
        Warmth::Warm => 0.0,
        warmth if warmth.keeps_worker() => load(job.namespace, job.model),
        _ => {
            load(job.namespace, job.model)
                + 2.0 * learner.start_seconds()
                + load(running.namespace, &running.model)
        }
    };
    setup + fleet.now.saturating_sub(running.since).as_secs_f64()
}

/// Whether the job may take this one GPU.
pub fn check(fleet: &Fleet, job: &Job, gpu: usize, is_sized: bool) -> Search {
    let slot = &fleet.slots[gpu];
    let is_below = |&victim: &Priority| job.may_preempt && job.priority.preempts(victim);
    let Some(victim) = slot.priority.filter(is_below) else {
        return Search::Nothing;
    };
    let is_loading_for_it = !has_job(slot) && slot.warmth(job) == Warmth::Warm;
    let is_hopeless =
        job.oom_on.contains(&slot.gpu.name) || job.failures_on(slot.gpu) >= MAX_FAILURES;
    // Whether several GPUs leave room depends on the whole set.
    let lacks_room = job.gpu_count() == 1 && !slot.has_room_for(job);
    if is_loading_for_it || is_hopeless || lacks_room {
        Search::Nothing
    } else if is_sized || slot.gpu.worker_age == WorkerAge::Starting || has_run_on(job, slot) {
        Search::Found { gpu, victim }
    } else {
        Search::Unproven
    }
}

/// Whether the GPU has any task other than a prefetch.
fn has_job(slot: &Slot) -> bool {
    slot.gpu.tasks.iter().any(|task| task.size > 0)
}

/// A model that is in the GPU's memory fits it, though a restart has lost its footprint.
fn has_run_on(job: &Job, slot: &Slot) -> bool {
    let mut resident = slot.gpu.resident.iter();
    job.sizing.is_default()
        && slot.warmth(job).keeps_worker()
        && resident.any(|held| held.tier == Tier::Gpu && held.model == *job.model)
}

impl Job<'_> {
    /// Whether, for the same namespace and model, a search would find what `other`'s did.
    fn is_similar_to(&self, other: &Self) -> bool {
        let terms = |job: &Self| (job.priority, job.profile, job.placement, job.footprint);
        terms(self) == terms(other)
            && (self.sizing, self.scope) == (other.sizing, other.scope)
            && (&self.failed_on, &self.oom_on) == (&other.failed_on, &other.oom_on)
    }
}
