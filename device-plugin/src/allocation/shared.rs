//! Shared allocation: a worker gets its GPUs from NVIDIA's device plugin, and its socket, lock and cache
//! from the resource `warmset.dev/worker`.
//!
//! `Allocate` must return the mounts, but it is told neither the pod nor its GPUs. So it returns the
//! paths of links that do not exist yet. kubelet then calls `PreStartContainer`, by when it can say which
//! pod has which devices. That creates the links, and the container runtime resolves them.

use std::convert::Infallible;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tonic::Status;
use tracing::info;
use warmset_crds::{Allocation, Holder, NVIDIA_GPU_RESOURCE, WORKER_RESOURCE};
use warmset_wire::Device;

use super::container;
use super::endpoint::{Devices, Endpoint, Resource};
use super::injection::Injection;
use super::proto::ContainerResponse;
use crate::api::Namespaces;
use crate::discovery::Inventory;
use crate::pod_resources::{DeviceId, Usage};
use crate::state_dir::{SlotDevices, StateDir};

/// More than any node has GPUs, so that this resource is never what a worker waits for.
const DEVICE_COUNT: u32 = 64;
/// kubelet gives `PreStartContainer` 30 s.
const POLL_TIMEOUT: Duration = Duration::from_secs(15);

pub struct WorkerResource<N> {
    pub namespaces: N,
    pub inventory: watch::Receiver<Inventory>,
    pub usage: watch::Receiver<Option<Usage>>,
    pub poll_now: Arc<Notify>,
    pub state_dir: StateDir,
    pub injection: Injection,
}

/// The resource's devices on a node in this mode. They are interchangeable.
fn worker_devices(mode: Allocation) -> Devices {
    let numbers = (0..DEVICE_COUNT).filter(|_| mode == Allocation::Shared);
    numbers.map(|it| (format!("worker{it}"), true)).collect()
}

impl<N: Namespaces> Resource for WorkerResource<N> {
    const NEEDS_PRE_START: bool = true;

    fn name(&self) -> String {
        WORKER_RESOURCE.to_owned()
    }

    async fn allocate(&self, ids: &[String]) -> Result<ContainerResponse, Status> {
        let links = (self.state_dir.reserve_links(self.only(ids)?)).map_err(|error| {
            Status::internal(format!("cannot prepare a worker's mounts: {error}"))
        })?;
        self.poll_now.notify_one();
        let mut response = container::mount(&links, Vec::new());
        self.injection.set_library_path(&mut response);
        Ok(response)
    }

    async fn pre_start(&self, ids: &[String]) -> Result<(), Status> {
        let id = self.only(ids)?;
        // This comes before any wait, during which the device may pass to another namespace's pod.
        let links = self.state_dir.latest_links(id);
        let (pod, devices) = self.identify(id, &self.poll().await?)?;
        let tenant = container::tenant(&self.namespaces, &pod).await?;
        let list = Device::list(&devices.values().cloned().collect::<Vec<_>>());
        let linked = (self.state_dir.prepare_mounts(&devices, &pod, &tenant))
            .and_then(|targets| StateDir::link(links?, &targets, &list));
        let Holder { namespace, pod } = pod;
        linked.map_err(|error| {
            Status::internal(format!("cannot prepare the mounts of {pod}: {error}"))
        })?;
        info!("kubelet gave {list} to {namespace}/{pod}");
        Ok(())
    }
}

impl<N: Namespaces> WorkerResource<N> {
    /// Registers with kubelet once the node is in shared allocation, so no other node lists the resource.
    pub async fn serve(self, plugins_dir: PathBuf) -> Infallible {
        let mut inventory = self.inventory.clone();
        let is_shared = |it: &Inventory| it.mode == Allocation::Shared;
        if inventory.wait_for(is_shared).await.is_err() {
            return pending().await;
        }
        let devices = watch::Sender::new(worker_devices(Allocation::Shared));
        let endpoint = Endpoint::new(self, &plugins_dir, devices.subscribe());
        let follow_mode = async {
            while inventory.changed().await.is_ok() {
                let current = worker_devices(inventory.borrow().mode);
                if *devices.borrow() != current {
                    devices.send_replace(current);
                }
            }
        };
        tokio::join!(endpoint.run(), follow_mode).0
    }

    fn only<'a>(&self, ids: &'a [String]) -> Result<&'a str, Status> {
        match ids {
            [id] if worker_devices(self.inventory.borrow().mode).contains_key(id) => Ok(id),
            _ => Err(Status::failed_precondition(format!(
                "a container can have one {WORKER_RESOURCE}, and only on a node whose allocation \
                 is Shared"
            ))),
        }
    }

    /// Waits for a poll that begins after this call. The slots remove the socket folders of pods that
    /// kubelet does not show, so they must learn of this pod before its folder is created.
    async fn poll(&self) -> Result<Usage, Status> {
        let (asked, mut polls) = (Instant::now(), self.usage.clone());
        self.poll_now.notify_one();
        let fresh = polls.wait_for(|it| it.as_ref().is_some_and(|it| it.polled_at >= asked));
        let usage = timeout(POLL_TIMEOUT, fresh).await.ok();
        (usage.and_then(|usage| usage.ok()?.clone())).ok_or_else(|| {
            Status::unavailable(
                "kubelet's pod-resources API does not say which GPU the pod has; see the log of \
                 Warmset's device plugin",
            )
        })
    }

    /// The worker that has the device `id`, and the GPUs that it was given.
    fn identify(&self, id: &str, usage: &Usage) -> Result<(Holder, SlotDevices), Status> {
        let refuse = |message: String| Err(Status::failed_precondition(message));
        let wanted = DeviceId::new(WORKER_RESOURCE, id);
        let Some((pod, _)) = usage.held.iter().find(|(_, device)| *device == wanted) else {
            return refuse(format!("kubelet shows no pod with this {WORKER_RESOURCE}"));
        };
        if !pod.is_worker() {
            return refuse(format!(
                "only Warmset's workers may ask for {WORKER_RESOURCE}. To use a GPU through \
                 Warmset, create an InferenceJob"
            ));
        }
        let gpus = (usage.held.iter())
            .filter(|(holder, device)| holder == pod && device.resource == NVIDIA_GPU_RESOURCE);
        let (inventory, mut devices) = (self.inventory.borrow(), SlotDevices::new());
        for (_, gpu) in gpus {
            let found = (inventory.cards()).find(|it| gpu.is_on(it.1) && !gpu.is_part_of_a_gpu());
            let Some((slot, card)) = found else {
                return refuse(format!(
                    "kubelet gave the worker {}, which is not a GPU that Warmset's device plugin \
                     has found; see that plugin's log",
                    gpu.id
                ));
            };
            let uuid = card.uuid.clone();
            devices.insert(slot, Device::Gpu { uuid });
        }
        if devices.is_empty() {
            return refuse(format!(
                "a worker needs {NVIDIA_GPU_RESOURCE}, and this one has none"
            ));
        }
        Ok((pod.clone(), devices))
    }
}
