//! What priority means for a job's tasks and its status.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use warmset_core::{Priority, Reason, Step};
use warmset_crds::condition::PRIORITY_CAPPED;
use warmset_crds::{Attempt, InferenceJob, InferenceTask, Preemption};

use super::draft::Draft;
use super::{halt, retry};
use crate::executor::write::Write;
use crate::meta::{id, uid};
use crate::pod::worker_pod;
use crate::reconcile::reservations::Reservation;
use crate::reconcile::view::View;

/// A guess at what jobs will want gives way to High and Critical ones.
const PREFETCH: Priority = Priority::Low;
pub const MAX_FALSE_STARTS: usize = 3;

/// The priority that the task has against preemption, or `None` if it is never preempted.
pub fn of_task(view: View, reservation: &Reservation) -> Option<Priority> {
    let task = reservation.task;
    match task.step() {
        // Only a task with a UID can be named.
        _ if !reservation.exists() => None,
        _ if task.is_prefetch() => Some(PREFETCH),
        // They would keep nothing of their work.
        Some(Step::Prepare {} | Step::Finalize { .. }) if !is_unstarted(view, task) => None,
        _ => {
            let owner = task.owner_references().first()?;
            let job = view.cache.jobs.get((id(task).0, &owner.name))?;
            Some((view.priority(job)).raised(task.spec.aged_levels.unwrap_or(0)))
        }
    }
}

/// Whether the task is still waiting for its worker to start.
pub fn is_unstarted(view: View, task: &InferenceTask) -> bool {
    let pod = || view.cache.pods.get((id(task).0, &task.spec.worker));
    task.status.is_none() && !pod().is_some_and(|pod| worker_pod::has_started(pod))
}

/// How `job` stops a GPU's tasks. Another namespace does not learn its name.
pub fn preemption(view: View, job: &InferenceJob, queue: &[Reservation]) -> Preemption {
    let (priority, (namespace, name)) = (view.priority(job), id(job));
    let first = queue.first().into_iter();
    let gpus: Vec<_> = first.flat_map(|it| view.cache.gpus_of(it.task)).collect();
    let gpu = gpus.join(", ");
    let message = if queue
        .iter()
        .all(|reservation| id(reservation.task).0 == namespace)
    {
        format!("{priority} job {name} took {gpu}")
    } else {
        format!("a {priority} job of another namespace took {gpu}")
    };
    Preemption {
        tasks: (queue
            .iter()
            .map(|reservation| uid(reservation.task).to_owned()))
        .collect(),
        message,
    }
}

/// A job whose workers keep failing to start has a fault, such as a missing Secret, that no GPU fixes.
pub fn may_preempt(job: &InferenceJob) -> bool {
    false_starts(job).is_none_or(|(count, _)| count < MAX_FALSE_STARTS)
}

/// How many times in a row the job's workers have failed to start, and when they last did. A batch's
/// workers that fail together count once.
pub fn false_starts(job: &InferenceJob) -> Option<(usize, Timestamp)> {
    let ended = job.attempts().iter().rev().filter(|a| a.ended_at.is_some());
    let mut failed = ended.take_while(|attempt| never_started(attempt));
    let last = failed.next()?;
    let (mut count, mut placed_at) = (1, last.placed_at.0);
    for attempt in failed {
        if attempt.ended_at.as_ref()?.0 <= placed_at {
            (count, placed_at) = (count + 1, attempt.placed_at.0);
        }
    }
    Some((count, last.ended_at.as_ref()?.0))
}

/// The GPU that the job has cleared and is about to try again. kubelet may refuse a pod that comes
/// just after another, and the victim must not slip back in meanwhile.
pub fn cleared_gpu<'a>(view: View, job: &'a InferenceJob) -> Option<&'a str> {
    let last = (job.attempts().last()).filter(|last| last.preempting && never_started(last))?;
    let gpu = last.gpus.first()?;
    (!view.clock.has_reached(retry::not_before(job))).then_some(gpu)
}

fn never_started(attempt: &Attempt) -> bool {
    attempt.reason.as_deref() == Some(Reason::WorkerNotStarted.as_str())
}

/// If the job has been preempted: since when it has made no progress.
pub fn stalled_since(view: View, job: &InferenceJob) -> Option<Timestamp> {
    job.status.as_ref()?.preemptions?;
    let last_progress = view.history.worker_stats.last_progress(uid(job));
    last_progress.max(Some(halt::active_since(job)))
}

/// The status of a job that says nothing, or the wrong thing, of its namespace's highest priority.
pub fn outdated_cap(view: View, job: &Arc<InferenceJob>) -> Option<Write> {
    let status = job.status.as_ref()?;
    let shown = job.condition(PRIORITY_CAPPED).map(|shown| &shown.message);
    (shown != cap(view, job).as_ref()).then(|| Write::SetStatus {
        job: job.clone(),
        status: status.clone().into(),
        events: Vec::new(),
    })
}

/// Has a status that is being written show the cap too, so that it costs no write of its own.
pub fn show_cap(view: View, write: &mut Write) {
    let Write::SetStatus {
        job,
        status,
        events,
    } = write
    else {
        return;
    };
    let Some(message) = cap(view, job) else {
        return status.conditions.retain(|c| c.type_ != PRIORITY_CAPPED);
    };
    let mut draft = Draft::new(job, view.clock.now);
    draft.status = std::mem::take(status);
    draft.raise(PRIORITY_CAPPED, PRIORITY_CAPPED, &message);
    let (capped, warnings) = draft.into_parts();
    **status = capped;
    events.extend(warnings);
}

fn cap(view: View, job: &InferenceJob) -> Option<String> {
    let (asked, given) = (job.spec.priority.unwrap_or_default(), view.priority(job));
    (given < asked).then(|| {
        format!(
            "the job runs at {given}, not {asked}: that is its namespace's maxPriority, \
             which an admin sets in the chart's teams"
        )
    })
}
