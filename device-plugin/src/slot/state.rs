//! All that one slot knows and decides. It does no I/O and reads no clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use warmset_core::ResidentModel;
use warmset_crds::{Gpu, Holder, InferenceTask};
use warmset_wire::{ToPlugin, ToWorker};

use super::relay::Relay;
use super::status;
use super::tracked::Tracked;
use super::write::{Outcome, Pace, Write};
use crate::inventory::Occupant;

/// How long a worker may be away before its models are taken to have gone with it.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(5);

/// Whatever a worker says, its `Gpu` is written no more often than this, and once for each task.
pub const GPU_WRITE_INTERVAL: Duration = Duration::from_secs(1);

/// The slot as the node sees it.
#[derive(Clone)]
pub struct View {
    pub occupant: Occupant,
    /// Whether kubelet knows the slot's resource.
    pub is_registered: bool,
    pub gpu: Option<Arc<Gpu>>,
    pub tasks: Vec<Arc<InferenceTask>>,
    /// The node's disk tier, most recently used first.
    pub cached: Arc<[ResidentModel]>,
    pub max_resident_models: u32,
}

pub struct State {
    occupant: Occupant,
    is_registered: bool,
    gpu: Option<Tracked<Gpu>>,
    gpu_pace: Pace,
    holder: Option<Holder>,
    relay: Relay,
    cached: Arc<[ResidentModel]>,
    max_resident_models: u32,
    /// The models in the worker's memory.
    residents: Vec<ResidentModel>,
    /// Set while no worker vouches for the residents.
    residents_expire: Option<Instant>,
}

impl State {
    pub fn new(view: View, now: Instant) -> Self {
        let stored = view.gpu.as_ref().and_then(|gpu| gpu.status.as_ref());
        let stored_residents = stored.map(|status| status.resident_models.clone());
        let mut state = Self {
            occupant: Occupant::Unused,
            is_registered: false,
            gpu: None,
            gpu_pace: Pace::default(),
            holder: None,
            relay: Relay::default(),
            cached: Arc::default(),
            max_resident_models: 0,
            residents: Vec::new(),
            residents_expire: None,
        };
        state.observe(view);
        // The worker is about to reconnect, so a restart need not make its models look cold.
        if state.holder.is_some() {
            state.residents = status::bounded_residents(stored_residents.unwrap_or_default());
            state.residents_expire = Some(now + RECONNECT_GRACE);
        }
        state
    }

    /// The one worker that may be connected. When it changes, the former one's connection is void.
    pub fn holder(&self) -> Option<&Holder> {
        self.holder.as_ref()
    }

    pub fn occupant(&self) -> &Occupant {
        &self.occupant
    }

    pub fn residents(&self, now: Instant) -> &[ResidentModel] {
        let expired = self.residents_expire.is_some_and(|time| now >= time);
        if expired || self.occupant.device().is_none() {
            return &[];
        }
        &self.residents
    }

    pub fn observe(&mut self, view: View) {
        self.occupant = view.occupant;
        self.is_registered = view.is_registered;
        self.cached = view.cached;
        self.max_resident_models = view.max_resident_models;
        match (&mut self.gpu, view.gpu) {
            (Some(tracked), Some(gpu)) => tracked.watched(gpu),
            (None, None) => {}
            (tracked, gpu) => {
                *tracked = gpu.map(Tracked::new);
                self.gpu_pace.hurry();
            }
        }

        // A lease on the slot's former device is no lease on this one.
        let gpu = (self.gpu.as_ref().map(|gpu| &**gpu.get()))
            .filter(|gpu| self.occupant.is_described_by(gpu.status.as_ref()));
        let holder = gpu.and_then(|gpu| gpu.spec.holder.as_ref());
        if holder != self.holder.as_ref() {
            self.holder = holder.cloned();
            self.relay.disconnected();
            self.residents.clear();
            self.gpu_pace.hurry();
        }
        self.relay.observe(gpu, view.tasks);
    }

    pub fn heard(&mut self, message: ToPlugin) {
        match message {
            ToPlugin::Hello { tasks, .. } => self.relay.connected(tasks),
            ToPlugin::Pulse {} => {}
            ToPlugin::Residency { models, .. } => {
                self.residents = status::bounded_residents(models);
                self.residents_expire = None;
            }
            ToPlugin::Report { task, report } => {
                if self.relay.reported(&task, report) {
                    self.gpu_pace.hurry();
                }
            }
        }
    }

    pub fn disconnected(&mut self, now: Instant) {
        self.relay.disconnected();
        self.residents_expire.get_or_insert(now + RECONNECT_GRACE);
    }

    pub fn next_messages(&mut self, now: Instant) -> Vec<ToWorker> {
        self.relay.next_messages(self.max_resident_models, now)
    }

    /// The next write to start. Tell [`Self::wrote`] how it ended before asking for another.
    ///
    /// The `Gpu` goes first, so that whoever sees a task end also sees the model that it left warm.
    pub fn next_write(&mut self, now: Instant) -> Option<Write> {
        if self.gpu_pace.is_due(now)
            && let Some(write) = self.gpu_write(now)
        {
            self.gpu_pace.hold_until(now + GPU_WRITE_INTERVAL);
            return Some(write);
        }
        self.relay.next_write(now)
    }

    fn gpu_write(&self, now: Instant) -> Option<Write> {
        let Some(gpu) = self.gpu.as_ref().map(Tracked::get) else {
            // A pod that is bound to a device before kubelet knows of it is rejected.
            let is_usable = self.is_registered && self.occupant.device().is_some();
            return is_usable.then_some(Write::CreateGpu);
        };
        let stored = gpu.status.as_ref();
        if !self.occupant.is_described_by(stored) {
            // The former device's worker is owned by this object, and goes with it.
            return Some(Write::DeleteGpu(gpu.clone()));
        }
        let active = self.relay.long_running();
        let models = status::all_tiers(self.residents(now), self.holder(), &self.cached);
        let status = status::update(
            stored,
            &self.occupant,
            active,
            models,
            self.max_resident_models,
        )?;
        Some(Write::GpuStatus(gpu.clone(), status))
    }

    pub fn wrote(&mut self, write: Write, outcome: Outcome, now: Instant) {
        match (write, outcome) {
            (Write::TaskStatus(base, report), outcome) => {
                self.relay.wrote(&base, &report, outcome, now);
            }
            (Write::GpuStatus(base, _), Outcome::Gpu(stored)) => {
                if let Some(gpu) = &mut self.gpu {
                    gpu.written(&base, stored);
                }
                self.gpu_pace.succeeded();
            }
            (_, Outcome::Done) => self.gpu_pace.succeeded(),
            _ => self.gpu_pace.failed(now),
        }
    }
}
