//! A pod that requests GPUs and does nothing with them.
//!
//! Placeholders run in Warmset's own namespace, at a priority that any other pod preempts.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::json;
use warmset_crds::NVIDIA_GPU_RESOURCE;
use warmset_placement::Pool;

use super::template::{self, WorkerTemplate};
use super::{gpu_request, pod_status, tolerations};
use crate::meta::{created, digest};
use crate::quantity;

pub const COMPONENT: &str = "placeholder";
/// Any pod can have the labels, and an admission policy reserves this annotation for the operator.
const ANNOTATION: &str = "warmset.dev/placeholder";
const POOL_LABEL: &str = "warmset.dev/pool";
const RESOURCES: [(&str, &str); 3] = [
    ("cpu", "10m"),
    ("memory", "32Mi"),
    (NVIDIA_GPU_RESOURCE, "1"),
];

pub fn is_placeholder(pod: &Pod) -> bool {
    pod.annotations().contains_key(ANNOTATION)
}

/// A placeholder that may run on any node. It has the workers' image, so its node pulls that early.
pub fn new(template: &WorkerTemplate, name: String) -> Pod {
    let amounts = RESOURCES.map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned())));
    let mut container = template.restricted_container("pause");
    container.resources = Some(ResourceRequirements {
        limits: Some(amounts.into()),
        ..ResourceRequirements::default()
    });
    let options = &template.placeholders;
    Pod {
        metadata: ObjectMeta {
            namespace: Some(options.namespace.clone()),
            name: Some(name),
            labels: Some(template::labels(COMPONENT)),
            annotations: Some([(ANNOTATION.to_owned(), "true".to_owned())].into()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            containers: vec![container],
            priority_class_name: options.priority_class.clone(),
            image_pull_secrets: template.overrides.pull_secrets(),
            // It has nothing to save and never uses its GPU. With any grace period, kubelet keeps
            // the GPU of a pod that is deleted while it starts for ten seconds more.
            termination_grace_period_seconds: Some(0),
            ..template.restricted_spec()
        }),
        status: None,
    }
}

/// A placeholder that needs what `worker` and its `gpus` would on a node of the pool. Its name lacks
/// a number.
pub fn for_pool(template: &WorkerTemplate, pool: &Pool, worker: &Pod, gpus: usize) -> Pod {
    let mut pod = new(template, String::new());
    let widened = tolerations::widened(&pod, pool.tolerations.iter());
    let spec = pod.spec.get_or_insert_default();
    spec.tolerations = widened.or(spec.tolerations.take());
    spec.node_selector = Some(pool.node_selector.clone());

    // An autoscaler's model of a new node has none of Warmset's resources.
    let mut worker = worker.clone();
    gpu_request::remove(&mut worker);
    let mut resources = (worker
        .spec
        .and_then(|mut it| it.containers.swap_remove(0).resources))
    .unwrap_or_default();
    let claim_template = template.placeholders.claim_template.as_deref();
    if claim_template.is_none() {
        let request = (NVIDIA_GPU_RESOURCE.to_owned(), Quantity(gpus.to_string()));
        resources.limits.get_or_insert_default().extend([request]);
    }
    spec.containers[0].resources = Some(resources);
    if let Some(claim_template) = claim_template {
        gpu_request::add_claims_from(spec, claim_template, gpus);
    }

    let needs = json!([
        spec.node_selector,
        spec.tolerations,
        spec.containers[0].resources
    ]);
    let name = format!("warmset-pool-{}-{}-", pool.name, digest(&needs.to_string()));
    pod.metadata.name = Some(name);
    (pod.labels_mut()).insert(POOL_LABEL.to_owned(), pool.name.clone());
    pod
}

/// The name of the autoscaled pool that the placeholder asks for a GPU.
pub fn pool_of(pod: &Pod) -> Option<&String> {
    pod.labels().get(POOL_LABEL)
}

/// How many GPUs the placeholder requests. With DRA it has one claim for each.
pub fn gpu_count(pod: &Pod) -> usize {
    let count = pod.spec.as_ref().and_then(|spec| {
        let limits = spec.containers.first()?.resources.as_ref()?.limits.as_ref();
        let requested = quantity::whole_of(limits, NVIDIA_GPU_RESOURCE);
        (requested.and_then(|it| it.try_into().ok()))
            .or(spec.resource_claims.as_ref().map(Vec::len))
    });
    count.unwrap_or(1).max(1)
}

/// When a placeholder that has a node got it.
pub fn bound_at(pod: &Pod) -> Timestamp {
    let mut conditions = (pod.status.iter()).flat_map(|status| status.conditions.iter().flatten());
    let scheduled = conditions.find(|it| it.type_ == pod_status::SCHEDULED);
    (scheduled.and_then(|it| it.last_transition_time.as_ref())).map_or(created(pod), |at| at.0)
}
