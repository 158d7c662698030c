//! Has the chart offer the devices that a stage needs, and frees them between scenarios.

use std::thread;

use serde_json::Value;
use warmset_mocks::nvml;

use super::assertions::{eventually, text};
use super::component::Component;
use super::gpu::{self, eight_gpus, emulated_gpus};
use super::helm;
use super::kubectl::Kubectl;
use super::node::Node;
use super::nvidia::Nvidia;

/// The other devices keep the text format, so that each format is in use for a part of the suite.
/// The nodes cannot pull vLLM's image, which the chart would make the default runtime for GPUs.
const NVML: &str = "devices.source=nvml,logFormat=json,defaultRuntime=";
/// A Degraded GPU stays so while a scenario examines it, and a fixed one is soon probed.
const MOCKS: &str =
    "image.registry=localhost/warmset-mocks,health.degradedSeconds=3600,health.probeSeconds=1";

/// What the device plugin finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Devices {
    /// This many on each node. `cargo xtask up` installs one.
    CpuSlots(usize),
    /// The plugin looks for GPUs, and the product's own images have no driver.
    NoDriver,
    /// The plugin looks for GPUs, and the images have the mocks of NVML and CUDA.
    EmulatedGpus,
    /// The same, with NVIDIA's DRA driver on the control plane's node and its device plugin on the other.
    BesideNvidia,
    /// As `EmulatedGpus`, with eight on the worker node. Their `Gpu` objects stay until the nodes
    /// offer CPU slots, so it must be the last stage on GPUs.
    EightGpus,
}

impl Devices {
    /// Upgrades the release if it needs to, and waits until each device has its `Gpu` object.
    pub(super) fn install(self, settings: &str) {
        let own = match self {
            Self::CpuSlots(1) => String::new(),
            Self::CpuSlots(slots) => format!("devices.cpuSlots={slots}"),
            Self::NoDriver => NVML.to_owned(),
            Self::EmulatedGpus | Self::BesideNvidia | Self::EightGpus => {
                for (node, gpus) in self.cards() {
                    node.describe_gpus(&gpus);
                }
                format!("{NVML},{MOCKS}")
            }
        };
        let programs = [Nvidia::DraDriver, Nvidia::DevicePlugin];
        thread::scope(|threads| {
            for (node, program) in Node::all().into_iter().zip(programs) {
                let program = (self == Self::BesideNvidia).then_some(program);
                threads.spawn(move || node.set_nvidia(program));
            }
        });
        helm::install(&helm::join(&own, settings));
        if self != Self::NoDriver {
            let wanted = self.gpus();
            eventually("each device has a Gpu", settled_gpus, |it| *it == wanted);
        }
    }

    /// What the mock of NVML shows on each node.
    fn cards(self) -> Vec<(Node, Vec<nvml::Gpu>)> {
        match self {
            Self::CpuSlots(_) | Self::NoDriver => Vec::new(),
            Self::EmulatedGpus | Self::BesideNvidia => emulated_gpus(),
            Self::EightGpus => eight_gpus(),
        }
    }

    /// The names of the `Gpu` objects, with those of the control plane's node first.
    pub(super) fn gpus(self) -> Vec<String> {
        let counts = match self {
            Self::CpuSlots(slots) => vec![slots; 2],
            _ => self.cards().iter().map(|it| it.1.len()).collect(),
        };
        let nodes = Node::all().into_iter().zip(counts);
        (nodes.flat_map(|(node, count)| (0..count).map(move |slot| node.gpu(slot)))).collect()
    }

    /// Waits until the last scenario's workers have left these GPUs, and undoes its faults.
    pub(super) fn free(self, gpus: &[String]) {
        let system = Kubectl::system();
        let is_listed = |names: &Value| {
            let mut names = names.as_str().unwrap_or_default().split(',');
            names.any(|name| gpus.iter().any(|gpu| name == gpu))
        };
        let workers = || -> Vec<_> {
            let pods = system.list(&["pods", "--all-namespaces", Component::Worker.selector()]);
            let metadata = pods.into_iter().map(|mut pod| pod["metadata"].take());
            (metadata.filter(|it| is_listed(&it["annotations"]["warmset.dev/gpu"])))
                .map(|mut it| it["name"].take())
                .collect()
        };
        eventually("the last workers have gone", workers, Vec::is_empty);
        if !self.cards().is_empty() {
            gpu::repair(gpus, self.cards());
        }
        let is_free = |it: &Value| {
            let holders = [&it["spec"]["holder"], &it["status"]["allocatedTo"]];
            it["status"]["state"] == "Idle" && holders.into_iter().all(Value::is_null)
        };
        for name in gpus {
            let gpu = || system.get(&["gpu", name]);
            let gpu = eventually(&format!("{name} is free"), gpu, is_free);
            let resource = format!("gpu-{}", gpu["spec"]["slot"]);
            eventually(
                &format!("{} offers {resource}", text(&gpu["spec"]["node"])),
                || Node::of(name).offers(),
                |offers| offers.contains_key(&resource),
            );
        }
    }
}

/// The names of the `Gpu` objects whose allocation suits what their node runs, in order.
fn settled_gpus() -> Vec<String> {
    let gpus = Kubectl::system().list(&["gpus"]);
    let settled = gpus.iter().filter_map(|gpu| {
        let name = text(&gpu["metadata"]["name"]);
        let allocation = gpu["status"]["allocation"].as_str().unwrap_or("Exclusive");
        (allocation == Nvidia::allocation(Node::of(name).nvidia())).then(|| name.to_owned())
    });
    settled.collect()
}
