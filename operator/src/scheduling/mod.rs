//! Asks the planner about the jobs that need a task, and turns its decisions into writes.

mod batch;
mod census;
mod fleet;
mod mounts;
mod placer;
mod quality;
mod runtimes;
mod startup;
mod task;

use warmset_core::{ModelKey, Sizing};
use warmset_placement::{
    self as planner, Decision, Obstacle, Outcome, REPLAN_AFTER, Scope, Snapshot, Volumes, Wait,
};

use self::batch::Demand;
use self::census::Census;
use self::mounts::{CLAIM_IN_USE, CLAIM_NOT_FOUND, Hindrance};
use self::placer::Placer;
use self::quality::Choices;
use crate::cache::derived::{self, CachedJob};
use crate::cache::ooms::Standing;
use crate::cache::variants::Listed;
use crate::executor::write::Write;
use crate::meta::{id, since_epoch, uid};
use crate::metrics::Fleet;
use crate::reconcile::job::file::end_unpublished;
use crate::reconcile::job::{demand, halt, priority, resume, retry, status};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

const INVALID_EXPRESSION: &str = "InvalidExpression";
/// The most GPUs that one batch gains in one decision. The next decision follows at once.
const MAX_NEWCOMERS: usize = 64;
/// The planner looks through a job's list of GPUs to avoid for each GPU that it weighs.
const MAX_AVOIDED: usize = 64;

/// A job that the planner can be asked about.
pub struct Applicant<'a> {
    pub cached: &'a CachedJob,
    pub model: &'a Listed,
    pub is_untouched: bool,
    pub demand: Option<Demand<'a>>,
    /// What it is to the planner, if it has GPUs for its ranges already.
    pub running: Option<Box<planner::Job<'a>>>,
}

/// Then finds a use for the GPUs that are left idle. Returns the last GPU that was chosen in turn,
/// and a count of the fleet if every job had its turn.
pub fn place<'a>(
    view: View<'a>,
    reservations: &'a Reservations<'a>,
    waiting: Vec<demand::Demand<'a>>,
    writes: &mut WriteQueue,
) -> (Option<String>, Option<Fleet>) {
    let (history, now) = (&view.history, view.clock.now);
    if writes.is_full() {
        return (None, None);
    }
    let mut placer = Placer::new(view, reservations);
    let mut snapshot = Snapshot {
        last_served: (history.last_served.iter())
            .map(|(namespace, &at)| (namespace.as_str(), since_epoch(at)))
            .collect(),
        last_promoted: (history.last_promoted.iter())
            .map(|((namespace, priority), &at)| ((namespace.as_str(), *priority), since_epoch(at)))
            .collect(),
        ageing: view.settings.ageing,
        teams: Some(&view.settings.teams),
        last_in_turn: history.last_in_turn.as_deref(),
        ..fleet::snapshot(view, reservations)
    };
    let cleared = (waiting.iter()).filter_map(|job| priority::cleared_gpu(view, &job.job.object));
    for gpu in (cleared.chain(reservations.cleared())).filter_map(|gpu| placer.index_of(gpu)) {
        // No job is given a GPU in this state.
        snapshot.gpus[gpu].worker = planner::Worker::Stopping;
    }
    let queued = waiting.len();
    let (mut applicants, owners) = apply(&mut placer, waiting, &mut snapshot, writes);
    let jobs = owners.iter().map(|&owner| applicants[owner].cached);
    placer.startup.tend_checks(&snapshot, jobs, writes);

    let choices = Choices::of(&placer, &applicants);
    let mut plan = planner::plan(&snapshot, &history.learner, since_epoch(now));
    choices.leave_cooldowns(&mut plan, writes);
    let (mut census, mut counted) = (Census::new(view, applicants.len()), None);
    while !writes.is_full() {
        if choices.take_turn(&mut plan, &owners, &mut placer, writes) {
            continue;
        }
        if let Some(job) =
            plan.pass_over(|job| placer.mounts.is_withheld(job.namespace, job.profile))
        {
            let cached = applicants[owners[job]].cached;
            let why = "an earlier job is waiting to mount the job's claim";
            if snapshot.jobs[job].holds.unwrap_or(0) == 0 {
                writes.chore(|| status::hinder(cached, CLAIM_IN_USE, why, queued, view.clock));
            }
            continue;
        }
        let Some(Decision { job, outcome }) = plan.next() else {
            counted = Some(census.finish(&snapshot, &applicants));
            placer.keep_batches_going(&plan, &mut applicants, writes);
            for gpu in plan.surplus_workers() {
                placer.remove_worker(gpu, writes);
            }
            placer.use_idle_gpus(plan.prefetches(), writes);
            break;
        };
        if let Outcome::Wait(wait) = &outcome {
            census.note_wait(owners[job], &snapshot.jobs[job], wait);
        }
        let (applicant, job) = (&mut applicants[owners[job]], &snapshot.jobs[job]);
        let cached = applicant.cached;
        // A batch that has a GPU shows what that one is doing.
        let is_shown = job.holds.is_none_or(|holds| holds == 0);
        match outcome {
            Outcome::Place(assignment) => placer.assign(applicant, &assignment, writes),
            Outcome::Wait(wait) => {
                if matches!(wait, Wait::Sooner { .. }) {
                    view.clock.wake_at(now + REPLAN_AFTER);
                }
                if let Wait::RuledOut(tally) = wait {
                    placer.clear_the_way(&mut plan, cached, job, &tally, writes);
                }
                if is_shown {
                    writes.chore(|| show_wait(&placer, cached, &wait, queued));
                }
            }
            Outcome::BackOff => {
                view.clock.wake_at(retry::not_before(&cached.object));
                if is_shown {
                    writes.chore(|| status::back_off(view, &cached.object));
                }
            }
            Outcome::Reject(error) if is_shown => {
                let hindrance = (INVALID_EXPRESSION, error.to_string());
                reject(view, cached, &hindrance, queued, writes);
            }
            Outcome::Reject(_) => {}
        }
    }
    (placer.last_in_turn.map(str::to_owned), counted)
}

fn show_wait<'a>(
    placer: &Placer<'a>,
    cached: &'a CachedJob,
    wait: &Wait,
    queued: usize,
) -> Option<Write> {
    let clock = placer.view.clock;
    if let Wait::RuledOut(tally) = wait
        && tally.count(Obstacle::NeedsNewWorker) > 0
        && let Some((reason, why)) = placer.startup.hindrance(cached)
    {
        let end = (!tally.clears_by_itself() && placer.startup.is_refusal_lasting(cached))
            .then(|| end_unpublished(placer.view, &cached.object, &why));
        return (end.flatten()).or_else(|| status::hinder(cached, reason, &why, queued, clock));
    }
    status::wait(cached, wait, queued, clock)
}

/// Adds one job to the snapshot for each GPU that is wanted, and tells the rest why they wait.
/// Returns the applicants, and which of them each of the snapshot's jobs stands for.
fn apply<'a>(
    placer: &mut Placer<'a>,
    waiting: Vec<demand::Demand<'a>>,
    snapshot: &mut Snapshot<'a>,
    writes: &mut WriteQueue,
) -> (Vec<Applicant<'a>>, Vec<usize>) {
    let (view, queued) = (placer.view, waiting.len());
    // Only idle GPUs join a batch. Each may still ask once, to say that it waits.
    let mut idle = (snapshot.gpus.iter().filter(|gpu| gpu.tasks.is_empty())).count();
    let (mut applicants, mut owners) = (Vec::new(), Vec::new());
    let priorities = waiting.iter().map(|job| view.priority(&job.job.object));
    let lowest = priorities.min();
    for demand in waiting {
        let (cached, is_untouched) = (demand.job, demand.is_untouched);
        let demand = Demand::of(view, demand, placer.reservations);
        // Only a lower job is worth keeping from a GPU, which this one would then take back.
        let is_lowest = || Some(view.priority(&cached.object)) == lowest;
        if demand.as_ref().is_some_and(Demand::is_between_steps) && is_lowest() {
            continue;
        }
        let holds = demand.as_ref().and_then(Demand::workers).unwrap_or(0);
        let (model, mut job) = match describe(view, cached, demand.as_ref()) {
            Ok(described) => described,
            Err(_) if holds > 0 => continue,
            Err(hindrance) => {
                reject(view, cached, &hindrance, queued, writes);
                continue;
            }
        };
        job.volumes = match placer.mounts.reach(job.namespace, job.profile) {
            Ok(volumes) => volumes,
            Err(_) if holds > 0 => continue,
            Err((reason, why)) => {
                let is_gone = reason == CLAIM_NOT_FOUND;
                writes.chore(|| {
                    let end = is_gone.then(|| end_unpublished(view, &cached.object, &why));
                    (end.flatten())
                        .or_else(|| status::hinder(cached, reason, &why, queued, view.clock))
                });
                continue;
            }
        };
        job.scope = placer.startup.scope(cached, writes);
        let mut wanted = demand.as_ref().map_or(1, Demand::vacancies);
        if !(demand.as_ref()).is_some_and(|d| d.is_publishing() || d.is_between_steps()) {
            let learner = &view.history.learner;
            let footprint_bytes = || Some(learner.footprint(&job)?.portable_bytes());
            let standing = standing(view, job.namespace, job.model, footprint_bytes);
            job.struck = standing.struck;
            if let Some(cooldown) = standing.cooldown {
                wanted = 0;
                if holds == 0 {
                    writes.chore(|| status::cool_down(cached, cooldown, queued, view.clock));
                }
            }
        }
        for gpu in demand
            .iter()
            .flat_map(Demand::kept)
            .filter_map(|gpu| placer.index_of(gpu))
        {
            snapshot.gpus[gpu].tasks.push(planner::Task {
                namespace: job.namespace,
                model: job.model.clone(),
                size: 1,
                since: since_epoch(view.clock.now),
                cold: false,
                priority: None,
            });
        }
        let running = (holds > 0).then(|| Box::new(job.clone()));
        let more = wanted.min(MAX_NEWCOMERS).saturating_sub(1).min(idle);
        idle -= more;
        snapshot.jobs.extend((1..=more).map(|nth| planner::Job {
            holds: Some(holds + nth),
            ..job.clone()
        }));
        snapshot.jobs.extend((wanted > 0).then_some(job));
        owners.resize(snapshot.jobs.len(), applicants.len());
        applicants.push(Applicant {
            cached,
            model,
            is_untouched,
            demand,
            running,
        });
    }
    (applicants, owners)
}

/// The job cannot run as written. A batch that has begun waits for its placement to be fixed, since
/// it could not publish what it has done either. A runtime may be applied after its jobs.
fn reject(
    view: View,
    cached: &CachedJob,
    (reason, why): &Hindrance,
    queued: usize,
    writes: &mut WriteQueue,
) {
    if cached.object.batch_record().pinned.is_some() || *reason == runtimes::NOT_FOUND {
        writes.chore(|| status::hinder(cached, reason, why, queued, view.clock));
    } else {
        writes.extend(status::reject(&cached.object, reason, why, view.clock.now));
    }
}

/// The strikes against a model. The operator decides again when they change.
pub fn standing<'a>(
    view: View<'a>,
    namespace: &str,
    model: &ModelKey,
    footprint_bytes: impl FnOnce() -> Option<u64>,
) -> Standing<'a> {
    let cooldown = view.settings.oom_cooldown;
    let standing = (view.cache.ooms).of(namespace, model, footprint_bytes, cooldown);
    let ends = standing.cooldown.map(|cooldown| cooldown.end);
    (ends.into_iter().chain(standing.changes_at)).for_each(|time| view.clock.wake_at(time));
    standing
}

/// The job in the planner's terms, or else why it cannot run as written.
pub fn describe<'a>(
    view: View<'a>,
    cached: &'a CachedJob,
    demand: Option<&Demand>,
) -> Result<(&'a Listed, planner::Job<'a>), Hindrance> {
    let (job, derived) = (&*cached.object, &cached.derived);
    let model =
        (derived.model.as_ref()).map_err(|error| (status::INVALID_REQUEST, error.clone()))?;
    (derived.files.as_ref()).map_err(|error| (status::INVALID_REQUEST, error.clone()))?;
    let expression = (derived.expression.as_ref().map(Result::as_ref))
        .transpose()
        .map_err(|error| (INVALID_EXPRESSION, error.to_string()))?;
    let is_publishing = demand.is_some_and(Demand::is_publishing);
    if !is_publishing {
        runtimes::check(view, cached)?;
    }
    let failed = job.attempts().iter().filter(|attempt| attempt.has_failed());
    let mut failed_on: Vec<_> = failed.flat_map(|a| &a.gpus).map(String::as_str).collect();
    if is_publishing {
        failed_on.extend(view.history.worker_stats.silent(uid(job)).take(MAX_AVOIDED));
    }
    let unanswered = (job.spec.input.prompts.len()).saturating_sub(resume::kept(job).len());
    let requests = demand.map_or(unanswered as u64, Demand::requests_for_one);
    let described = planner::Job {
        namespace: id(job).0,
        profile: &derived.profile,
        volumes: Volumes::default(),
        scope: Scope::Any,
        priority: view.priority(job),
        may_preempt: priority::may_preempt(job),
        thwarted_since: priority::thwarted_since(view, job).map(since_epoch),
        holds: demand.and_then(Demand::workers),
        workload: job.workload(),
        model: &model.key,
        lineage: &model.lineage,
        sizing: if is_publishing {
            // It loads no model, so any GPU will do.
            Sizing {
                context_length: None,
                gpu_memory_bytes: Some(0),
            }
        } else {
            model.sizing
        },
        footprint: job.footprint(),
        max_offload_bytes: runtimes::max_offload_bytes(view, job),
        struck: Vec::new(),
        size: derived::size(requests, job.workload(), job.spec.parameters.as_ref()).max(1),
        created: since_epoch(demand.map_or_else(|| halt::active_since(job), Demand::waits_since)),
        not_before: since_epoch(retry::not_before(job)),
        failed_on,
        policy: derived::policy(job, view.settings.default_policy),
        placement: job.spec.placement.as_ref(),
        expression,
    };
    Ok((model, described))
}
