//! How a task is doing, judged from its report, its GPU and its worker's pod.

use jiff::SignedDuration;
use warmset_core::{Failure, Reason, Report};
use warmset_crds::{Gpu, GpuState, InferenceTask};
use warmset_placement::NodeState;

use super::{View, fleet};
use crate::meta::created;
use crate::table::id;
use crate::worker::{self, State};
use crate::world::Cached;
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
            Ok(_) if view.now < cached.last_changed + CAUSE_GRACE => Progress::Working,
            Ok(_) => Progress::Ended(Err(failure)),
        },
        Some(verdict) => Progress::Ended(verdict),
        None => match observe(view, task) {
            Ok(Progress::Starting(why) | Progress::Stuck(why) | Progress::Assigned(why))
                if view.now.duration_since(created(task)) > START_DEADLINE =>
            {
                let message = format!("no worker began the job within {START_DEADLINE:#}: {why}");
                Progress::Ended(Err(Failure::new(Reason::WorkerNotStarted, message)))
            }
            observed => observed.unwrap_or_else(|failure| Progress::Ended(Err(failure))),
        },
    }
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
        None => world.departure(pod_id),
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
            if let Some(obstacle) = fleet::describe(view, gpu).out_of_service() {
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
    Progress::OutOfContact(match fleet::describe(view, gpu).node {
        NodeState::NotReady => {
            format!("node {node} is not ready: the job moves when its worker's pod is evicted")
        }
        NodeState::PluginNotReady => {
            format!("the device plugin on {node} is not ready: the worker reports when it is back")
        }
        NodeState::Ready | NodeState::Cordoned | NodeState::Tainted => return Progress::Working,
    })
}

fn usable_gpu<'a>(view: View<'a>, task: &InferenceTask) -> Result<&'a Gpu, Failure> {
    let name = task.spec.gpus.first().map_or("", String::as_str);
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
