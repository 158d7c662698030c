//! How many GPUs a namespace's `ResourceQuota`s leave for its workers.
//!
//! The API server counts the workers in shared and DRA allocation, and knows nothing of those in
//! exclusive allocation. The planner counts them all, so it is told only what other pods use.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use warmset_crds::{Allocation, Gpu};
use warmset_placement::{GpuQuota, QuotaResource};

use crate::meta::id;
use crate::pod::{gpu_request, pod_status, quota};
use crate::quantity;
use crate::reconcile::view::View;
use crate::reconcile::worker::size;

/// A quota that has been zero for this long is not about to be raised.
const LASTING: SignedDuration = SignedDuration::from_mins(1);

/// The most GPUs that the namespace may have under both its `maxGpus` and its quota on a new node's.
pub fn max_gpus(view: View, namespace: &str) -> Option<usize> {
    let quota = of_pools(view, namespace).map(|quota| quota.limit());
    let team = view.settings.teams.of(namespace).max_gpus;
    quota.into_iter().chain(team).min()
}

/// The namespace's quota on the GPUs that an autoscaler would add.
pub fn of_pools<'a>(view: View<'a>, namespace: &str) -> Option<GpuQuota<'a>> {
    tightest(view, namespace, pool_resource(view))
}

pub fn pool_resource(view: View) -> QuotaResource {
    match view.template.placeholders.claim_template {
        Some(_) => QuotaResource::DeviceClass,
        None => QuotaResource::Extended,
    }
}

/// As [`Snapshot::gpu_quotas`](warmset_placement::Snapshot::gpu_quotas).
pub fn all(view: View<'_>) -> Vec<(&str, GpuQuota<'_>)> {
    let quotas = view.cache.quotas.namespaces().flat_map(|namespace| {
        (QuotaResource::ALL.into_iter())
            .filter_map(move |resource| Some((namespace, tightest(view, namespace, resource)?)))
    });
    quotas.collect()
}

/// The resource that a quota counts the GPU under. A CPU slot has none.
pub fn resource_of(gpu: &Gpu) -> Option<QuotaResource> {
    match gpu.allocation() {
        Allocation::Exclusive => gpu
            .status
            .as_ref()?
            .uuid
            .as_ref()
            .map(|_| QuotaResource::Extended),
        Allocation::Shared => Some(QuotaResource::Extended),
        Allocation::Dra => Some(QuotaResource::DeviceClass),
    }
}

/// Whether the quota has long allowed no GPU at all.
pub fn is_lasting(view: View, namespace: &str, quota: &GpuQuota) -> bool {
    let cached = view.cache.quotas.cached((namespace, quota.name));
    quota.hard == 0 && cached.is_some_and(|it| view.clock.has_reached(it.last_changed + LASTING))
}

fn tightest<'a>(view: View<'a>, namespace: &str, resource: QuotaResource) -> Option<GpuQuota<'a>> {
    let count = |amount: u64| usize::try_from(amount).unwrap_or(usize::MAX);
    let quotas = size::quotas(view, namespace).filter_map(|object| {
        let hard = count(quota::hard(object, resource.key())? / 1000);
        let used = object.status.as_ref().and_then(|it| it.used.as_ref());
        let used = count(quantity::whole_of(used, resource.key()).unwrap_or(0));
        let pods = view.cache.pods.in_namespace(namespace);
        let counted = pods.filter(|pod| is_counted(&pod.object, resource));
        let admitted = counted.map(|pod| pod.derived.gpu_count()).sum();
        Some(GpuQuota {
            name: id(object).1,
            resource,
            hard,
            used_by_others: used.saturating_sub(admitted),
            admitted,
        })
    });
    quotas.min_by_key(GpuQuota::limit)
}

/// Whether the API server counts the GPUs of this worker's pod.
fn is_counted(pod: &Pod, resource: QuotaResource) -> bool {
    match (gpu_request::allocation_of(pod), resource) {
        (Allocation::Shared, QuotaResource::Extended) => !pod_status::has_stopped(pod),
        // Its claim lasts as long as it does.
        (Allocation::Dra, QuotaResource::DeviceClass) => true,
        _ => false,
    }
}
