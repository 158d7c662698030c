//! Matches jobs with their tasks.

pub mod batch;
pub mod demand;
pub mod draft;
pub mod ending;
pub mod halt;
pub mod isolation;
pub mod priority;
pub mod quality;
pub mod resume;
pub mod retry;
pub mod status;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::SignedDuration;
use warmset_core::{Failure, Reason};
use warmset_crds::{InferenceJob, InferenceTask, Phase, condition};

use self::batch::Batch;
use self::demand::{Demand, Next};
use self::halt::Halt;
use super::reservations::Reservations;
use super::view::View;
use super::worker::progress::{self, Progress};
use super::write_queue::WriteQueue;
use crate::cache::store::Cached;
use crate::executor::write::Write;
use crate::meta::{controller_uid, id, uid};

/// Folds each job's tasks into it, deletes the tasks and the jobs that are no longer needed, and
/// returns the jobs that need a task.
pub fn follow<'a>(
    view: View<'a>,
    reservations: &mut Reservations<'a>,
    writes: &mut WriteQueue,
) -> Vec<Demand<'a>> {
    let (cache, now) = (view.cache, view.clock.now);
    let (mut tasks, mut spent) = (BTreeMap::new(), Vec::new());
    for cached in cache.tasks.iter() {
        let task = &*cached.object;
        if !task.is_prefetch() {
            let owner = controller_uid(task).unwrap_or(uid(task));
            tasks.insert((owner, task.spec.attempt), cached);
        } else if progress::is_loading(view, cached) {
            reservations.add(task, cached.first_seen);
        } else {
            spent.push(cached);
        }
    }
    let creations = creations(view, reservations);

    let (mut placed, mut batches, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
    for cached in cache.jobs.iter() {
        let (job, owner) = (&cached.object, uid(&*cached.object));
        let creations = creations.get(owner).map_or(&[][..], Vec::as_slice);
        if !job.phase().is_finished()
            && let Some(write) = priority::outdated_cap(view, job)
        {
            writes.chore(|| Some(write));
        }
        if job.phase().is_finished() {
            if has_expired(view, job) {
                writes.chore(|| Some(Write::DeleteJob(job.clone())));
            }
        } else if job.is_batch() {
            let own = tasks.extract_if((owner, 0)..=(owner, u32::MAX), |_, _| true);
            let own = own.map(|(_, task)| task);
            batches.push(Batch::gather(
                view,
                cached,
                own,
                creations,
                reservations,
                &mut spent,
            ));
        } else if let Some(task) = tasks.remove(&(owner, retry::current_attempt(job))) {
            if quality::is_outdated(cached, &task.object) {
                spent.push(task);
                continue;
            }
            let progress = progress::judge(view, task, reservations);
            if !matches!(progress, Progress::Ended(_)) {
                reservations.add(&task.object, task.first_seen);
            }
            placed.push((job, task, progress));
        } else if let Some((task, None)) = creations.first() {
            reservations.add(task, now);
        } else if let halt = Halt::of(view, job)
            && (halt.is_some() || job.phase() == Phase::Suspended)
        {
            if !(matches!(halt, Some(Halt::Suspend)) && job.phase() == Phase::Suspended) {
                writes.extend(status::halt(job, None, halt.as_ref(), now));
            }
        } else if retry::has_open_attempt(job) {
            // An attempt is recorded only once its task has been seen, so this is no lag.
            let message = "the job's task was deleted, as by `helm uninstall`";
            let failure = Failure::new(Reason::WorkerEvicted, message);
            writes.extend(status::abandon(job, failure, now));
        } else if let Some((_, Some(refusal))) = creations.first() {
            writes.chore(|| status::task_refused(job, refusal, now));
        } else {
            waiting.push(Demand {
                job: cached,
                last_task: retry::current_attempt(job) - 1,
                is_untouched: resume::kept(job).is_empty(),
                next: Next::Prompts,
            });
        }
    }
    for (job, task, progress) in placed {
        fold(view, reservations, job, task, progress, writes);
    }
    waiting.extend((batches.into_iter()).filter_map(|batch| batch.advance(reservations, writes)));

    // What is left is folded already, or its job is gone.
    for task in tasks.into_values().chain(spent) {
        discard(task, reservations, writes);
    }
    // A creation time is in whole seconds. Within one, the order of arrival decides.
    waiting.sort_by_key(|demand| demand.job.first_seen);
    waiting
}

/// The tasks that are being created, by their jobs' UIDs, each with its refusal if it met one.
fn creations<'a>(
    view: View<'a>,
    reservations: &mut Reservations<'a>,
) -> HashMap<&'a str, Vec<(&'a InferenceTask, Option<&'a str>)>> {
    let mut creations: HashMap<_, Vec<_>> = HashMap::new();
    for (write, refusal) in view.expectations.blocking(view.clock.now) {
        if let Write::CreateTask(task) = write
            && view.cache.tasks.get(id(&**task)).is_none()
        {
            if !task.is_prefetch() {
                let owner = controller_uid(&**task).unwrap_or_default();
                creations.entry(owner).or_default().push((&**task, refusal));
            } else if refusal.is_none() {
                reservations.add(task, view.clock.now);
            }
        }
    }
    creations
}

/// Brings a job with inline prompts up to date with its task.
fn fold(
    view: View,
    reservations: &Reservations,
    job: &Arc<InferenceJob>,
    task: &Cached<InferenceTask>,
    progress: Progress,
    writes: &mut WriteQueue,
) {
    let was_queued = || {
        let shown = job.condition(condition::COMPLETE);
        shown.is_some_and(|shown| shown.reason == status::QUEUED)
    };
    let progress = progress::in_line(view, reservations, was_queued, task, progress);
    let halt = Halt::of(view, job);
    if matches!(progress, Progress::Ended(_)) && job.phase() != Phase::Suspended {
        writes.extend(status::fold(view, job, &task.object, progress));
    } else if halt.is_some() || job.phase() == Phase::Suspended {
        let task = Some(&*task.object).filter(|_| halt.is_some());
        writes.extend(status::halt(job, task, halt.as_ref(), view.clock.now));
    } else if (view.clock).has_reached(task.first_seen + status::QUIET_START) {
        writes.chore(|| status::fold(view, job, &task.object, progress));
    }
}

/// The plugin cancels a task that still runs.
fn discard<'a>(
    cached: &'a Cached<InferenceTask>,
    reservations: &mut Reservations<'a>,
    writes: &mut WriteQueue,
) {
    let task = &cached.object;
    if task.metadata.deletion_timestamp.is_none() {
        writes.push(Write::DeleteTask(task.clone()));
        if !task.is_finished() {
            reservations.cancel(task);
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
