//! How a task is doing, judged from its report, its GPU and its worker's pod.

use jiff::SignedDuration;
use warmset_core::{Failure, Reason, Report};
use warmset_crds::{Gpu, GpuState, InferenceJob, InferenceTask, condition};

use super::{Claims, View, fleet, status};
use crate::cache::Cached;
use crate::meta::created;
use crate::table::id;
use crate::worker::{self, State};
use crate::write::{Kind, Target};

/// The longest that a worker may take to start and to say a first word of its task.
pub const START_DEADLINE: SignedDuration = SignedDuration::from_mins(10);
/// A worker's socket closes before kubelet says why. This long is allowed for the cause to arrive.
const CAUSE_GRACE: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug)]
pub enum Progress {
    /// Its worker is on the way. This and the next two say in words what is awaited.
    Starting(String),
    /// Its worker cannot start until someone mends something.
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

pub fn judge(view: View, cached: &Cached<InferenceTask>) -> Progress {
    let task = &*cached.object;
    let verdict = (task.status.as_ref().filter(|r| r.is_finished())).map(Report::verdict);
    match verdict {
        Some(Err(failure)) if failure.reason == Reason::WorkerLost => match observe(view, task) {
            Err(cause) => Progress::Ended(Err(cause)),
            Ok(_) if !view.clock.has_reached(cached.last_changed + CAUSE_GRACE) => {
                Progress::Working
            }
            Ok(_) => Progress::Ended(Err(failure)),
        },
        Some(verdict) => Progress::Ended(verdict),
        None => match observe(view, task) {
            Ok(Progress::Starting(why) | Progress::Stuck(why))
                if view.clock.has_reached(created(task) + START_DEADLINE) =>
            {
                too_late(&why)
            }
            observed => observed.unwrap_or_else(|failure| Progress::Ended(Err(failure))),
        },
    }
}

/// Corrects a judgement for the task's place among its GPU's.
pub fn in_line(
    view: View,
    claims: &Claims,
    job: &InferenceJob,
    cached: &Cached<InferenceTask>,
    progress: Progress,
) -> Progress {
    let task = &*cached.object;
    let was_queued = || {
        let shown = job.condition(condition::COMPLETE);
        task.status.is_none() && shown.is_some_and(|shown| shown.reason == status::QUEUED)
    };
    match progress {
        Progress::Assigned(_) if !claims.is_first(task) => Progress::Queued,
        Progress::Assigned(why) if has_missed_its_turn(view, cached) => too_late(&why),
        // What the task ahead did to the worker must not cost this job a retry.
        Progress::Ended(Err(failure)) if failure.reason == Reason::WorkerLost && was_queued() => {
            Progress::Ended(Err(Failure::new(Reason::WorkerNotStarted, failure.message)))
        }
        progress => progress,
    }
}

/// Whether a load ahead may yet succeed. No worker is started or kept for one.
pub fn is_loading(view: View, cached: &Cached<InferenceTask>) -> bool {
    let task = &*cached.object;
    let pod = view.world.pods.get((id(task).0, &task.spec.worker));
    !task.is_finished()
        && usable_gpu(view, task).is_ok_and(|gpu| task.is_for(gpu))
        && pod.is_some_and(|pod| fleet::is_worth_keeping(view, pod))
        && (task.status.is_some() || !has_missed_its_turn(view, cached))
}

fn has_missed_its_turn(view: View, cached: &Cached<InferenceTask>) -> bool {
    let freed = view.world.history.last_ends(cached.object.gpu()).task;
    (view.clock).has_reached(cached.first_seen.max(freed) + START_DEADLINE)
}

fn too_late(why: &str) -> Progress {
    let message = format!("no worker began the job within {START_DEADLINE:#}: {why}");
    Progress::Ended(Err(Failure::new(Reason::WorkerNotStarted, message)))
}

/// The progress of a task with no outcome, or why it will never have one.
fn observe(view: View, task: &InferenceTask) -> Result<Progress, Failure> {
    let world = view.world;
    let begun = task.status.is_some();
    let name = &task.spec.worker;
    let pod_id = (id(task).0, name.as_str());
    let gpu = usable_gpu(view, task)?;

    let state = world.pods.get(pod_id).map(|pod| worker::state(pod));
    let end = match &state {
        Some(State::Ended(failure)) => Some(failure),
        Some(_) => None,
        None => world.history.departure(pod_id),
    };
    if let Some(mut failure) = end.cloned() {
        // The memory may have gone to the task before this one.
        if !begun && failure.reason == Reason::HostOutOfMemory {
            failure.reason = Reason::WorkerLost;
        }
        return Err(failure);
    }
    if begun {
        // The operator saw the lease and the pod before it bound the pod, so this is no lag.
        return if state.is_some() && task.is_for(gpu) {
            Ok(working(view, gpu))
        } else {
            let message = format!("worker pod {name} is gone");
            Err(Failure::new(Reason::WorkerLost, message))
        };
    }

    match state {
        None | Some(State::Unbound) => {
            let not_started = |message| Err(Failure::new(Reason::WorkerNotStarted, message));
            if let Some(refusal) = world.ledger.refusal(&Target::new(Kind::Pod, pod_id)) {
                return not_started(format!("the API server refused a worker pod: {refusal}"));
            }
            // A binding goes past the scheduler, so nothing else would honour a cordon.
            if let Some(obstacle) = fleet::obstacle(view, gpu, &task.spec.tolerations) {
                return not_started(format!("GPU {} is {obstacle}", id(gpu).1));
            }
        }
        Some(State::Stuck { reason, message }) => {
            let why = format!("worker pod {name} cannot start ({reason}): {message}");
            return Ok(Progress::Stuck(why));
        }
        Some(State::Running) => {
            let why = format!("waiting for the first report from worker pod {name}");
            return Ok(Progress::Assigned(why));
        }
        Some(State::Starting | State::Ended(_)) => {}
    }
    // One message for lease, pod and binding, so that they cost the job one write.
    Ok(Progress::Starting(format!(
        "waiting for worker pod {name} to start"
    )))
}

/// Work goes on without the API server or the plugin, so their silence is no reason to end it.
fn working(view: View, gpu: &Gpu) -> Progress {
    let node = &gpu.spec.node;
    Progress::OutOfContact(
        match fleet::node_of(view, gpu).filter(|node| fleet::is_ready(node)) {
            None => {
                format!("node {node} is not ready: the job moves when its worker's pod is evicted")
            }
            Some(ready) if fleet::is_offered(gpu, ready) => return Progress::Working,
            Some(_) => {
                format!(
                    "the device plugin on {node} is not ready: the worker reports when it is back"
                )
            }
        },
    )
}

fn usable_gpu<'a>(view: View<'a>, task: &InferenceTask) -> Result<&'a Gpu, Failure> {
    let name = task.gpu();
    let gpu = (view.world.gpus.get(("", name)))
        .ok_or_else(|| Failure::new(Reason::WorkerLost, format!("GPU {name} is gone")))?;
    match &gpu.status {
        Some(status) if status.state == GpuState::Unhealthy => {
            let why = status
                .message
                .as_deref()
                .unwrap_or("its plugin gave no cause");
            let message = format!("GPU {name} is unhealthy: {why}");
            Err(Failure::new(Reason::DeviceError, message))
        }
        _ => Ok(gpu),
    }
}
