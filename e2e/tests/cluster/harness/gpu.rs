//! `Gpu` objects, and the faults of emulated GPUs.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;
use serde_json::{Value, json};
use warmset_mocks::{cuda, nvml};

use super::assertions::{eventually, text};
use super::fault::Fault;
use super::kubectl::Kubectl;
use super::node::{NVML_CONFIG, Node};

/// The test images have the mock of CUDA read a GPU's fault from its lock file, in this folder.
const LOCKS: &str = "/var/lib/warmset/v1/locks";

#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    pub node: Node,
    slot: usize,
    /// All of its node's GPUs, as they are when healthy.
    cards: Vec<nvml::Gpu>,
}

impl Gpu {
    /// The first two share a node, and the last three another. The fourth has no ECC and no events.
    pub fn all() -> [Self; 5] {
        let gpus = emulated_gpus().into_iter().flat_map(Self::on_node);
        let gpus = gpus.collect::<Vec<_>>().try_into();
        gpus.unwrap_or_else(|_| panic!("there are five emulated GPUs"))
    }

    /// The worker node's GPUs in a stage with eight. `NVLink` joins the first four, and the last four.
    pub fn eight() -> Vec<Self> {
        Self::on_node(eight_gpus().remove(1)).collect()
    }

    fn on_node((node, cards): (Node, Vec<nvml::Gpu>)) -> impl Iterator<Item = Self> {
        (0..cards.len()).map(move |slot| Self {
            name: node.gpu(slot),
            node: node.clone(),
            slot,
            cards: cards.clone(),
        })
    }

    pub fn uuid(&self) -> &str {
        &self.cards[self.slot].uuid
    }

    /// What a container that has this GPU finds in `/dev`.
    pub fn device_node(&self) -> String {
        format!("/dev/nvidia{}", self.cards[self.slot].minor_number)
    }

    /// Makes CUDA's calls on this GPU fail with `fault`, in place of any earlier fault.
    pub fn inject(&self, fault: cuda::Fault) -> Fault {
        // One write replaces the old fault, so that a held launch never finds the file empty.
        let write = r#"printf '%-31s' "$1" 1<>"$2""#;
        let (node, path) = (self.node.clone(), format!("{LOCKS}/{}", self.uuid()));
        node.run(&["sh", "-c", write, "sh", &fault.text(), &path]);
        Fault::until_dropped(move || drop(node.run(&["sh", "-c", write, "sh", "", &path])))
    }

    /// Has NVML report an event on this GPU.
    pub fn send(&self, event: nvml::Event) {
        let path = format!("{NVML_CONFIG}{}", nvml::EVENTS_SUFFIX);
        let (append, line) = (r#"printf %s "$1" >>"$2""#, event.line(self.uuid()));
        self.node.run(&["sh", "-c", append, "sh", &line, &path]);
    }

    /// Changes what NVML says of it, and makes its node's other GPUs healthy.
    pub fn describe(&self, edit: impl FnOnce(&mut nvml::Gpu)) {
        self.node.describe_gpus(&self.edited(edit));
    }

    /// The same, with the node's GPUs listed last to first.
    pub fn describe_reordered(&self, edit: impl FnOnce(&mut nvml::Gpu)) {
        let reversed: Vec<_> = self.edited(edit).into_iter().rev().collect();
        self.node.describe_gpus(&reversed);
    }

    fn edited(&self, edit: impl FnOnce(&mut nvml::Gpu)) -> Vec<nvml::Gpu> {
        let mut cards = self.cards.clone();
        edit(&mut cards[self.slot]);
        cards
    }

    pub fn status(&self) -> Value {
        Kubectl::system().get(&["gpu", &self.name])["status"].take()
    }

    #[track_caller]
    pub fn once(&self, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{} {what}", self.name), || self.status(), is_so)
    }

    #[track_caller]
    pub fn becomes(&self, state: &str) -> Value {
        self.once(&format!("is {state}"), |status| status["state"] == state)
    }

    /// Waits until kubelet has the device and will not hand it out.
    #[track_caller]
    pub fn await_unhealthy_to_kubelet(&self) {
        let resource = format!("warmset.dev/gpu-{}", self.slot);
        let counts = || {
            let node = Kubectl::system().get(&["node", &self.node.name]);
            ["capacity", "allocatable"].map(|list| node["status"][list][&resource].clone())
        };
        eventually("kubelet calls it unhealthy", counts, |it| *it == ["1", "0"]);
    }

    /// Keeps new work off it. Work that it has goes on.
    pub fn cordon(&self) -> Fault {
        let names = [self.name.clone()];
        set_unschedulable(&names, true);
        Fault::until_dropped(move || set_unschedulable(&names, false))
    }

    pub fn clear_faults(&self) {
        clear_faults(&[&self.name]);
    }
}

/// Sets `clearFaultsBefore`, as an admin would.
fn clear_faults(gpus: &[&str]) {
    // Each value acts once, and a node's clock is this machine's.
    static AHEAD_SECONDS: AtomicI64 = AtomicI64::new(0);
    let second = Timestamp::now().as_second() + AHEAD_SECONDS.fetch_add(1, Ordering::Relaxed);
    let time = Timestamp::from_second(second).unwrap();
    for gpu in gpus {
        patch_spec(gpu, &json!({"clearFaultsBefore": time}));
    }
}

/// The GPUs that the mock of NVML shows on each node, in slot order.
pub fn emulated_gpus() -> Vec<(Node, Vec<nvml::Gpu>)> {
    let serials = [1..=2, 3..=5];
    let mut gpus: [Vec<_>; 2] = serials.map(|serials| serials.map(nvml::Gpu::new).collect());
    // An old consumer card, between two whose events must still arrive.
    (gpus[1][1].event_types, gpus[1][1].ecc_errors) = (0, None);
    Node::all().into_iter().zip(gpus).collect()
}

/// The same, with eight on the worker node.
pub(super) fn eight_gpus() -> Vec<(Node, Vec<nvml::Gpu>)> {
    let mut nodes = emulated_gpus();
    let cards = (0..8).map(|slot| nvml::Gpu {
        nvlink_group: 1 + slot / 4,
        ..nvml::Gpu::new(3 + slot)
    });
    nodes[1].1 = cards.collect();
    nodes
}

/// Undoes what the last scenario did to the emulated GPUs of these nodes, even if it was interrupted.
pub(super) fn repair(gpus: &[String], healthy: Vec<(Node, Vec<nvml::Gpu>)>) {
    let empty_locks = r#"for lock in "$1"/GPU-*; do [ ! -s "$lock" ] || : >"$lock"; done"#;
    for (node, cards) in healthy {
        if gpus.contains(&node.gpu(0)) {
            node.describe_gpus(&cards);
            node.run(&["sh", "-c", empty_locks, "sh", LOCKS]);
        }
    }
    for gpu in gpus {
        let uuid = || Kubectl::system().get(&["gpu", gpu])["status"]["uuid"].take();
        eventually(&format!("{gpu} has a UUID"), uuid, Value::is_string);
    }
    clear_faults(&gpus.iter().map(String::as_str).collect::<Vec<_>>());
}

/// Leaves placement one choice, as an admin would, with `spec.unschedulable`.
pub fn cordon_all_gpus_but(chosen: &str) -> Fault {
    let mut others = names();
    others.retain(|gpu| gpu != chosen);
    set_unschedulable(&others, true);
    Fault::until_dropped(move || set_unschedulable(&others, false))
}

/// The name of every `Gpu`, in order.
pub(super) fn names() -> Vec<String> {
    let gpus = Kubectl::system().list(&["gpus"]);
    let names = gpus.iter().map(|gpu| text(&gpu["metadata"]["name"]));
    names.map(String::from).collect()
}

pub(super) fn set_unschedulable(gpus: &[String], unschedulable: bool) {
    for gpu in gpus {
        patch_spec(gpu, &json!({"unschedulable": unschedulable}));
    }
}

fn patch_spec(gpu: &str, spec: &Value) {
    (Kubectl::system().patch("gpu", gpu, &json!({"spec": spec}))).unwrap();
}
