//! An emulated GPU, and what can go wrong with it under running pods.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;
use serde_json::{Value, json};
use warmset_mocks::{cuda, nvml};

use super::node::NVML_CONFIG;
use super::{Fault, Kubectl, Node, emulated_gpus, eventually};

/// The test images have the mock of CUDA read a GPU's fault from its lock file, in this folder.
pub(super) const LOCKS: &str = "/var/lib/warmset/v1/locks";

#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    pub node: Node,
    slot: usize,
    /// All of its node's, when they are sound.
    cards: Vec<nvml::Gpu>,
}

impl Gpu {
    /// The first two share a node, and the last three another. The fourth has no ECC and no events.
    pub fn all() -> [Self; 5] {
        let gpus = emulated_gpus().into_iter().flat_map(|(node, cards)| {
            (0..cards.len()).map(move |slot| Self {
                name: format!("{}.{slot}", node.name),
                node: node.clone(),
                slot,
                cards: cards.clone(),
            })
        });
        let gpus = gpus.collect::<Vec<_>>().try_into();
        gpus.unwrap_or_else(|_| panic!("there are five emulated GPUs"))
    }

    pub fn uuid(&self) -> &str {
        &self.cards[self.slot].uuid
    }

    /// Has CUDA's calls on it meet `fault` from now on, in place of any other.
    pub fn inject(&self, fault: cuda::Fault) -> Fault {
        // Over the old name in one write, so that a held launch never finds the file empty.
        let write = r#"printf '%-31s' "$1" 1<>"$2""#;
        let (node, path) = (self.node.clone(), format!("{LOCKS}/{}", self.uuid()));
        node.run(&["sh", "-c", write, "sh", &fault.text(), &path]);
        Fault::until_dropped(move || drop(node.run(&["sh", "-c", write, "sh", "", &path])))
    }

    /// Has NVML tell of an event on it.
    pub fn send(&self, event: nvml::Event) {
        let path = format!("{NVML_CONFIG}{}", nvml::EVENTS_SUFFIX);
        let (append, line) = (r#"printf %s "$1" >>"$2""#, event.line(self.uuid()));
        self.node.run(&["sh", "-c", append, "sh", &line, &path]);
    }

    /// Changes what NVML says of it, and has its node's other GPUs sound.
    pub fn describe(&self, edit: impl FnOnce(&mut nvml::Gpu)) {
        self.node.fit_gpus(&self.edited(edit));
    }

    /// The same, with the node's GPUs listed last to first.
    pub fn describe_reordered(&self, edit: impl FnOnce(&mut nvml::Gpu)) {
        let reversed: Vec<_> = self.edited(edit).into_iter().rev().collect();
        self.node.fit_gpus(&reversed);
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
    pub fn close(&self) -> Fault {
        let names = [self.name.clone()];
        super::node::set_unschedulable(&names, true);
        Fault::until_dropped(move || super::node::set_unschedulable(&names, false))
    }

    pub fn clear_faults(&self) {
        clear_faults(&[&self.name]);
    }
}

/// Sets `clearFaultsBefore`, as an admin would.
pub(super) fn clear_faults(gpus: &[&str]) {
    // Each value acts once, and a node's clock is this machine's.
    static AHEAD_SECONDS: AtomicI64 = AtomicI64::new(0);
    let second = Timestamp::now().as_second() + AHEAD_SECONDS.fetch_add(1, Ordering::Relaxed);
    let time = Timestamp::from_second(second).unwrap();
    let patch = json!({"spec": {"clearFaultsBefore": time}}).to_string();
    Kubectl::system().run(&[&["patch", "--type=merge", "--patch", &patch, "gpu"], gpus].concat());
}
