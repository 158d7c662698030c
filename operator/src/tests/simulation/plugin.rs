//! Drives the device plugin's real state machine. This file stands in only for its I/O: the watches,
//! NVML, the worker's socket and the writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use warmset_crds::{Gpu, Holder, InferenceTask};
use warmset_device_plugin::{
    self as plugin, Alarm, Alarms, Cause, GpuAllocation, NodeState, Now, Occupant, Outcome,
    Timeouts, View, Write,
};

use super::device::{Device, process_on};
use super::process::{Card, Process};
use super::run::Fate;
use crate::executor::write::Outcome::Written;
use crate::meta::{id, uid};
use crate::tests::cluster::Cluster;

/// The chart's defaults.
const TIMEOUTS: Timeouts = Timeouts {
    degraded: Duration::from_mins(1),
    probe: Duration::from_mins(1),
    watchdog: Duration::from_mins(5),
};
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A GPU with this XID takes work again once it passes a probe.
const XID: u64 = 74;

pub struct Plugin {
    node: &'static str,
    state: NodeState,
    /// Those of the `Gpu`s and of the tasks, when the watches last caught up.
    versions: [usize; 2],
    tasks: Vec<Arc<InferenceTask>>,
    slots: Vec<Slot>,
    /// Only the time since this counts, so the machine's real clock has no effect on a run.
    started: Now,
}

struct Slot {
    number: u32,
    name: String,
    /// As the watch last showed it.
    gpu: Option<Arc<Gpu>>,
    /// What kubelet last said of the GPU.
    allocation: GpuAllocation,
    deadline: Option<Instant>,
    /// When the state was given news that the slot has not acted on yet.
    woken: Option<Instant>,
    /// The UID of the pod whose worker is connected.
    connection: Option<String>,
    was_worker_silent: bool,
    was_card_faulty: bool,
}

impl Slot {
    fn pod<'a>(&self, cluster: &'a Cluster) -> Option<&'a Holder> {
        Some(&cluster.shared_gpus.get(&self.name)?.pod.as_ref()?.0)
    }

    /// Returns whether its `Gpu` or its pod has changed.
    fn catch_up(&mut self, cluster: &Cluster) -> bool {
        let (gpu, pod) = (cluster.gpus.shared(("", &self.name)), self.pod(cluster));
        let is_same = pod == self.allocation.allocated_to.as_ref()
            && gpu.map(Arc::as_ptr) == self.gpu.as_ref().map(Arc::as_ptr);
        self.gpu = gpu.cloned();
        self.allocation.allocated_to = pod.cloned();
        self.allocation.is_placeholder =
            pod.is_some_and(|pod| pod.namespace == cluster.template.placeholders.namespace);
        !is_same
    }

    fn free_bytes(&self, devices: &[Device]) -> u64 {
        let index = self.number as usize;
        let own_bytes = process_on(devices, index).map_or(0, Process::device_bytes);
        devices[index].card.usable_bytes() - own_bytes
    }

    fn view(&self, devices: &[Device], now: Now) -> View {
        View {
            occupant: Occupant::Gpu(plugin::Card {
                index: 0,
                minor: None,
                uuid: self.name.clone(),
                product: String::new(),
                memory_total_bytes: devices[self.number as usize].card.total_bytes,
                memory_free_bytes: self.free_bytes(devices),
                unified_memory: false,
                compute_capability: String::new(),
                multiprocessors: None,
                uncorrected_ecc_errors: None,
                nvlink_peers: Vec::new(),
            }),
            allocation: self.allocation.clone(),
            polled_at: now.instant,
            alarms: Alarms::new(),
            recorded: None,
            is_registered: true,
            gpu: self.gpu.clone(),
            cached: Arc::default(),
            max_resident_models: 1,
            nvlink_peers: Vec::new(),
        }
    }
}

impl Plugin {
    pub fn start(devices: &[Device], cluster: &Cluster) -> Self {
        let (node, instant, time) = (devices[0].node, Instant::now(), cluster.now);
        let slots = devices.iter().map(|device| Slot {
            number: device.slot,
            name: device.name.clone(),
            gpu: None,
            allocation: GpuAllocation {
                mode: device.allocation,
                ..GpuAllocation::default()
            },
            deadline: None,
            woken: Some(instant),
            connection: None,
            was_worker_silent: false,
            was_card_faulty: false,
        });
        let now = Now { instant, time };
        let mut plugin = Self {
            node,
            state: NodeState::new(node.to_owned(), TIMEOUTS),
            versions: [0; 2],
            tasks: Vec::new(),
            slots: slots.collect(),
            started: now,
        };
        plugin.catch_up(cluster);
        let views = plugin.slots.iter().zip(devices).map(|(slot, device)| {
            let view = View {
                recorded: Some((slot.name.clone(), device.recorded_faults.clone())),
                ..slot.view(devices, now)
            };
            (slot.number, view)
        });
        plugin.state.observe(views, &plugin.tasks, now);
        plugin
    }

    pub fn record_faults(&self, devices: &mut [Device]) {
        for device in devices {
            device.recorded_faults = self.state.device(device.slot).health.faults.clone();
        }
    }

    pub fn takes_work(&self, slot: u32) -> bool {
        self.state.device(slot).takes_work()
    }

    pub fn alarm(&self) -> Option<Timestamp> {
        let times = self.slots.iter().flat_map(|it| [it.deadline, it.woken]);
        Some(self.at(times.flatten().min()?).time)
    }

    fn at(&self, instant: Instant) -> Now {
        let time = self.started.time + (instant - self.started.instant);
        Now { instant, time }
    }

    /// Runs until the slot has nothing to do now. During the storm it may stop sooner.
    pub fn run(
        &mut self,
        index: usize,
        devices: &mut [Device],
        cluster: &mut Cluster,
        is_connected: bool,
        fate: &mut Fate,
    ) {
        let now = self.at(self.started.instant_of(cluster.now).unwrap());
        let slot = self.slots[index].number;
        if self.slots[index]
            .deadline
            .is_some_and(|it| it <= now.instant)
        {
            self.slots[index].woken = Some(now.instant);
        }
        self.sit_through_silence(index, now);
        let process = devices[index].process.as_ref();
        self.slots[index].was_worker_silent = process.is_none_or(|it| it.is_hung);
        loop {
            let changed = (is_connected && self.is_behind(cluster) && !fate.strikes_one_in(8))
                .then(|| self.catch_up(cluster));
            self.observe(index, changed.flatten(), devices, now);
            let process = &mut devices[index].process;
            let has_news = self.read_socket(index, process.as_mut(), now, fate);
            let is_due = self.slots[index].woken.take().is_some() || has_news;
            let members = self.state.members(slot).to_vec();
            if members[0] != slot {
                // A worker's first slot acts for all of them.
                self.slots[index].deadline = None;
                return;
            } else if !is_due {
                return;
            }

            self.state.advance(slot, now);
            for message in self.state.next_messages(slot, now) {
                process.as_mut().unwrap().receive(message);
            }
            let mut has_acted = is_connected && self.look_up_jobs(slot, cluster);
            for &member in &members {
                has_acted |= self.probe(member, &devices[member as usize].card, now);
            }
            if let Some((member, write)) = self.state.next_write(slot, now) {
                let outcome =
                    self.send(member, &write, is_connected.then_some(&mut *cluster), fate);
                self.state.wrote(member, &write, outcome, now);
                has_acted = true;
            }
            for &member in members.iter().filter(|_| has_acted) {
                self.slots[member as usize].woken = Some(now.instant);
            }
            self.slots[index].deadline = self.state.next_deadline(slot, now);
            if fate.strikes_one_in(8) {
                return;
            }
        }
    }

    fn is_behind(&self, cluster: &Cluster) -> bool {
        self.versions != [cluster.gpus.version(), cluster.tasks.version()]
            || (self.slots.iter()).any(|it| it.pod(cluster) != it.allocation.allocated_to.as_ref())
    }

    /// If any of the node's objects has changed, returns the slots whose own have.
    fn catch_up(&mut self, cluster: &Cluster) -> Option<Vec<usize>> {
        self.versions = [cluster.gpus.version(), cluster.tasks.version()];
        let tasks = (cluster.tasks.iter_shared()).filter(|task| task.spec.node == self.node);
        let old = std::mem::replace(&mut self.tasks, tasks.cloned().collect());
        let are_tasks_same = (old.iter().map(Arc::as_ptr)).eq(self.tasks.iter().map(Arc::as_ptr));
        let changed = (0..self.slots.len()).filter(|&index| self.slots[index].catch_up(cluster));
        Some(changed.collect::<Vec<_>>()).filter(|changed| !changed.is_empty() || !are_tasks_same)
    }

    /// The simulation's clock jumps, which the watchdog takes for a pause of the plugin itself. That
    /// suits a healthy worker, which would have sent pulses. A silent one is timed step by step.
    fn sit_through_silence(&mut self, index: usize, now: Now) {
        let slot = self.slots[index].number;
        while self.slots[index].was_worker_silent
            && self.state.members(slot)[0] == slot
            && let Some(deadline) = self.slots[index].deadline.filter(|&it| it < now.instant)
        {
            let then = self.at(deadline);
            self.state.advance(slot, then);
            self.slots[index].deadline = self.state.next_deadline(slot, then);
        }
    }

    /// Shows the state machine what [`Self::catch_up`] found, and any change in this slot's GPU.
    fn observe(&mut self, index: usize, changed: Option<Vec<usize>>, devices: &[Device], now: Now) {
        let (slot, card) = (&mut self.slots[index], &devices[index].card);
        let has_new_xid =
            !std::mem::replace(&mut slot.was_card_faulty, card.is_faulty) && card.is_faulty;
        let last = &self.state.device(slot.number).view;
        let needs_poll = last.occupant.card().unwrap().memory_free_bytes
            != slot.free_bytes(devices)
            || (card.used_by_others_bytes > 0 && last.polled_at + POLL_INTERVAL <= now.instant);
        if changed.is_none() && !has_new_xid && !needs_poll {
            return;
        }
        let mut view = slot.view(devices, now);
        if has_new_xid {
            let (cause, time) = (Cause::Xid(XID), now.time);
            let alarm = Alarm { cause, time };
            view.alarms.insert(alarm.key(&slot.name), alarm);
        }
        let own = (slot.number, view);
        let others = changed.into_iter().flatten().filter(|&it| it != index);
        let others = others.map(|it| (self.slots[it].number, self.slots[it].view(devices, now)));
        self.state.observe(others.chain([own]), &self.tasks, now);
        for slot in &mut self.slots {
            slot.woken = Some(now.instant);
        }
    }

    /// Only the lease's holder can reach the socket. A connection that breaks loses its unread
    /// messages. Returns whether anything happened.
    fn read_socket(
        &mut self,
        index: usize,
        process: Option<&mut Process>,
        now: Now,
        fate: &mut Fate,
    ) -> bool {
        let slot = &mut self.slots[index];
        let peer = process.filter(|it| Some(&it.holder) == self.state.worker(slot.number));
        let is_intact = |pod_uid: &mut String| {
            (peer.as_ref()).is_some_and(|it| {
                it.pod_uid == *pod_uid && (it.outbox.is_empty() || !fate.strikes_one_in(30))
            })
        };
        let has_closed =
            slot.connection.is_some() && !slot.connection.as_mut().is_some_and(is_intact);
        if has_closed {
            slot.connection = None;
            (self.state.session_mut(slot.number)).disconnected(now.instant);
        }
        let Some(peer) = peer else { return has_closed };
        if slot.connection.is_none() {
            slot.connection = Some(peer.pod_uid.clone());
            peer.connect();
        }
        let has_messages = !peer.outbox.is_empty();
        for message in peer.outbox.drain(..) {
            self.state.receive(slot.number, message, now);
        }
        has_messages
    }

    /// Returns whether a probe ran.
    fn probe(&mut self, slot: u32, card: &Card, now: Now) -> bool {
        let device = self.state.device_mut(slot);
        let is_due = device.next_probe(now).is_some();
        if is_due {
            let verdict = (!card.is_faulty).then_some(()).ok_or("faulty".to_owned());
            device.health.probed(verdict, now.time);
        }
        is_due
    }

    /// Returns whether the job of a deleted task turned out to be deleted too.
    fn look_up_jobs(&mut self, slot: u32, cluster: &Cluster) -> bool {
        let (session, mut has_found) = (self.state.session_mut(slot), false);
        while let Some(task) = session.relay.take_deleted() {
            let owner = task.job().unwrap();
            let job = cluster.jobs.get((id(&*task).0, &owner.name));
            if job.is_none_or(|job| uid(job) != owner.uid) {
                session.job_deleted(task);
                has_found = true;
            }
        }
        has_found
    }

    /// The request or its reply may be lost. `cluster` is `None` while the node is cut off.
    fn send(
        &self,
        slot: u32,
        write: &Write,
        cluster: Option<&mut Cluster>,
        fate: &mut Fate,
    ) -> Outcome {
        let Some(cluster) = cluster.filter(|_| !fate.strikes_one_in(8)) else {
            return Outcome::Failed;
        };
        let Some(outcome) = self.execute(slot, write, cluster) else {
            return Outcome::Failed;
        };
        let note = |what| fate.note(cluster.now, &self.slots[slot as usize].name, what);
        match write {
            Write::GpuStatus(_, status) => note(format_args!("is {:?}", status.state)),
            Write::TaskStatus(task, report) => {
                let (name, stage, failure) = (id(&**task).1, report.stage, &report.failure);
                note(format_args!(
                    "reports {name} {stage:?}, with failure {failure:?}"
                ));
            }
            _ => note(format_args!("{write}")),
        }
        if fate.strikes_one_in(16) {
            return Outcome::Failed;
        }
        outcome
    }

    /// What the API server does with a write. `None` if it refuses.
    fn execute(&self, slot: u32, write: &Write, cluster: &mut Cluster) -> Option<Outcome> {
        let (gpus, tasks) = (&mut cluster.gpus, &mut cluster.tasks);
        match write {
            Write::CreateGpu => {
                cluster.nodes.get(("", self.node))?;
                let created = gpus.create(Gpu::in_slot(self.node, slot), cluster.now);
                (created == Written).then_some(Outcome::Done)
            }
            Write::DeleteGpu(_) => unreachable!("no slot changes its device"),
            Write::GpuStatus(base, status) => {
                let swapped = gpus.swap(base, |gpu| gpu.status = Some(status.clone()));
                let stored = gpus.shared(id(&**base)).filter(|_| swapped == Written);
                stored.cloned().map(Outcome::Gpu)
            }
            Write::TaskStatus(base, report) => {
                let swapped = tasks.swap(base, |task| task.status = Some(report.clone()));
                let stored = tasks.shared(id(&**base)).filter(|_| swapped == Written);
                stored.cloned().map(Outcome::Task)
            }
        }
    }
}
