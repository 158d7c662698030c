//! The pods that are not Warmset's and that use the same GPUs, and what must hold beside them.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{from_value, json};
use warmset_crds::Allocation;

use super::device::process_on;
use super::run::Run;
use crate::cache::waiting_pods::WaitingPod;
use crate::meta::id;
use crate::pod::{binding, pod_status};

const NAMESPACE: &str = "research";

/// It is named after the one node that it may run on.
fn waiting_pod(node: &str) -> WaitingPod {
    let container = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let pod = json!({
        "metadata": {"namespace": NAMESPACE, "name": node},
        "spec": {"containers": [container], "tolerations": [{"operator": "Exists"}]},
        "status": {"conditions": [refusal]},
    });
    let mut pod: Pod = from_value(pod).unwrap();
    binding::leave_to_kube_scheduler(pod.spec.as_mut().unwrap(), node);
    from_value(json!(pod)).unwrap()
}

impl Run {
    /// Another team's pod takes a free GPU, waits for one, or gives its GPU back.
    pub fn move_other_pod(&mut self) {
        let hosts = (self.hosts.iter())
            .filter(|it| it.is_connected && it.allocation != Allocation::Exclusive);
        let slots = hosts.flat_map(|host| (0..host.devices.len()).map(move |slot| (host, slot)));
        let Some((host, slot)) = self.fate.any(slots) else {
            return;
        };
        let device = &host.devices[slot];
        let (cluster, gpu) = (&mut self.cluster, &device.name);
        match &cluster.shared_gpus[gpu].pod {
            None if process_on(&host.devices, slot).is_none() && self.fate.one_in(2) => {
                cluster.start_other_pod((NAMESPACE, &format!("trainer-{gpu}")), gpu);
                self.note(gpu, format_args!("is taken by another pod"));
            }
            Some((_, None)) => {
                cluster.end_other_pod(gpu);
                self.note(gpu, format_args!("is freed by another pod"));
            }
            Some(_) if device.allocation == Allocation::Shared => {
                cluster
                    .waiting_pods
                    .create(waiting_pod(device.node), cluster.now);
                self.note(
                    device.node,
                    format_args!("has another pod that waits for a GPU"),
                );
            }
            _ => {}
        }
    }

    /// kube-scheduler gives a free GPU to the pod that waits for the node.
    pub fn schedule_waiting_pod(&mut self, host: usize) {
        let (cluster, host) = (&mut self.cluster, &self.hosts[host]);
        let pod = (NAMESPACE, host.name);
        if host.is_connected
            && cluster.waiting_pods.get(pod).is_some()
            && let Some(device) = (host.devices.iter()).find(|it| {
                process_on(&host.devices, it.slot as usize).is_none()
                    && cluster.shared_gpus[&it.name].pod.is_none()
            })
        {
            cluster.waiting_pods.remove(pod);
            cluster.start_other_pod(pod, &device.name);
            self.note(
                &device.name,
                format_args!("is taken by the pod that waited"),
            );
        }
    }

    pub fn end_other_pods(&mut self) {
        for device in self.hosts.iter().flat_map(|host| &host.devices) {
            if device.allocation != Allocation::Exclusive {
                self.cluster.waiting_pods.remove((NAMESPACE, device.node));
                self.cluster.end_other_pod(&device.name);
            }
        }
    }

    /// Wherever kubelet has put a worker, it is leased those GPUs and no others.
    pub fn check_kubelets_choices(&self) {
        let cluster = &self.cluster;
        let hosts = self
            .hosts
            .iter()
            .filter(|it| it.allocation == Allocation::Shared);
        for device in hosts.flat_map(|host| &host.devices) {
            let (name, gpu) = (&device.name, cluster.gpus.get(("", &device.name)));
            let holder = gpu.and_then(|gpu| cluster.pods.get(gpu.spec.holder.as_ref()?.worker()));
            if let Some(pod) = holder.filter(|pod| pod_status::occupies_gpu(pod)) {
                // A pod that is created again under its name may be leased the GPU of its namesake.
                let is_there =
                    device.has(cluster, pod) || self.truth.harmed_nodes.contains(device.node);
                assert!(
                    is_there || self.truth.may_be_misled,
                    "{} is leased {name} and runs elsewhere",
                    id(pod).1
                );
            }
        }
    }
}
