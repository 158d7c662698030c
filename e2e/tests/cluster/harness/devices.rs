//! Has the chart offer the devices that a stage needs, and frees them between scenarios.

use serde_json::Value;

use super::assertions::{eventually, text};
use super::component::Component;
use super::gpu::{self, emulated_gpus};
use super::helm;
use super::kubectl::Kubectl;
use super::node::Node;

/// The other devices keep the text format, so that each format is in use for a part of the suite.
const NVML: &str = "devices.source=nvml,logFormat=json";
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
}

impl Devices {
    /// Upgrades the release if it needs to, and waits until each device has its `Gpu` object.
    pub(super) fn install(self, settings: &str) {
        let own = match self {
            Self::CpuSlots(1) => String::new(),
            Self::CpuSlots(slots) => format!("devices.cpuSlots={slots}"),
            Self::NoDriver => NVML.to_owned(),
            Self::EmulatedGpus => {
                let nodes = emulated_gpus();
                for (node, gpus) in &nodes {
                    node.describe_gpus(gpus);
                }
                // This counts only on a node that lists nvidia.com/gpu.
                let included = &nodes[0].1[1].uuid;
                format!("{NVML},{MOCKS},devices.include={{{included}}}")
            }
        };
        helm::install(&helm::join(&own, settings));
        if self != Self::NoDriver {
            let wanted = self.gpus();
            eventually("each device has a Gpu", gpu::names, |it| *it == wanted);
        }
    }

    /// The names of the `Gpu` objects, with those of the control plane's node first.
    pub(super) fn gpus(self) -> Vec<String> {
        let counts = match self {
            Self::CpuSlots(slots) => vec![slots; 2],
            Self::NoDriver => Vec::new(),
            Self::EmulatedGpus => emulated_gpus().iter().map(|it| it.1.len()).collect(),
        };
        let nodes = Node::all().into_iter().zip(counts);
        (nodes.flat_map(|(node, count)| (0..count).map(move |slot| node.gpu(slot)))).collect()
    }

    /// Waits until the last scenario's workers have left these GPUs, and undoes its faults.
    pub(super) fn free(self, gpus: &[String]) {
        let system = Kubectl::system();
        let is_listed = |name: &Value| gpus.iter().any(|gpu| name == gpu);
        let workers = || -> Vec<_> {
            let pods = system.list(&["pods", "--all-namespaces", Component::Worker.selector()]);
            let metadata = pods.into_iter().map(|mut pod| pod["metadata"].take());
            (metadata.filter(|it| is_listed(&it["annotations"]["warmset.dev/gpu"])))
                .map(|mut it| it["name"].take())
                .collect()
        };
        eventually("the last workers have gone", workers, Vec::is_empty);
        if self == Self::EmulatedGpus {
            gpu::repair(gpus);
        }
        let is_free =
            |it: &Value| it["status"]["state"] == "Idle" && it["spec"]["holder"].is_null();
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
