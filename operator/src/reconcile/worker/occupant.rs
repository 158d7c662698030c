//! Which pod has a GPU according to kubelet, and what that means for a task that is planned there.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use warmset_core::{Failure, Reason};
use warmset_crds::{Allocation, Gpu, Holder, InferenceTask};

use super::health;
use crate::meta::id;
use crate::pod::pod_status;
use crate::reconcile::view::View;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occupant<'a> {
    Nobody,
    Worker(&'a Holder),
    Placeholder(&'a Arc<Pod>),
    OtherPod,
}

/// The device plugin hears of a pod's end a moment after the operator does, so a pod of Warmset's own
/// counts only while it exists.
pub fn of<'a>(view: View<'a>, gpu: &'a Gpu) -> Occupant<'a> {
    let Some(pod) = gpu.allocated_to() else {
        return Occupant::Nobody;
    };
    if pod.is_worker() {
        let exists =
            (view.cache.pods.get(pod.worker())).is_some_and(|it| pod_status::occupies_gpu(it));
        if exists {
            Occupant::Worker(pod)
        } else {
            Occupant::Nobody
        }
    } else if pod.namespace == view.template.placeholders.namespace
        && pod.pod.starts_with("warmset-")
    {
        (view.cache.placeholders.get(pod.worker())).map_or(Occupant::Nobody, Occupant::Placeholder)
    } else {
        Occupant::OtherPod
    }
}

/// Whether kubelet chooses the GPUs of the task's worker.
pub fn is_shared(view: View, task: &InferenceTask) -> bool {
    let planned = (task.spec.gpus.iter()).find_map(|name| view.cache.gpus.get(("", name)));
    planned.is_some_and(|gpu| gpu.allocation() == Allocation::Shared)
}

/// Why a task that has not begun must be placed again, if kubelet's choices have spoilt its plan.
pub fn taken(view: View, task: &InferenceTask, placed: Timestamp) -> Option<Failure> {
    let (cache, worker) = (view.cache, &task.spec.worker);
    let chosen = cache.leases.chosen_for(task.worker());
    let message = if chosen.is_empty() {
        // A pod that has been created may yet be given another GPU.
        if (cache.pods.get(task.worker())).is_some_and(|pod| !pod_status::lacks_gpu(pod)) {
            return None;
        }
        let is_taken = |name: &&String| {
            (cache.gpus.cached(("", name))).is_some_and(|gpu| match of(view, &gpu.object) {
                Occupant::OtherPod => true,
                // A worker that was there already is the one that this task replaces.
                Occupant::Worker(other) => {
                    gpu.object.allocation() == Allocation::Shared
                        && other.worker() != task.worker()
                        && gpu.derived.allocated_since > placed
                }
                Occupant::Nobody | Occupant::Placeholder(_) => false,
            })
        };
        format!(
            "another pod got GPU {} first",
            task.spec.gpus.iter().find(is_taken)?
        )
    } else if chosen.len() > task.spec.gpus.len() {
        format!("worker pod {worker} has the lease of a GPU that an earlier pod of its name had")
    } else {
        let is_planned = |gpu: &Gpu| task.spec.gpus.iter().any(|name| name == id(gpu).1);
        let is_fit = |gpu: &Gpu| task.may_use(id(gpu).1) && health::fault(gpu).is_none();
        let unfit = chosen.iter().find(|gpu| !is_planned(gpu) && !is_fit(gpu))?;
        let name = id(&**unfit).1;
        format!("kubelet gave worker pod {worker} the GPU {name}, which the job may not use")
    };
    Some(Failure::new(Reason::GpuTaken, message))
}
