//! Asks the planner about the jobs that have no task, and turns its decisions into writes.

use std::collections::HashMap;

use warmset_core::{ModelKey, ModelUri};
use warmset_crds::Gpu;
use warmset_placement::{
    self as planner, Assignment, Decision, Obstacle, Outcome, REPLAN_AFTER, Snapshot, Wait, Why,
};

use super::{Claims, View, Writes, fleet, leases, retry, status, task};
use crate::facts::{self, CachedJob};
use crate::meta::{created, since_epoch};
use crate::strikes::Standing;
use crate::table::id;
use crate::write::Write;

const INVALID_EXPRESSION: &str = "InvalidExpression";
/// Each search looks at every GPU, so only the first jobs in line get one.
const MAX_ROOM_SEARCHES: usize = 8;

/// Then finds a use for the GPUs that are left idle. Returns the last GPU that was chosen in turn.
pub fn place(
    view: View,
    claims: &Claims,
    unplaced: &[&CachedJob],
    writes: &mut Writes,
) -> Option<String> {
    let (history, now) = (&view.world.history, view.clock.now);
    if writes.is_full() {
        return None;
    }
    let (queue, jobs): (Vec<_>, _) = (unplaced.iter())
        .filter_map(|&cached| {
            let (model, mut job) = describe(view, cached)
                .map_err(|(reason, why)| {
                    writes.extend(status::reject(&cached.object, reason, &why, now));
                })
                .ok()?;
            let footprint_bytes = || Some(history.learner.footprint(&job)?.portable_bytes());
            let standing = standing(view, job.namespace, job.model, footprint_bytes);
            if let Some(cooldown) = standing.cooldown {
                writes.chore(|| status::cool_down(cached, cooldown, unplaced.len(), view.clock));
                return None;
            }
            job.struck = standing.struck;
            Some(((cached, model), job))
        })
        .unzip();
    let snapshot = Snapshot {
        jobs,
        last_served: (history.last_served.iter())
            .map(|(namespace, &at)| (namespace.as_str(), since_epoch(at)))
            .collect(),
        last_in_turn: history.last_in_turn.as_deref(),
        ..fleet::snapshot(view, claims)
    };
    let mut placer = Placer {
        view,
        claims,
        gpus: view.world.gpus.iter().map(|gpu| &*gpu.object).collect(),
        workers: HashMap::new(),
        last_in_turn: None,
    };

    let mut plan = planner::plan(&snapshot, &history.learner, since_epoch(now));
    let mut room_searches = 0..MAX_ROOM_SEARCHES;
    while !writes.is_full() {
        let Some(Decision { job, outcome }) = plan.next() else {
            placer.use_idle_gpus(plan.loads_ahead(), writes);
            break;
        };
        let (cached, model) = queue[job];
        match outcome {
            Outcome::Place(assignment) => placer.assign(cached, model, &assignment, writes),
            Outcome::Wait(wait) => {
                if matches!(wait, Wait::Sooner { .. }) {
                    view.clock.wake_at(now + REPLAN_AFTER);
                }
                if let Wait::RuledOut(tally) = wait
                    && tally.count(Obstacle::NodeFull) > 0
                    && !tally.clears_by_itself()
                    && room_searches.next().is_some()
                    && let Some(gpu) = plan.make_room(&snapshot.jobs[job])
                {
                    placer.remove_worker(gpu, writes);
                }
                writes.chore(|| status::wait(cached, &wait, queue.len(), view.clock));
            }
            Outcome::BackOff => {
                view.clock.wake_at(retry::not_before(&cached.object));
                writes.chore(|| status::back_off(view, &cached.object));
            }
            Outcome::Reject(error) => {
                let why = error.to_string();
                writes.extend(status::reject(
                    &cached.object,
                    INVALID_EXPRESSION,
                    &why,
                    now,
                ));
            }
        }
    }
    placer.last_in_turn.map(str::to_owned)
}

/// The strikes against a model. The operator decides again when they change.
fn standing<'a>(
    view: View<'a>,
    namespace: &str,
    model: &ModelKey,
    footprint_bytes: impl FnOnce() -> Option<u64>,
) -> Standing<'a> {
    let cooldown = view.world.settings.oom_cooldown;
    let standing = (view.world.strikes).of(namespace, model, footprint_bytes, cooldown);
    let ends = standing.cooldown.map(|cooldown| cooldown.end);
    (ends.into_iter().chain(standing.changes_at)).for_each(|time| view.clock.wake_at(time));
    standing
}

/// The job in the planner's terms, or else the reason and the message with which it fails.
fn describe<'a>(
    view: View,
    cached: &'a CachedJob,
) -> Result<(&'a ModelUri, planner::Job<'a>), (&'static str, String)> {
    let job = &*cached.object;
    let (uri, model) = (cached.facts.model.as_ref())
        .map_err(|error| (status::INVALID_REQUEST, error.to_string()))?;
    let expression = (cached.facts.expression.as_ref().map(Result::as_ref))
        .transpose()
        .map_err(|error| (INVALID_EXPRESSION, error.to_string()))?;
    let failed_on = job.attempts().iter().flat_map(|attempt| &attempt.gpus);
    let described = planner::Job {
        namespace: id(job).0,
        model,
        sizing: cached.facts.sizing,
        footprint: job.footprint(),
        struck: Vec::new(),
        size: facts::size(&job.spec.input.prompts, job.spec.parameters.as_ref()).max(1),
        created: since_epoch(created(job)),
        not_before: since_epoch(retry::not_before(job)),
        failed_on: failed_on.map(String::as_str).collect(),
        policy: facts::policy(job, view.world.settings.default_policy),
        placement: job.spec.placement.as_ref(),
        expression,
    };
    Ok((uri, described))
}

struct Placer<'a> {
    view: View<'a>,
    claims: &'a Claims<'a>,
    /// In the snapshot's order.
    gpus: Vec<&'a Gpu>,
    /// The worker of each GPU that this plan has given a job, or `None` if no task came of it.
    workers: HashMap<usize, Option<String>>,
    last_in_turn: Option<&'a str>,
}

impl Placer<'_> {
    fn assign(
        &mut self,
        cached: &CachedJob,
        model: &ModelUri,
        assignment: &Assignment,
        writes: &mut Writes,
    ) {
        let (job, gpu) = (&cached.object, self.gpus[assignment.gpu]);
        let worker = match (self.workers.get(&assignment.gpu), self.claims.on(id(gpu).1)) {
            // The plan counts on a task that there will not be.
            (Some(None), _) => return,
            (Some(Some(worker)), _) => Some(worker),
            (None, [.., last]) => Some(&last.task.spec.worker),
            (None, []) => gpu.spec.holder.as_ref().map(|holder| &holder.pod),
        };
        let worker = worker.filter(|_| assignment.warmth.keeps_worker());
        let given = match task::for_job(
            job,
            model,
            cached.facts.sizing,
            assignment,
            gpu,
            worker.map(String::as_str),
        ) {
            Ok(task) => {
                let worker = task.spec.worker.clone();
                writes
                    .push(Write::CreateTask(task.into()))
                    .then_some(worker)
            }
            Err(why) => {
                let now = self.view.clock.now;
                writes.extend(status::reject(job, status::INVALID_REQUEST, &why, now));
                None
            }
        };
        self.workers.insert(assignment.gpu, given);
        if assignment.why == Why::InTurn {
            self.last_in_turn = Some(id(gpu).1);
        }
    }

    fn remove_worker(&mut self, gpu: usize, writes: &mut Writes) {
        let holder = self.gpus[gpu].spec.holder.as_ref();
        let pod = holder.and_then(|holder| {
            self.view
                .world
                .pods
                .cached((&holder.namespace, &holder.pod))
        });
        writes.extend(pod.map(|pod| Write::DeletePod(pod.object.clone())));
        self.workers.insert(gpu, None);
    }

    /// This comes after the jobs, so that even with no idle time a queue keeps its worker.
    fn use_idle_gpus(&self, loads: Vec<planner::LoadAhead>, writes: &mut Writes) {
        let has_no_strike = |load: &planner::LoadAhead| {
            let standing = standing(self.view, load.namespace, &load.model.key(), || None);
            standing.struck.is_empty()
        };
        let loads = loads.into_iter().filter(has_no_strike);
        let loads: HashMap<_, _> = loads.map(|load| (load.gpu, load)).collect();
        for (index, gpu) in self.gpus.iter().enumerate() {
            let name = id(*gpu).1;
            if self.workers.contains_key(&index)
                || !self.claims.on(name).is_empty()
                || self.claims.cancelling.contains(name)
            {
                continue;
            }
            writes.extend(match leases::overstayed(self.view, gpu) {
                Some(pod) => Some(Write::DeletePod(pod.clone())),
                None => (loads.get(&index).and_then(|load| task::for_load(load, gpu)))
                    .map(|task| Write::CreateTask(task.into())),
            });
        }
    }
}
