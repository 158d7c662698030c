//! How large a new worker is, and how large one could be.

use k8s_openapi::api::core::v1::ResourceQuota;
use warmset_core::{Profile, Runtime};
use warmset_crds::{Gpu, InferenceJob};
use warmset_placement::Resources;

use super::schedulable::node_of;
use crate::meta::id;
use crate::pod::resources::{self, NamespaceLimits};
use crate::pod::{quota, requests};
use crate::reconcile::reservations::Reservation;
use crate::reconcile::view::View;

/// The bytes of memory that a job's worker could have.
#[derive(Clone, Copy, Default)]
pub struct MemoryCeiling {
    /// On the largest node that the job may use, if that node ran nothing else.
    pub largest: u64,
    /// Under the namespace's `LimitRange`s and quotas.
    pub allowed: u64,
}

/// What the worker's pod will request of its node, with all that admission is known to add.
pub fn requests(
    view: View,
    namespace: &str,
    runtime: Option<&Runtime>,
    profile: &Profile,
) -> Resources {
    let own = resources::of_worker(
        view.template.resources(),
        runtime,
        profile,
        &limits(view, namespace),
    );
    requests::of_pod_with(&own).plus(view.cache.capacity.overhead_in(namespace))
}

/// What the GPU's worker requests, or the worker that its `queue` of tasks needs if that is more.
pub fn on_gpu(view: View, gpu: &Gpu, queue: &[Reservation]) -> Resources {
    let capacity = &view.cache.capacity;
    let present = (gpu.spec.holder.as_ref()).and_then(|holder| capacity.worker(holder.worker()));
    let next = queue.last().map(|&Reservation { task, .. }| {
        capacity.worker(task.worker()).unwrap_or_else(|| {
            let runtime = task.spec.work.runtime.as_ref().map(|runtime| &runtime.spec);
            requests(view, id(task).0, runtime, &task.spec.profile)
        })
    });
    (present.unwrap_or_default()).combine(next.unwrap_or_default(), u64::max)
}

pub fn memory_ceiling(view: View, job: &InferenceJob) -> MemoryCeiling {
    let (namespace, capacity) = (id(job).0, &view.cache.capacity);
    let overhead = capacity.overhead_in(namespace);
    let mut ceiling = MemoryCeiling {
        allowed: limits(view, namespace).max_memory_bytes.unwrap_or(u64::MAX),
        ..MemoryCeiling::default()
    };
    let placement = job.spec.placement.clone().unwrap_or_default();
    for gpu in view.cache.gpus.iter().map(|cached| &*cached.object) {
        let Some(node) = node_of(view, gpu) else {
            continue;
        };
        let labels = node.metadata.labels.as_ref();
        let has = |(key, value)| labels.and_then(|labels| labels.get(key)) == Some(value);
        if (placement.gpus.is_empty() || placement.gpus.iter().any(|pin| pin == id(gpu).1))
            && placement.node_selector.iter().all(has)
        {
            let whole = requests::allocatable(node).minus(overhead).memory_bytes;
            ceiling.largest = ceiling.largest.max(whole);
        }
    }
    ceiling
}

/// The namespace's quotas that count its workers.
pub fn quotas<'a>(
    view: View<'a>,
    namespace: &str,
) -> impl Iterator<Item = &'a ResourceQuota> + use<'a> {
    let all = view.cache.quotas.in_namespace(namespace);
    (all.map(|cached| &*cached.object))
        .filter(move |it| quota::counts_workers(it, view.template.priority_class()))
}

pub fn limits(view: View, namespace: &str) -> NamespaceLimits {
    let ranges = view.cache.limit_ranges.in_namespace(namespace);
    NamespaceLimits::new(
        ranges.map(|cached| &*cached.object),
        quotas(view, namespace),
    )
}
