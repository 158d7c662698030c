//! How a worker's pod asks for its GPUs in each allocation mode.
//!
//! | mode | the container requests | bound by |
//! | --- | --- | --- |
//! | Exclusive | `warmset.dev/gpu-N` | the operator |
//! | Shared | `nvidia.com/gpu`, and `warmset.dev/worker` for its socket and cache | kube-scheduler |
//! | Dra | a `ResourceClaim`, and `warmset.dev/gpu-N` for its socket and cache | kube-scheduler |

use k8s_openapi::api::core::v1::{self as core, Pod, PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClaim, DeviceRequest, DeviceSelector, ExactDeviceRequest,
    ResourceClaim, ResourceClaimSpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde_json::json;
use warmset_crds::{
    Allocation, DRA_DRIVER, Gpu, NVIDIA_GPU_RESOURCE, WORKER_RESOURCE, gpu_resource,
};

use super::binding;
use crate::meta::controlled_by;

/// A pod that lacks it is in exclusive allocation.
const ALLOCATION_ANNOTATION: &str = "warmset.dev/allocation";
/// The UUIDs of the GPUs that the pod's claim selects.
const CLAIM_ANNOTATION: &str = "warmset.dev/claimed-gpus";
/// The claim's name within the pod.
const CLAIM: &str = "gpu";

/// Makes the worker's container request `gpus`, which are on `node`.
pub fn add(pod: &mut Pod, node: &str, gpus: &[&Gpu]) {
    let allocation = gpus.first().map(|gpu| gpu.allocation()).unwrap_or_default();
    let (name, spec) = (pod.name_any(), pod.spec.get_or_insert_default());
    let resources = spec.containers[0].resources.get_or_insert_default();
    let limits = resources.limits.get_or_insert_default();
    let mut request = |name, count: usize| limits.insert(name, Quantity(count.to_string()));
    if allocation == Allocation::Shared {
        request(NVIDIA_GPU_RESOURCE.to_owned(), gpus.len());
        request(WORKER_RESOURCE.to_owned(), 1);
    } else {
        for gpu in gpus {
            request(gpu_resource(gpu.spec.slot), 1);
        }
    }

    match allocation {
        Allocation::Exclusive => return,
        Allocation::Shared => {
            // Its lease comes only after kubelet has chosen its GPU, so it has nothing to wait for.
            binding::leave_to_kube_scheduler(spec, node);
        }
        Allocation::Dra => {
            let claim = PodResourceClaim {
                name: CLAIM.to_owned(),
                resource_claim_name: Some(name),
                resource_claim_template_name: None,
            };
            add_claim(spec, claim);
            binding::leave_to_kube_scheduler_once_leased(spec, node);
            // A GPU that an autoscaler has yet to add has no UUID, and a quota still counts it.
            let uuids = (gpus.iter()).map(|gpu| gpu.status.as_ref()?.uuid.as_deref());
            let uuids: Vec<_> = uuids.map(Option::unwrap_or_default).collect();
            let uuids = uuids.join(",");
            (pod.annotations_mut()).insert(CLAIM_ANNOTATION.to_owned(), uuids);
        }
    }
    (pod.annotations_mut()).insert(ALLOCATION_ANNOTATION.to_owned(), format!("{allocation:?}"));
}

/// Gives the container this many claims that are made from the template, which asks for one GPU.
pub fn add_claims_from(spec: &mut PodSpec, template: &str, count: usize) {
    for index in 0..count {
        let claim = PodResourceClaim {
            name: format!("{CLAIM}-{index}"),
            resource_claim_name: None,
            resource_claim_template_name: Some(template.to_owned()),
        };
        add_claim(spec, claim);
    }
}

fn add_claim(spec: &mut PodSpec, claim: PodResourceClaim) {
    let resources = spec.containers[0].resources.get_or_insert_default();
    (resources.claims.get_or_insert_default()).push(core::ResourceClaim {
        name: claim.name.clone(),
        request: None,
    });
    spec.resource_claims.get_or_insert_default().push(claim);
}

/// Takes back the requests that [`add`] made.
pub fn remove(pod: &mut Pod) {
    for key in [ALLOCATION_ANNOTATION, CLAIM_ANNOTATION] {
        pod.annotations_mut().remove(key);
    }
    let spec = pod.spec.get_or_insert_default();
    spec.resource_claims = None;
    let resources = spec.containers[0].resources.get_or_insert_default();
    resources.claims = None;
    (resources.limits.get_or_insert_default())
        .retain(|name, _| name != NVIDIA_GPU_RESOURCE && !name.starts_with("warmset.dev/"));
}

pub fn allocation_of(pod: &Pod) -> Allocation {
    match (pod.annotations().get(ALLOCATION_ANNOTATION)).map(String::as_str) {
        Some("Shared") => Allocation::Shared,
        Some("Dra") => Allocation::Dra,
        _ => Allocation::Exclusive,
    }
}

/// The claim that the pod refers to, if any. The pod owns it, so the two are deleted together.
pub fn claim_of(pod: &Pod) -> Option<ResourceClaim> {
    let uuids = pod.annotations().get(CLAIM_ANNOTATION)?.split(',');
    let requests = uuids.enumerate().map(|(index, uuid)| {
        // A JSON string is also a CEL string.
        let expression = format!("device.attributes['{DRA_DRIVER}'].uuid == {}", json!(uuid));
        DeviceRequest {
            name: format!("gpu-{index}"),
            exactly: Some(ExactDeviceRequest {
                device_class_name: DRA_DRIVER.to_owned(),
                selectors: Some(vec![DeviceSelector {
                    cel: Some(CELDeviceSelector { expression }),
                }]),
                ..ExactDeviceRequest::default()
            }),
            first_available: None,
        }
    });
    Some(ResourceClaim {
        metadata: ObjectMeta {
            namespace: pod.namespace(),
            name: pod.metadata.name.clone(),
            owner_references: Some(controlled_by(pod)),
            ..ObjectMeta::default()
        },
        spec: ResourceClaimSpec {
            devices: Some(DeviceClaim {
                requests: Some(requests.collect()),
                ..DeviceClaim::default()
            }),
        },
        status: None,
    })
}
