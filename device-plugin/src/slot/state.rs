//! Joins the node's devices to the sessions with their workers. It does no I/O and reads no clock.
//!
//! The slots that one worker holds are its *members*. The first of them, which has the lowest number,
//! has the worker's socket and its session. Every member's status is derived from that session.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::slice::from_ref;
use std::sync::Arc;
use std::time::Instant;

use tracing::info_span;
use warmset_crds::{Gpu, GpuStatus, Holder, InferenceTask};
use warmset_wire::{ToPlugin, ToWorker};

use super::device::{DeviceState, View};
use crate::api::{Outcome, Write};
use crate::clock::Now;
use crate::health::{Finding, Timeouts};
use crate::session::{EndedTask, Session};

/// To drive it, pass in each event as it happens. Then call [`Self::advance`] for the event's slot,
/// and carry out what the `next_*` methods return. A slot exists from its first [`Self::observe`].
pub struct NodeState {
    node: String,
    timeouts: Timeouts,
    devices: BTreeMap<u32, DeviceState>,
    /// Every slot has one, so that it can store the last reports of a worker that has left.
    sessions: BTreeMap<u32, Session>,
    members: BTreeMap<u32, Vec<u32>>,
    /// The slots that have a write in flight.
    writing: BTreeSet<u32>,
}

impl NodeState {
    pub fn new(node: String, timeouts: Timeouts) -> Self {
        Self {
            node,
            timeouts,
            devices: BTreeMap::new(),
            sessions: BTreeMap::new(),
            members: BTreeMap::new(),
            writing: BTreeSet::new(),
        }
    }

    pub fn device(&self, slot: u32) -> &DeviceState {
        &self.devices[&slot]
    }

    pub fn device_mut(&mut self, slot: u32) -> &mut DeviceState {
        of_slot(&mut self.devices, slot)
    }

    pub fn session_mut(&mut self, slot: u32) -> &mut Session {
        of_slot(&mut self.sessions, slot)
    }

    /// The slots of the worker that holds this one, in order. A slot with no worker is alone.
    pub fn members(&self, slot: u32) -> &[u32] {
        &self.members[&slot]
    }

    /// The only worker that may connect to the slot's socket. A member other than the first has none.
    pub fn worker(&self, slot: u32) -> Option<&Holder> {
        self.sessions[&slot].worker()
    }

    /// The slot's current status, without the models on disk.
    pub fn status(&self, slot: u32) -> Option<GpuStatus> {
        (self.device(slot)).status(&self.sessions[&self.members(slot)[0]])
    }

    /// Takes in the slots that have changed, and all of the node's tasks. The first call must have
    /// every slot, so that a worker that is already running is seen whole.
    pub fn observe(
        &mut self,
        views: impl IntoIterator<Item = (u32, View)>,
        tasks: &[Arc<InferenceTask>],
        now: Now,
    ) {
        for (slot, view) in views {
            match self.devices.entry(slot) {
                Entry::Occupied(device) => device.into_mut().observe(view, now),
                Entry::Vacant(new) => {
                    new.insert(DeviceState::new(view, self.timeouts, now));
                }
            }
        }
        self.members = (self.devices.keys().map(|&it| (it, self.find_members(it)))).collect();

        for (&slot, device) in &self.devices {
            let members = &self.members[&slot];
            let is_first = members[0] == slot;
            let gpus = self.gpu_names(if is_first { members } else { from_ref(&slot) });
            let tasks = (tasks.iter()).filter(|task| gpus.iter().any(|gpu| task.may_use(gpu)));
            let is_new = !self.sessions.contains_key(&slot);
            let session = self.sessions.entry(slot).or_default();
            session.observe(
                device.holder().filter(|_| is_first),
                tasks.cloned().collect(),
            );
            if let Some(stored) = device.stored_status().filter(|_| is_new) {
                session.restore(stored, now.instant);
            }
        }
    }

    fn find_members(&self, slot: u32) -> Vec<u32> {
        let Some(worker) = self.device(slot).member_of() else {
            return vec![slot];
        };
        let members = (self.devices.iter()).filter(|(_, it)| it.member_of() == Some(worker));
        members.map(|(&slot, _)| slot).collect()
    }

    fn gpu_names(&self, slots: &[u32]) -> Vec<String> {
        (slots.iter().map(|&slot| Gpu::name_for(&self.node, slot))).collect()
    }

    fn member_devices(&self, slot: u32) -> impl Iterator<Item = &DeviceState> {
        self.members(slot).iter().map(|&it| self.device(it))
    }

    /// Takes in a message from the slot's socket.
    pub fn receive(&mut self, slot: u32, mut message: ToPlugin, now: Now) {
        if let ToPlugin::Residency {
            models,
            device_bytes,
        } = &mut message
        {
            // The session keeps each member's share, which is also what a restart reads back.
            let count = self.members(slot).len() as u64;
            let sizes = models.iter_mut().map(|model| &mut model.bytes);
            (sizes.chain([device_bytes])).for_each(|bytes| *bytes = bytes.div_ceil(count));
        }
        if let Some(ended) = self.session_mut(slot).receive(message) {
            self.task_ended(slot, &ended, now);
        }
    }

    /// A success counts for every member, and a failure against only one. A worker cannot tell which
    /// of its GPUs failed, so that is a member that is already out of service, or else the first.
    fn task_ended(&mut self, slot: u32, EndedTask { task, finding }: &EndedTask, now: Now) {
        let members = &self.members[&slot];
        let faulty = members.iter().find(|it| !self.devices[it].takes_work());
        let blamed = faulty.filter(|_| matches!(finding, Finding::Failure(_)));
        let blamed = blamed.unwrap_or(&members[0]);
        for member in members {
            let counts = member == blamed || *finding == Finding::Success;
            let finding = if counts { finding } else { &Finding::Nothing };
            of_slot(&mut self.devices, *member).task_ended(task, finding.clone(), now);
        }
    }

    /// Applies every timeout that has passed for the slot and its fellow members.
    pub fn advance(&mut self, slot: u32, now: Now) {
        let first = self.members(slot)[0];
        // A worker that is on another GPU is that slot's to judge.
        let timeout = (self.device(first).has_holder()).then_some(self.timeouts.watchdog);
        let span = |number: u32| info_span!("slot", number);
        let session = self.session_mut(first);
        if let Some(ended) = span(first).in_scope(|| session.advance(now.instant, timeout)) {
            self.task_ended(first, &ended, now);
        }
        for &member in &self.members[&slot] {
            let device = of_slot(&mut self.devices, member);
            span(member).in_scope(|| device.advance(&self.sessions[&first], now));
        }
    }

    /// When to call [`Self::advance`] again if no event comes first.
    pub fn next_deadline(&self, slot: u32, now: Now) -> Option<Instant> {
        let deadlines = (self.members(slot).iter())
            .flat_map(|it| (self.devices[it].deadlines(now)).chain(self.sessions[it].deadlines()));
        deadlines.filter(|&time| time > now.instant).min()
    }

    /// What to send on the slot's socket.
    pub fn next_messages(&mut self, slot: u32, now: Now) -> Vec<ToWorker> {
        let limit = self.device(slot).view.max_resident_models;
        let is_in_service = self.member_devices(slot).all(DeviceState::may_assign);
        let gpus = self.gpu_names(self.members(slot));
        // A worker's leases come and go one at a time.
        let may_assign = |task: &InferenceTask| {
            is_in_service
                && task.spec.gpus.len() == gpus.len()
                && gpus.iter().all(|gpu| task.may_use(gpu))
        };
        let download = (self.member_devices(slot).find_map(DeviceState::download)).cloned();
        let session = self.session_mut(slot);
        let mut messages = session.next_messages(may_assign, limit, now.instant);
        messages.extend(session.next_download(download));
        messages
    }

    /// The next write to start for the slot or a fellow member, and whose it is. That slot starts no
    /// other until the outcome has been passed to [`Self::wrote`].
    ///
    /// Every `Gpu` goes first, so that whoever sees a task end also sees the model that it left warm.
    pub fn next_write(&mut self, slot: u32, now: Now) -> Option<(u32, Write)> {
        let members = &self.members[&slot];
        let session = &self.sessions[&members[0]];
        let mut idle = members.iter().filter(|it| !self.writing.contains(it));
        let mut next = idle.find_map(|&it| {
            let write = of_slot(&mut self.devices, it).next_write(session, now.instant);
            Some((it, write?))
        });
        if next.is_none() && !members.iter().any(|it| self.writing.contains(it)) {
            next = members.iter().find_map(|&it| {
                let relay = &mut of_slot(&mut self.sessions, it).relay;
                Some((it, relay.next_write(now.instant)?))
            });
        }
        self.writing.extend(next.as_ref().map(|&(slot, _)| slot));
        next
    }

    pub fn wrote(&mut self, slot: u32, write: &Write, outcome: Outcome, now: Now) {
        self.writing.remove(&slot);
        if let Write::TaskStatus(base, report) = write {
            (self.session_mut(slot).relay).wrote(base, report, outcome, now.instant);
        } else {
            self.device_mut(slot).wrote(write, outcome, now.instant);
        }
    }
}

fn of_slot<T>(all: &mut BTreeMap<u32, T>, slot: u32) -> &mut T {
    all.get_mut(&slot).expect("the slot has been observed")
}
