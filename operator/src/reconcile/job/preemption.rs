//! Which tasks can be preempted, and which jobs may preempt them.

use jiff::Timestamp;
use kube::ResourceExt;
use warmset_core::{Priority, Reason, Step};
use warmset_crds::{Attempt, InferenceJob, InferenceTask, Preemption};

use super::{halt, retry};
use crate::meta::{id, uid};
use crate::pod::pod_status;
use crate::reconcile::reservations::Reservation;
use crate::reconcile::view::View;

/// A prefetch is only a guess at future demand, so High and Critical jobs preempt it.
const PREFETCH: Priority = Priority::Low;
/// A job stops preempting others after this many of its workers in a row fail to start.
pub const MAX_FAILED_STARTS: usize = 3;

/// The priority that the task has against preemption, or `None` if it is never preempted.
pub fn task_priority(view: View, reservation: &Reservation) -> Option<Priority> {
    let task = reservation.task;
    match task.step() {
        // A preemption names its victims by UID, which a task has only once it exists.
        _ if !reservation.exists() => None,
        _ if task.is_prefetch() => Some(PREFETCH),
        // These steps would lose all of their work.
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
    let pod = || view.cache.pods.get(task.worker());
    task.status.is_none() && !pod().is_some_and(|pod| pod_status::has_started(pod))
}

/// The preemption by `job` of these tasks, which are all that its GPUs have. Other namespaces are not
/// told the job's name.
pub fn of_tasks(
    view: View,
    job: &InferenceJob,
    gpus: &[&str],
    tasks: &[&InferenceTask],
) -> Preemption {
    let (priority, (namespace, name)) = (view.priority(job), id(job));
    let (gpus, tasks) = (gpus.join(", "), || tasks.iter().copied());
    Preemption {
        tasks: tasks().map(|task| uid(task).to_owned()).collect(),
        message: if tasks().all(|task| id(task).0 == namespace) {
            format!("{priority} job {name} took {gpus}")
        } else {
            format!("a {priority} job of another namespace took {gpus}")
        },
    }
}

/// A job whose workers keep failing to start has a fault, such as a missing Secret, that no GPU fixes.
pub fn may_preempt(job: &InferenceJob) -> bool {
    failed_starts(job).is_none_or(|(count, _)| count < MAX_FAILED_STARTS)
}

/// How many times in a row the job's workers have failed to start, and when they last did. A batch's
/// workers that fail together count once.
pub fn failed_starts(job: &InferenceJob) -> Option<(usize, Timestamp)> {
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

/// The GPUs that the job has cleared by preemption and is about to try again. kubelet may refuse a pod
/// that comes just after another, and the preempted job must not get the GPUs back meanwhile.
pub fn cleared_gpus<'a>(
    view: View,
    job: &'a InferenceJob,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let last = job.attempts().last().filter(|last| {
        last.preempting && never_started(last) && !view.clock.has_reached(retry::not_before(job))
    });
    last.into_iter().flat_map(|it| &it.gpus).map(String::as_str)
}

fn never_started(attempt: &Attempt) -> bool {
    attempt.reason.as_deref() == Some(Reason::WorkerNotStarted.as_str())
}

/// The time since which the job has made no progress, if it has ever been preempted.
pub fn stalled_since(view: View, job: &InferenceJob) -> Option<Timestamp> {
    job.status.as_ref()?.preemptions?;
    let last_progress = view.history.worker_stats.last_progress(uid(job));
    last_progress.max(Some(halt::active_since(job)))
}
