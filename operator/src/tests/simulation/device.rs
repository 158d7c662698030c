//! A GPU, with the worker and the device plugin that run on it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use warmset_crds::{Allocation, Gpu};
use warmset_device_plugin::Faults;

use super::plugin::Plugin;
use super::process::{Card, GIB, Process};
use super::run::Fate;
use crate::pod::pod_status;
use crate::tests::cluster::Cluster;

pub struct Device {
    pub name: String,
    pub node: &'static str,
    pub slot: u32,
    pub allocation: Allocation,
    pub card: Card,
    pub process: Option<Process>,
    /// What kubelet will say of a worker that has died.
    pub last_exit: &'static str,
    plugin: Option<Plugin>,
    /// What the plugin has left on the node's disk.
    recorded_faults: Faults,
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
            plugin: None,
            recorded_faults: Faults::default(),
        }
    }

    /// Whether kubelet has the device from Warmset's plugin, as a healthy one.
    pub fn is_healthy(&self) -> bool {
        self.plugin.as_ref().is_some_and(Plugin::takes_work)
    }

    /// Whether kubelet would start a worker on it. NVIDIA's plugin knows of none of its faults.
    pub fn is_allocatable(&self) -> bool {
        self.is_healthy() || (self.allocation == Allocation::Shared && self.plugin.is_some())
    }

    /// Whether the pod has this GPU. In exclusive allocation, it may still be waiting for it.
    pub fn has(&self, cluster: &Cluster, pod: &Pod) -> bool {
        match self.allocation {
            Allocation::Exclusive => pod_status::gpus_of(pod).any(|gpu| gpu == self.name),
            _ => cluster.shared_gpus_of(pod).contains(&&*self.name),
        }
    }

    pub fn is_working(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_working)
    }

    pub fn alarm(&self) -> Option<Timestamp> {
        self.plugin.as_ref()?.alarm()
    }

    /// A plugin that is not running starts, unless it cannot reach the API server.
    pub fn run_plugin(&mut self, cluster: &mut Cluster, is_connected: bool, fate: &mut Fate) {
        if self.plugin.is_none() && is_connected {
            let faults = self.recorded_faults.clone();
            self.plugin = Some(Plugin::start(
                (self.node, self.slot, self.allocation),
                &self.card,
                faults,
                cluster,
            ));
        }
        if let Some(plugin) = &mut self.plugin {
            plugin.run(&self.card, &mut self.process, cluster, is_connected, fate);
        }
    }

    pub fn kill_plugin(&mut self) {
        if let Some(plugin) = self.plugin.take() {
            self.recorded_faults = plugin.into_faults();
        }
    }
}
