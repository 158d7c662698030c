//! Matches jobs with their tasks.

use std::collections::{BTreeMap, HashMap};

use jiff::SignedDuration;
use warmset_core::{Failure, Reason};
use warmset_crds::{InferenceJob, InferenceTask, Phase, condition};

use super::progress::{self, Progress};
use super::{Claims, View, Writes, retry, status};
use crate::cache::Cached;
use crate::facts::CachedJob;
use crate::meta::{controller_uid, uid};
use crate::table::id;
use crate::write::Write;

/// Folds each job's task into it, deletes the tasks and the jobs that are no longer needed, and
/// returns the jobs that need a task.
pub fn follow<'a>(
    view: View<'a>,
    claims: &mut Claims<'a>,
    writes: &mut Writes,
) -> Vec<&'a CachedJob> {
    let (world, now) = (view.world, view.clock.now);
    let (mut tasks, mut spent) = (BTreeMap::new(), Vec::new());
    for cached in world.tasks.iter() {
        let task = &*cached.object;
        if !task.is_load_ahead() {
            let owner = controller_uid(task).unwrap_or(uid(task));
            tasks.insert((owner, task.spec.attempt), cached);
        } else if progress::is_loading(view, cached) {
            claims.add(task, cached.first_seen);
        } else {
            spent.push(cached);
        }
    }
    let mut creations = HashMap::new();
    for (write, refusal) in world.ledger.blocking(now) {
        match write {
            Write::CreateTask(task) if !task.is_load_ahead() => {
                creations.insert(controller_uid(&**task), (&**task, refusal));
            }
            Write::CreateTask(task)
                if refusal.is_none() && world.tasks.get(id(&**task)).is_none() =>
            {
                claims.add(task, now);
            }
            _ => {}
        }
    }

    let (mut placed, mut unplaced) = (Vec::new(), Vec::new());
    for cached in world.jobs.iter() {
        let job = &cached.object;
        if job.phase().is_finished() {
            if has_expired(view, job) {
                writes.chore(|| Some(Write::DeleteJob(job.clone())));
            }
        } else if let Some(task) = tasks.remove(&(uid(&**job), retry::current_attempt(job))) {
            let progress = progress::judge(view, task);
            if !matches!(progress, Progress::Ended(_)) {
                claims.add(&task.object, task.first_seen);
            }
            placed.push((job, task, progress));
        } else if retry::has_open_attempt(job) {
            // An attempt is recorded only once its task has been seen, so this is no lag.
            let failure = Failure::new(Reason::WorkerLost, "the job's task was deleted");
            writes.extend(status::abandon(job, failure, now));
        } else {
            match creations.get(&Some(uid(&**job))) {
                Some((task, None)) => claims.add(task, now),
                Some((_, Some(refusal))) => {
                    writes.chore(|| status::task_refused(job, refusal, now));
                }
                None => unplaced.push(cached),
            }
        }
    }
    for (job, task, progress) in placed {
        match progress::in_line(view, claims, job, task, progress) {
            ended @ Progress::Ended(_) => {
                writes.extend(status::fold(view, job, &task.object, ended));
            }
            _ if !view
                .clock
                .has_reached(task.first_seen + status::QUIET_START) => {}
            progress => writes.chore(|| status::fold(view, job, &task.object, progress)),
        }
    }

    // What is left is folded already, or its job is gone.
    for task in tasks.into_values().chain(spent) {
        discard(task, claims, writes);
    }
    // A creation time is in whole seconds. Within one, the order of arrival decides.
    unplaced.sort_by_key(|job| job.first_seen);
    unplaced
}

/// The plugin cancels a task that still runs.
fn discard<'a>(cached: &'a Cached<InferenceTask>, claims: &mut Claims<'a>, writes: &mut Writes) {
    let task = &cached.object;
    if task.metadata.deletion_timestamp.is_none() {
        writes.push(Write::DeleteTask(task.clone()));
        if !task.is_finished() {
            claims.cancelling.insert(task.gpu());
        }
    }
}

fn has_expired(view: View, job: &InferenceJob) -> bool {
    let end = job.condition(match job.phase() {
        Phase::Succeeded => condition::COMPLETE,
        _ => condition::FAILED,
    });
    let expiry = end
        .zip(job.spec.ttl_seconds_after_finished)
        .and_then(|(end, ttl)| {
            // The time is stored without its fraction of a second, and no job may go early.
            let kept = SignedDuration::from_secs(i64::from(ttl) + 1);
            end.last_transition_time.0.checked_add(kept).ok()
        });
    expiry.is_some_and(|expiry| view.clock.has_reached(expiry))
}
