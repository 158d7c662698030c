//! Drives the device plugin's real state machine. This file stands in only for its I/O: the watches,
//! NVML, the worker's socket and the writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use warmset_crds::{Allocation, Gpu, Holder, InferenceTask};
use warmset_device_plugin::{
    self as plugin, Alarm, Alarms, Cause, Faults, GpuAllocation, NodeState, Now, Occupant, Outcome,
    Timeouts, View, Write,
};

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
    slot: u32,
    state: NodeState,
    watch: Watch,
    /// Only the time since this counts, so the machine's real clock has no effect on a run.
    started: Now,
    deadline: Option<Instant>,
    /// The UID of the pod whose worker is connected.
    connection: Option<String>,
    was_worker_silent: bool,
    was_card_faulty: bool,
}

/// The slot's objects, as the plugin's watches last showed them.
struct Watch {
    name: String,
    versions: [usize; 2],
    gpu: Option<Arc<Gpu>>,
    tasks: Vec<Arc<InferenceTask>>,
    /// What kubelet last said of the GPU.
    allocation: GpuAllocation,
}

impl Watch {
    fn is_behind(&self, cluster: &Cluster) -> bool {
        self.versions != [cluster.gpus.version(), cluster.tasks.version()]
            || self.pod(cluster) != self.allocation.allocated_to.as_ref()
    }

    fn pod<'a>(&self, cluster: &'a Cluster) -> Option<&'a Holder> {
        Some(&cluster.shared_gpus.get(&self.name)?.pod.as_ref()?.0)
    }

    /// Returns whether any of the slot's objects has changed.
    fn catch_up(&mut self, cluster: &Cluster) -> bool {
        self.versions = [cluster.gpus.version(), cluster.tasks.version()];
        let gpu = cluster.gpus.shared(("", &self.name));
        let tasks = (cluster.tasks.iter_shared()).filter(|task| task.may_use(&self.name));
        let tasks: Vec<_> = tasks.cloned().collect();
        let pod = self.pod(cluster);
        let is_same = pod == self.allocation.allocated_to.as_ref()
            && gpu.map(Arc::as_ptr) == self.gpu.as_ref().map(Arc::as_ptr)
            && (tasks.iter().map(Arc::as_ptr)).eq(self.tasks.iter().map(Arc::as_ptr));
        (self.gpu, self.tasks) = (gpu.cloned(), tasks);
        self.allocation.allocated_to = pod.cloned();
        self.allocation.is_placeholder =
            pod.is_some_and(|pod| pod.namespace == cluster.template.placeholders.namespace);
        !is_same
    }

    fn view(&self, total_bytes: u64, free_bytes: u64, now: Now) -> View {
        View {
            occupant: Occupant::Gpu(plugin::Card {
                index: 0,
                minor: None,
                uuid: self.name.clone(),
                product: String::new(),
                memory_total_bytes: total_bytes,
                memory_free_bytes: free_bytes,
                unified_memory: false,
                compute_capability: String::new(),
                multiprocessors: None,
                uncorrected_ecc_errors: None,
                nvlink_peers: Vec::new(),
            }),
            allocation: self.allocation.clone(),
            nvlink_peers: Vec::new(),
            polled_at: now.instant,
            alarms: Alarms::new(),
            recorded: None,
            is_registered: true,
            gpu: self.gpu.clone(),
            cached: Arc::default(),
            max_resident_models: 1,
        }
    }
}

impl Plugin {
    pub fn start(
        (node, slot, mode): (&'static str, u32, Allocation),
        card: &Card,
        faults: Faults,
        cluster: &Cluster,
    ) -> Self {
        let now = Now {
            instant: Instant::now(),
            time: cluster.now,
        };
        let mut watch = Watch {
            name: Gpu::name_for(node, slot),
            versions: [0; 2],
            gpu: None,
            tasks: Vec::new(),
            allocation: GpuAllocation {
                mode,
                ..GpuAllocation::default()
            },
        };
        watch.catch_up(cluster);
        let view = View {
            recorded: Some((watch.name.clone(), faults)),
            ..watch.view(card.total_bytes, card.usable_bytes(), now)
        };
        let mut state = NodeState::new(node.to_owned(), TIMEOUTS);
        state.observe([(slot, view)], &watch.tasks, now);
        Self {
            node,
            slot,
            state,
            watch,
            started: now,
            deadline: Some(now.instant),
            connection: None,
            was_worker_silent: false,
            was_card_faulty: false,
        }
    }

    pub fn into_faults(self) -> Faults {
        self.state.device(self.slot).health.faults.clone()
    }

    pub fn takes_work(&self) -> bool {
        self.state.device(self.slot).takes_work()
    }

    pub fn alarm(&self) -> Option<Timestamp> {
        Some(self.at(self.deadline?).time)
    }

    fn at(&self, instant: Instant) -> Now {
        let time = self.started.time + (instant - self.started.instant);
        Now { instant, time }
    }

    /// Runs until the plugin has nothing to do now. During the storm it may stop sooner.
    pub fn run(
        &mut self,
        card: &Card,
        process: &mut Option<Process>,
        cluster: &mut Cluster,
        is_connected: bool,
        fate: &mut Fate,
    ) {
        let now = self.at(self.started.instant_of(cluster.now).unwrap());
        let mut is_due = self.deadline.is_some_and(|time| time <= now.instant);
        self.sit_through_silence(now);
        self.was_worker_silent = process.as_ref().is_none_or(|it| it.is_hung);
        loop {
            let has_new_objects = is_connected
                && self.watch.is_behind(cluster)
                && !fate.strikes_one_in(8)
                && self.watch.catch_up(cluster);
            is_due |= self.observe(has_new_objects, card, process.as_ref(), now);
            is_due |= self.read_socket(process.as_mut(), now, fate);
            if !is_due {
                return;
            }

            self.state.advance(self.slot, now);
            for message in self.state.next_messages(self.slot, now) {
                process.as_mut().unwrap().receive(message);
            }
            is_due = self.probe(card, now) | (is_connected && self.look_up_jobs(cluster));
            if let Some((slot, write)) = self.state.next_write(self.slot, now) {
                let outcome = self.send(&write, is_connected.then_some(&mut *cluster), fate);
                self.state.wrote(slot, &write, outcome, now);
                is_due = true;
            }
            self.deadline =
                (is_due.then_some(now.instant)).or(self.state.next_deadline(self.slot, now));
            if fate.strikes_one_in(8) {
                return;
            }
        }
    }

    /// The simulation's clock jumps, which the watchdog takes for a pause of the plugin itself. That
    /// suits a healthy worker, which would have sent pulses. A silent one is timed step by step.
    fn sit_through_silence(&mut self, now: Now) {
        while self.was_worker_silent
            && let Some(deadline) = self.deadline.filter(|&time| time < now.instant)
        {
            let then = self.at(deadline);
            self.state.advance(self.slot, then);
            self.deadline = self.state.next_deadline(self.slot, then);
        }
    }

    /// Shows the state machine any change in the objects or the GPU. Returns whether there was one.
    fn observe(
        &mut self,
        has_new_objects: bool,
        card: &Card,
        process: Option<&Process>,
        now: Now,
    ) -> bool {
        let free_bytes = card.usable_bytes() - process.map_or(0, Process::device_bytes);
        let has_new_xid =
            !std::mem::replace(&mut self.was_card_faulty, card.is_faulty) && card.is_faulty;
        let last = &self.state.device(self.slot).view;
        let needs_poll = last.occupant.card().unwrap().memory_free_bytes != free_bytes
            || (card.used_by_others_bytes > 0 && last.polled_at + POLL_INTERVAL <= now.instant);
        if !(has_new_objects || has_new_xid || needs_poll) {
            return false;
        }
        let mut view = self.watch.view(card.total_bytes, free_bytes, now);
        if has_new_xid {
            let (cause, time) = (Cause::Xid(XID), now.time);
            let alarm = Alarm { cause, time };
            view.alarms.insert(alarm.key(&self.watch.name), alarm);
        }
        self.state
            .observe([(self.slot, view)], &self.watch.tasks, now);
        true
    }

    /// Only the lease's holder can reach the socket. A connection that breaks loses its unread
    /// messages. Returns whether anything happened.
    fn read_socket(&mut self, process: Option<&mut Process>, now: Now, fate: &mut Fate) -> bool {
        let peer = process.filter(|it| Some(&it.holder) == self.state.worker(self.slot));
        let is_intact = |pod_uid: &mut String| {
            (peer.as_ref()).is_some_and(|it| {
                it.pod_uid == *pod_uid && (it.outbox.is_empty() || !fate.strikes_one_in(30))
            })
        };
        let has_closed =
            self.connection.is_some() && !self.connection.as_mut().is_some_and(is_intact);
        if has_closed {
            self.connection = None;
            self.state.session_mut(self.slot).disconnected(now.instant);
        }
        let Some(peer) = peer else { return has_closed };
        if self.connection.is_none() {
            self.connection = Some(peer.pod_uid.clone());
            peer.connect();
        }
        let has_messages = !peer.outbox.is_empty();
        for message in peer.outbox.drain(..) {
            self.state.receive(self.slot, message, now);
        }
        has_messages
    }

    /// Returns whether a probe ran.
    fn probe(&mut self, card: &Card, now: Now) -> bool {
        let is_due = self.state.device_mut(self.slot).next_probe(now).is_some();
        if is_due {
            let verdict = (!card.is_faulty).then_some(()).ok_or("faulty".to_owned());
            self.state
                .device_mut(self.slot)
                .health
                .probed(verdict, now.time);
        }
        is_due
    }

    /// Returns whether the job of a deleted task turned out to be deleted too.
    fn look_up_jobs(&mut self, cluster: &Cluster) -> bool {
        let mut has_found = false;
        while let Some(task) = self.state.session_mut(self.slot).relay.take_deleted() {
            let owner = task.job().unwrap();
            let job = cluster.jobs.get((id(&*task).0, &owner.name));
            if job.is_none_or(|job| uid(job) != owner.uid) {
                self.state.session_mut(self.slot).job_deleted(task);
                has_found = true;
            }
        }
        has_found
    }

    /// The request or its reply may be lost. `cluster` is `None` while the node is cut off.
    fn send(&self, write: &Write, cluster: Option<&mut Cluster>, fate: &mut Fate) -> Outcome {
        let Some(cluster) = cluster.filter(|_| !fate.strikes_one_in(8)) else {
            return Outcome::Failed;
        };
        let Some(outcome) = self.execute(write, cluster) else {
            return Outcome::Failed;
        };
        let note = |what| fate.note(cluster.now, &self.watch.name, what);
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
    fn execute(&self, write: &Write, cluster: &mut Cluster) -> Option<Outcome> {
        let (gpus, tasks) = (&mut cluster.gpus, &mut cluster.tasks);
        match write {
            Write::CreateGpu => {
                cluster.nodes.get(("", self.node))?;
                let created = gpus.create(Gpu::in_slot(self.node, self.slot), cluster.now);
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
