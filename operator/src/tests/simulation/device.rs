//! A GPU, with the worker that runs on it.

use k8s_openapi::api::core::v1::Pod;
use warmset_crds::{Allocation, Gpu};
use warmset_device_plugin::Faults;

use super::process::{Card, GIB, Process};
use crate::pod::pod_status;
use crate::tests::cluster::Cluster;

pub struct Device {
    pub name: String,
    pub node: &'static str,
    pub slot: u32,
    pub allocation: Allocation,
    pub card: Card,
    /// A worker is kept on the first of its GPUs.
    pub process: Option<Process>,
    /// What kubelet will say of a worker that has died.
    pub last_exit: &'static str,
    /// What the plugin has left on the node's disk.
    pub recorded_faults: Faults,
}

impl Device {
    pub fn new(node: &'static str, slot: u32, gib: u64, allocation: Allocation) -> Self {
        Self {
            name: Gpu::name_for(node, slot),
            node,
            slot,
            allocation,
            card: Card::with(gib * GIB),
            process: None,
            last_exit: "Error",
            recorded_faults: Faults::default(),
        }
    }

    /// Whether the pod has this GPU. In exclusive allocation, it may still be waiting for it.
    pub fn has(&self, cluster: &Cluster, pod: &Pod) -> bool {
        match self.allocation {
            Allocation::Exclusive => pod_status::gpus_of(pod).any(|gpu| gpu == self.name),
            _ => cluster.shared_gpus[&self.name].is_held_by(pod),
        }
    }

    pub fn is_working(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_working)
    }
}

/// The worker that uses the slot, among those of a node.
pub fn process_on(devices: &[Device], slot: usize) -> Option<&Process> {
    let mut processes = devices.iter().filter_map(|it| it.process.as_ref());
    processes.find(|process| process.slots.contains(&slot))
}
