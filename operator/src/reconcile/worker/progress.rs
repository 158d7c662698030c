//! How a task is doing, judged from its report, its GPU and its worker's pod.

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Disposition, Failure, Reason};
use warmset_crds::{Gpu, GpuState, InferenceTask};

use super::{health, occupant, reclaim, schedulable};
use crate::cache::derived::CachedGpu;
use crate::cache::store::Cached;
use crate::executor::write::{Kind, Target};
use crate::meta::{created, id};
use crate::pod::pod_status::{self, State};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;

/// A `Gpu` shows its trouble just before the task that met it does. This long is allowed for that
/// task's report, so that its job hears the cause and pays the retry.
const REPORT_GRACE: SignedDuration = SignedDuration::from_secs(5);
/// A worker's socket closes before kubelet says why. This long is allowed for the cause to arrive.
const CAUSE_GRACE: SignedDuration = SignedDuration::from_secs(10);
/// A preempted task ends at its engine's next step, but may then have answers to save.
const PREEMPTION_GRACE: SignedDuration = SignedDuration::from_secs(30);
/// Failed requests are judged for the job as a whole, not task by task.
const NO_LIMIT_PERCENT: u32 = 100;

#[derive(Debug)]
pub enum Progress {
    /// Its worker is on the way. This and the next two say what the task is waiting for.
    Starting(String),
    /// Its worker cannot start until someone fixes something.
    Stuck(String),
    /// Its worker runs, and has not reported yet.
    Assigned(String),
    /// Its worker has other tasks to run first.
    Queued,
    Working,
    /// It had begun, and its reports cannot get through, for the reason given.
    OutOfContact(String),
    Ended(Result<(), Failure>),
}

pub fn judge(view: View, cached: &Cached<InferenceTask>, reservations: &Reservations) -> Progress {
    let progress = match judge_alone(view, cached) {
        Progress::Ended(Err(failure)) => {
            Progress::Ended(Err(reclaim::explain(view, &cached.object, failure)))
        }
        progress => progress,
    };
    let Some((preempted, since)) = reservations.preemption(&cached.object) else {
        return progress;
    };
    match progress {
        Progress::Ended(_) if has_own_outcome(&cached.object) => progress,
        // A worker that runs is given time to say what it has finished.
        Progress::Assigned(_) | Progress::Working | Progress::OutOfContact(_)
            if !view.clock.has_reached(since + PREEMPTION_GRACE) =>
        {
            progress
        }
        _ => Progress::Ended(Err(preempted)),
    }
}

/// A victim's worker may be removed, and reported lost, before its job has heard of the preemption.
fn has_own_outcome(task: &InferenceTask) -> bool {
    let failure = (task.status.as_ref()).and_then(|report| report.failure.as_ref());
    task.is_finished() && failure.is_none_or(|failure| failure.reason != Reason::WorkerLost)
}

fn judge_alone(view: View, cached: &Cached<InferenceTask>) -> Progress {
    let task = &*cached.object;
    let last_report = task.status.as_ref().filter(|report| report.is_finished());
    match last_report.map(|report| report.verdict_within(NO_LIMIT_PERCENT)) {
        Some(Err(failure)) if failure.reason == Reason::WorkerLost => match observe(view, cached) {
            Err(cause) => Progress::Ended(Err(cause)),
            Ok(_) if !view.clock.has_reached(cached.last_changed + CAUSE_GRACE) => {
                Progress::Working
            }
            Ok(_) => Progress::Ended(Err(failure)),
        },
        Some(verdict) => Progress::Ended(verdict),
        None => match observe(view, cached) {
            Ok(Progress::Starting(why)) if is_past_deadline(view, created(task)) => {
                let hint = "kubelet's Events for that pod say what held it up, \
                            such as a volume that cannot be mounted or a slow image pull";
                too_late(view, &format!("{why}; {hint}"))
            }
            observed => observed.unwrap_or_else(|failure| Progress::Ended(Err(failure))),
        },
    }
}

/// Adjusts a task's progress for its place in its worker's queue.
pub fn in_line(
    view: View,
    reservations: &Reservations,
    was_queued: impl Fn() -> bool,
    cached: &Cached<InferenceTask>,
    progress: Progress,
) -> Progress {
    let task = &*cached.object;
    match progress {
        Progress::Assigned(_) if !reservations.is_first(task) => Progress::Queued,
        Progress::Assigned(why) if has_missed_its_turn(view, cached) => too_late(view, &why),
        // A failure of the task ahead must not cost this job a retry.
        Progress::Ended(Err(failure))
            if failure.reason.disposition() == Disposition::Retried
                && task.status.is_none()
                && was_queued() =>
        {
            Progress::Ended(Err(Failure::new(Reason::WorkerNotStarted, failure.message)))
        }
        progress => progress,
    }
}

/// Whether a prefetch may yet succeed. No worker is started or kept for one.
pub fn is_loading(view: View, cached: &Cached<InferenceTask>) -> bool {
    let task = &*cached.object;
    let pod = view.cache.pods.get(task.worker());
    !task.is_finished()
        && holds_its_gpus(view, task)
        && pod.is_some_and(|pod| health::is_worth_keeping(view, pod))
        && (task.status.is_some() || !has_missed_its_turn(view, cached))
}

fn holds_its_gpus(view: View, task: &InferenceTask) -> bool {
    let gpu = |name| view.cache.gpus.get(("", name));
    (view.cache.gpus_of(task)).all(|name| gpu(name).is_some_and(|gpu| task.is_for(gpu)))
}

fn has_missed_its_turn(view: View, cached: &Cached<InferenceTask>) -> bool {
    let freed = view.history.last_ends(cached.object.worker()).task;
    is_past_deadline(view, cached.first_seen.max(freed))
}

fn is_past_deadline(view: View, start: Timestamp) -> bool {
    (view.clock).has_reached(start + view.settings.worker_start)
}

fn too_late(view: View, why: &str) -> Progress {
    let deadline = health::words(view.settings.worker_start);
    let message = format!("no worker began the job within {deadline}: {why}");
    Progress::Ended(Err(Failure::new(Reason::WorkerNotStarted, message)))
}

/// The progress of a task with no outcome, or why it will never have one.
fn observe(view: View, cached: &Cached<InferenceTask>) -> Result<Progress, Failure> {
    let (cache, task) = (view.cache, &*cached.object);
    reclaim::interruption(view, task).map_or(Ok(()), Err)?;
    let begun = task.status.is_some();
    let name = &task.spec.worker;
    let pod_id = task.worker();
    if !begun && let Some(failure) = occupant::taken(view, task, cached.first_seen) {
        return Err(failure);
    }
    // A fault on any of the worker's GPUs stops the whole worker.
    let members = cache.gpus_of(task).map(|gpu| {
        let gone = || Failure::new(Reason::WorkerLost, format!("GPU {gpu} is gone"));
        cache.gpus.cached(("", gpu)).ok_or_else(gone)
    });
    let members = members.collect::<Result<Vec<_>, _>>()?;
    if let Some((failure, since)) = worst_trouble(&members, task) {
        return match since {
            Some(since) if view.clock.has_reached(since + REPORT_GRACE) => Err(failure),
            Some(_) if begun => Ok(Progress::Working),
            Some(_) => Ok(awaiting_report(name)),
            None => Err(failure),
        };
    }
    let gpus: Vec<_> = members.iter().map(|gpu| &*gpu.object).collect();

    let state = cache.pods.get(pod_id).map(|pod| pod_status::state(pod));
    let end = match &state {
        Some(State::Ended(failure)) => Some(failure),
        Some(_) => None,
        None => view.history.departure(pod_id),
    };
    let lost_node = gpus.iter().find_map(|gpu| health::lost_node(view, gpu));
    // The operator deletes the pod on a lost node, perhaps before the job's status has said why.
    let end = end.filter(|end| end.reason != Reason::WorkerLost || lost_node.is_none());
    if let Some(mut failure) = end.cloned() {
        // The memory may have gone to the task before this one, and kubelet reports a start late.
        if matches!(
            (begun, &failure.reason),
            (false, Reason::HostOutOfMemory) | (true, Reason::WorkerNotStarted)
        ) {
            failure.reason = Reason::WorkerLost;
        }
        return Err(failure);
    }
    if let Some(failure) = lost_node {
        return Err(failure);
    }
    if begun {
        // The operator saw the pod, and its lease or kubelet's choice, before the task could begin. So
        // this is no lag.
        let is_leased = if occupant::is_shared(view, task) {
            !cache.whole_choice(task).is_empty()
        } else {
            gpus.iter().all(|gpu| task.is_for(gpu))
        };
        if state.is_none() || !is_leased {
            let message = format!("worker pod {name} is gone");
            return Err(Failure::new(Reason::WorkerLost, message));
        }
        let silence = (gpus.iter()).find_map(|gpu| health::silence(view, gpu).transpose());
        return Ok((silence.transpose()?).map_or(Progress::Working, Progress::OutOfContact));
    }

    if let Some(why) = (cache.pods.get(pod_id)).and_then(|pod| health::failed_start(view, pod)) {
        return Err(Failure::new(Reason::WorkerNotStarted, why));
    }
    match state {
        None | Some(State::Unbound) => {
            let not_started = |message| Err(Failure::new(Reason::WorkerNotStarted, message));
            if let Some(refusal) = view.expectations.refusal(&Target::new(Kind::Pod, pod_id)) {
                return not_started(format!("the API server refused a worker pod: {refusal}"));
            }
            // A binding goes past the scheduler, so nothing else would honour a cordon.
            for gpu in gpus {
                if let Some(obstacle) = schedulable::obstacle(view, gpu, &task.spec.tolerations) {
                    return not_started(format!("GPU {} is {obstacle}", id(gpu).1));
                }
            }
        }
        Some(State::Stuck { reason, message }) => {
            let why = format!("worker pod {name} cannot start ({reason}): {message}");
            return Ok(Progress::Stuck(why));
        }
        Some(State::Running) => return Ok(awaiting_report(name)),
        Some(State::Starting | State::Ended(_)) => {}
    }
    // One message for lease, pod and binding, so that they cost the job one write.
    Ok(Progress::Starting(format!(
        "waiting for worker pod {name} to start"
    )))
}

fn awaiting_report(worker: &str) -> Progress {
    Progress::Assigned(format!(
        "waiting for the first report from worker pod {worker}"
    ))
}

/// The trouble that best explains why the task stops, and since when its report is awaited, if it is.
/// Every GPU of a broken worker shows that, so the one that has a fault comes first.
fn worst_trouble(
    gpus: &[&CachedGpu],
    task: &InferenceTask,
) -> Option<(Failure, Option<Timestamp>)> {
    let troubles = gpus.iter().filter_map(|gpu| {
        let (failure, state) = (trouble(&gpu.object, task)?, health::state(&gpu.object));
        let since = (gpu.derived.troubled_since).filter(|_| state != GpuState::Unhealthy);
        Some((state.takes_work(), since, failure))
    });
    let (_, since, failure) = troubles.min_by_key(|&(is_healthy, since, _)| (is_healthy, since))?;
    Some((failure, since))
}

/// Why the device plugin will not have the task run.
fn trouble(gpu: &Gpu, task: &InferenceTask) -> Option<Failure> {
    let worker = &task.spec.worker;
    health::fault(gpu).or_else(|| {
        health::is_broken(gpu, task.worker()).then(|| {
            let reason = match task.status {
                Some(_) => Reason::WorkerLost,
                None => Reason::WorkerNotStarted,
            };
            Failure::new(
                reason,
                format!("worker pod {worker} has hung or lost its CUDA context"),
            )
        })
    })
}
