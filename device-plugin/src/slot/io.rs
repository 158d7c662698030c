//! One slot's connections: its resource in kubelet, its socket, its probe and its metrics.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::{Instrument, Span, info_span};
use warmset_crds::InferenceTask;
use warmset_wire::ToPlugin;

use super::device::View;
use super::socket_folders::{self, SocketFolders};
use super::state::NodeState;
use crate::allocation::{Devices, Endpoint, GpuResource, Injection, ResidentIds, advertise_gpu};
use crate::api::{Client, Objects};
use crate::clock::Now;
use crate::discovery::Inventory;
use crate::health::{FaultRecord, Timeouts, run_probe};
use crate::metrics::Metrics;
use crate::model_cache::CacheHandle;
use crate::session::{Event, WorkerSocket};
use crate::state_dir::{StateDir, device_name};

/// What the node's slots share.
pub struct Shared {
    pub client: Client,
    pub objects: Objects,
    pub inventory: watch::Receiver<Inventory>,
    pub state_dir: StateDir,
    pub injection: Injection,
    /// kubelet's `device-plugins` folder.
    pub plugins_dir: PathBuf,
    /// Notify it to have kubelet asked at once which pods hold the GPUs.
    pub poll_now: Arc<Notify>,
    pub resident_ids: ResidentIds,
    pub max_resident_models: u32,
    pub cache: CacheHandle,
    pub faults: FaultRecord,
    pub timeouts: Timeouts,
    pub metrics: Arc<Metrics>,
}

pub struct SlotIo {
    node: Arc<Shared>,
    slot: u32,
    pub span: Span,
    devices: watch::Sender<Devices>,
    is_registered: watch::Receiver<bool>,
    folders: SocketFolders,
    socket: WorkerSocket,
    probing: FuturesUnordered<BoxFuture<'static, anyhow::Result<()>>>,
    job_lookups: FuturesUnordered<BoxFuture<'static, Option<Arc<InferenceTask>>>>,
}

/// Something that has happened to one slot.
pub enum Input {
    /// kubelet has learnt of the slot's resource, or has forgotten it.
    Registration,
    Socket(Box<Event>),
    Probed(anyhow::Result<()>),
    /// A deleted task, if its job turned out to be deleted too.
    JobDeleted(Option<Arc<InferenceTask>>),
}

impl SlotIo {
    /// Starts the slot's endpoint for kubelet in `endpoints`.
    pub fn start(node: Arc<Shared>, slot: u32, endpoints: &mut JoinSet<Infallible>) -> Self {
        let span = info_span!("slot", number = slot);
        // This comes before the endpoint starts, since `Allocate` may know a newer lease than the watch.
        let holder = (node.objects.gpu(slot)).and_then(|gpu| gpu.spec.holder.clone());
        let (allocation, state_dir) = (node.inventory.borrow().allocation(slot), &node.state_dir);
        let folders = span.in_scope(|| {
            SocketFolders::start(state_dir.clone(), slot, holder.as_ref(), &allocation)
        });

        let devices = watch::Sender::default();
        let resource = GpuResource {
            slot,
            leases: node.client.clone(),
            inventory: node.inventory.clone(),
            state_dir: state_dir.clone(),
            injection: node.injection.clone(),
        };
        let endpoint = Endpoint::new(resource, &node.plugins_dir, devices.subscribe());
        let is_registered = endpoint.is_registered.subscribe();
        endpoints.spawn(endpoint.run().instrument(span.clone()));
        Self {
            node,
            slot,
            span,
            devices,
            is_registered,
            folders,
            socket: WorkerSocket::default(),
            probing: FuturesUnordered::new(),
            job_lookups: FuturesUnordered::new(),
        }
    }

    pub fn view(&self) -> View {
        let (node, slot) = (&self.node, self.slot);
        let inventory = node.inventory.borrow();
        let occupant = inventory.occupant(slot).clone();
        let name = occupant.device().map(|device| device_name(slot, &device));
        View {
            occupant,
            allocation: inventory.allocation(slot),
            nvlink_peers: inventory.nvlink_peers(slot),
            polled_at: inventory.polled_at,
            alarms: inventory.alarms.clone(),
            recorded: name.map(|name| (name.clone(), node.faults.get(&name))),
            is_registered: *self.is_registered.borrow(),
            gpu: node.objects.gpu(slot),
            cached: node.cache.usage.borrow().models.clone(),
            max_resident_models: node.max_resident_models,
        }
    }

    /// Nothing is lost if the future is dropped.
    pub async fn next_input(&mut self) -> Input {
        tokio::select! {
            Ok(()) = self.is_registered.changed() => Input::Registration,
            event = self.socket.next_event() => Input::Socket(event.into()),
            Some(verdict) = self.probing.next() => Input::Probed(verdict),
            Some(task) = self.job_lookups.next() => Input::JobDeleted(task),
        }
    }

    pub fn apply(&self, input: Input, state: &mut NodeState, now: Now) {
        let (node, slot) = (&self.node, self.slot);
        match input {
            Input::Socket(event) => match *event {
                Event::Connected(_) => {}
                Event::Received(message) => {
                    if matches!(message, ToPlugin::Residency { .. }) {
                        node.cache.rescan.notify_one();
                    }
                    state.receive(slot, message, now);
                }
                Event::Disconnected => {
                    node.poll_now.notify_one();
                    state.session_mut(slot).disconnected(now.instant);
                }
            },
            Input::Probed(verdict) => {
                let verdict = verdict.map_err(|error| format!("{error:#}"));
                state.device_mut(slot).health.probed(verdict, now.time);
            }
            // A registration reaches the state in the slot's view.
            Input::Registration | Input::JobDeleted(None) => {}
            Input::JobDeleted(Some(task)) => state.session_mut(slot).job_deleted(task),
        }
    }

    /// Carries out all that the state asks of this slot, apart from its writes.
    pub fn act(&mut self, state: &mut NodeState, now: Now) {
        let (node, slot, _span) = (&self.node, self.slot, self.span.enter());
        // The view may be older than the poll on which `PreStartContainer` has acted.
        let allocation = node.inventory.borrow().allocation(slot);
        let (worker, kept) = (state.worker(slot), socket_folders::kept(&allocation));
        if (self.socket.worker()).is_some_and(|former| Some(former) != worker) {
            node.poll_now.notify_one();
        }
        self.socket.listen_for(worker, kept, &node.state_dir, slot);
        self.folders.sweep(worker, &allocation);
        for message in state.next_messages(slot, now) {
            self.socket.send(message);
        }
        self.publish(state);

        if state.device_mut(slot).must_stop_probe() {
            self.probing.clear();
        }
        if let Some(uuid) = state.device_mut(slot).next_probe(now) {
            let probe = async move { run_probe(&uuid, allocation.mode).await };
            self.probing.push(probe.in_current_span().boxed());
        }
        while let Some(task) = state.session_mut(slot).relay.take_deleted() {
            let client = node.client.clone();
            let lookup = async move { client.is_job_deleted(&task).await.then_some(task) };
            self.job_lookups.push(lookup.in_current_span().boxed());
        }
    }

    /// Shows the slot's state to the fault record, kubelet and Prometheus.
    fn publish(&self, state: &NodeState) {
        let (node, slot) = (&self.node, self.slot);
        let device = state.device(slot);
        if let Some(name) = &device.health.name {
            node.faults.set(name, &device.health.faults);
        }
        advertise_gpu(
            &self.devices,
            slot,
            &device.view.occupant,
            device.takes_work(),
        );
        let status = state.status(slot);
        // kubelet counts these, so a model that spans several GPUs is listed once.
        let first = status.as_ref().filter(|_| state.members(slot)[0] == slot);
        (node.resident_ids).advertise_slot(slot, first.map_or(&[], |it| &it.resident_models));
        node.metrics.set_slot(slot, status, device.ooms);
    }
}
