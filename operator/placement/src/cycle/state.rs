//! What a cycle keeps between its steps.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use warmset_core::ModelKey;

use crate::filter::{FeasibleSets, Filter, Quotas};
use crate::fleet::{Fleet, Request};
use crate::gpu_sets::Capacities;
use crate::learner::Learner;
use crate::plan::{Decision, Outcome, Plan, Why};
use crate::preempt::Victims;
use crate::queue::Queue;
use crate::ranges::BatchWorkers;
use crate::score::{Fastest, Policies};
use crate::snapshot::{Access, Demand, Job, Pvc, Snapshot};
use crate::time::{Clock, Time};

/// The most workers that one batch gains in one cycle. The next cycle follows at once.
const MAX_NEWCOMERS: usize = 64;
/// A search for a worker to remove looks at every GPU, so only the first jobs in line get one.
const MAX_SEARCHES: usize = 8;

/// What a request gets, or else what becomes of it.
pub type Verdict<'a> = Result<Choice, Outcome<'a>>;

/// The GPUs of one worker, why they were chosen, and the models to evict.
pub struct Choice {
    pub gpus: Vec<usize>,
    pub why: Why,
    pub evict: Vec<ModelKey>,
}

impl Choice {
    pub fn new(gpus: Vec<usize>, why: Why) -> Self {
        let evict = Vec::new();
        Self { gpus, why, evict }
    }
}

/// A search for a set that finds none would find none for a later job with the same filter and least
/// memory either, or for a later one of the same namespace if the key names that.
pub type SearchKey<'a> = (Filter<'a>, u64, Option<&'a str>);

pub struct Cycle<'a> {
    pub snapshot: &'a Snapshot<'a>,
    pub clock: Clock,
    pub fleet: Fleet<'a>,
    pub queue: Queue<'a>,
    pub feasible: FeasibleSets<'a>,
    pub capacities: Capacities<'a>,
    pub quotas: Quotas<'a>,
    pub policies: Policies,
    pub fastest: Fastest<'a>,
    pub victims: Victims<'a>,
    /// By job.
    pub batches: BTreeMap<usize, BatchWorkers<'a>>,
    /// Whether each job whose variant and number of GPUs have been reconsidered changes either.
    pub switches: HashMap<usize, bool>,
    /// The exclusive PVCs that no pod mounted, and that this cycle has given a task.
    pub taken_pvcs: HashSet<(&'a str, &'a str)>,
    /// The exclusive PVCs that a job waits for. A stream of later jobs could otherwise keep them on
    /// one node for ever.
    pub withheld_pvcs: HashSet<(&'a str, &'a str)>,
    /// The namespaces with a quota that this cycle has given a new worker.
    pub quota_spent: HashSet<&'a str>,
    pub searches: Range<usize>,
    /// The jobs for which a node with room has been sought.
    pub node_searches: HashSet<(Filter<'a>, &'a ModelKey)>,
    /// How often a worker has been sought that could give up each namespace's GPU quota.
    pub quota_searches: HashMap<&'a str, usize>,
    pub set_misses: HashSet<SearchKey<'a>>,
    pub reservation_searches: usize,
    /// Each with the [kind](Request::kind) of its request.
    pub reservation_misses: HashSet<(SearchKey<'a>, usize)>,
    /// How many of the decisions change something.
    actions: usize,
    pub plan: Plan<'a>,
}

impl<'a> Cycle<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>, learner: &'a Learner, now: Time) -> Self {
        let clock = Clock {
            now,
            replan_at: Cell::new(None),
        };
        let has_no_task = |gpu: usize| snapshot.gpus[gpu].tasks.is_empty();
        let mut idle_gpus = (0..snapshot.gpus.len())
            .filter(|&gpu| has_no_task(gpu))
            .count();
        let lowest = snapshot.jobs.iter().map(|job| job.priority).min();
        let (mut requests, mut kept, mut batches) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut plan = Plan::default();
        for (job_index, job) in snapshot.jobs.iter().enumerate() {
            let (workers, vacancies) = match &job.demand {
                Demand::Prompts | Demand::Prepare | Demand::Finalize => (0, 1),
                // Its GPU is kept only from lower jobs, which it would preempt a moment later.
                // Several are kept from every job, or the batch would have to wait for all again.
                Demand::BetweenSteps(gpus) => {
                    let is_wide = job.gpu_count() > 1;
                    if let Some(&first) = gpus.first().filter(|_| is_wide) {
                        (plan.reservations).insert(job_index, snapshot.gpus[first].node);
                    }
                    let gpus = (gpus.iter()).filter(|_| is_wide || Some(job.priority) > lowest);
                    kept.extend(gpus.map(|&gpu| (gpu, job)));
                    (0, 0)
                }
                Demand::Ranges(batch) => {
                    let workers = BatchWorkers::new(batch, has_no_task, &clock);
                    let workers = batches.entry(job_index).or_insert(workers);
                    kept.extend(workers.kept_gpus().map(|gpu| (gpu, job)));
                    (workers.active, workers.vacancies())
                }
            };
            let vacancies = if job.is_cooling_down { 0 } else { vacancies };
            // Only idle GPUs join a batch. Each batch may still ask once, to be told that it waits.
            let count = vacancies
                .min(MAX_NEWCOMERS)
                .min(idle_gpus / job.gpu_count() + 1);
            idle_gpus -= count.saturating_sub(1) * job.gpu_count();
            for workers in workers..workers + count {
                requests.push(Request {
                    id: requests.len(),
                    job,
                    job_index,
                    workers,
                    aged_levels: 0,
                    is_overtaken: false,
                });
            }
            plan.vacancies.push(vacancies);
        }
        plan.decisions.reserve(requests.len());
        let fleet = Fleet::new(snapshot, learner, now, requests, kept);
        Self {
            snapshot,
            clock,
            queue: Queue::new(&fleet),
            victims: Victims::new(&fleet),
            fleet,
            feasible: FeasibleSets::default(),
            quotas: Quotas::new(snapshot),
            policies: Policies::new(snapshot, now),
            fastest: Fastest::default(),
            batches,
            switches: HashMap::default(),
            taken_pvcs: HashSet::default(),
            withheld_pvcs: HashSet::default(),
            quota_spent: HashSet::default(),
            searches: 0..MAX_SEARCHES,
            node_searches: HashSet::default(),
            quota_searches: HashMap::default(),
            capacities: Capacities::default(),
            set_misses: HashSet::default(),
            reservation_searches: 0,
            reservation_misses: HashSet::default(),
            actions: 0,
            plan,
        }
    }

    pub fn has_budget(&self) -> bool {
        (self.snapshot.max_actions).is_none_or(|max| self.actions + self.plan.removals.len() < max)
    }

    pub fn decide(&mut self, job: usize, is_extra: bool, outcome: Outcome<'a>) {
        self.actions += usize::from(match outcome {
            Outcome::Place(_) | Outcome::Switch(..) | Outcome::Resize(_) => true,
            // A batch that has begun is not failed for its expression, so it may be rejected in
            // every cycle. That must not use up other jobs' turns.
            Outcome::Reject(_) => matches!(
                self.snapshot.jobs[job].demand,
                Demand::Prompts | Demand::Prepare
            ),
            _ => false,
        });
        (self.plan.decisions).push(Decision {
            job,
            is_extra,
            outcome,
        });
    }

    pub fn needs_withheld_pvc(&self, job: &'a Job<'a>) -> bool {
        exclusive_pvcs(job).any(|(id, _)| self.withheld_pvcs.contains(&id))
    }
}

/// The job's PVCs that only one node or pod can mount, each after its namespace and name.
pub fn exclusive_pvcs<'a>(
    job: &'a Job<'a>,
) -> impl Iterator<Item = ((&'a str, &'a str), &'a Pvc<'a>)> + Clone {
    let exclusive = job.pvcs.iter().filter(|pvc| pvc.access != Access::Shared);
    exclusive.map(|pvc| ((job.namespace, pvc.name), pvc))
}
