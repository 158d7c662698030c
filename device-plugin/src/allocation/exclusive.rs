//! Exclusive allocation: each slot is its own resource, `warmset.dev/gpu-N`, so that a pod can ask
//! for a particular device. With DRA a worker asks for it too, but gets the GPU itself from its claim.
//!
//! kubelet allocates each of a worker's resources separately, in no fixed order, and keeps one value of
//! each variable and mount. So every one of them returns the same response, which describes all the
//! devices that the worker has leased.

use tokio::sync::watch;
use tonic::Status;
use tracing::info;
use warmset_crds::{Allocation, Gpu, NVIDIA_GPU_RESOURCE, gpu_resource};
use warmset_wire::Device;

use super::container;
use super::endpoint::{Devices, Resource};
use super::injection::Injection;
use super::proto::ContainerResponse;
use crate::api::{Leases, Namespaces};
use crate::discovery::{Inventory, Occupant};
use crate::state_dir::{SlotDevices, StateDir};

pub struct GpuResource<L> {
    pub slot: u32,
    pub leases: L,
    pub inventory: watch::Receiver<Inventory>,
    pub state_dir: StateDir,
    pub injection: Injection,
}

impl<L: Leases + Namespaces> Resource for GpuResource<L> {
    fn name(&self) -> String {
        gpu_resource(self.slot)
    }

    async fn allocate(&self, _: &[String]) -> Result<ContainerResponse, Status> {
        let name = self.name();
        let mut gpus = self.leases.current_gpus().await.map_err(|error| {
            Status::unavailable(format!("cannot read who holds {name}: {error:#}"))
        })?;
        let inventory = self.inventory.borrow().clone();
        let mode = inventory.mode;
        if mode == Allocation::Shared {
            return Err(Status::failed_precondition(format!(
                "{name} only shows a GPU's health on this node, whose GPUs are allocated as \
                 {NVIDIA_GPU_RESOURCE}"
            )));
        }
        let own = gpus.iter().find(|gpu| gpu.spec.slot == self.slot);
        let holder = own.and_then(|gpu| gpu.spec.holder.clone()).ok_or_else(|| {
            Status::failed_precondition(format!(
                "{name} is not leased, and only Warmset's workers may ask for it. To use it, \
                 create an InferenceJob"
            ))
        })?;
        gpus.retain(|gpu| gpu.spec.holder.as_ref() == Some(&holder));
        let devices = gpus.iter().map(|gpu| leased_device(gpu, &inventory));
        let devices = devices.collect::<Result<SlotDevices, _>>()?;

        let tenant = container::tenant(&self.leases, &holder).await?;

        let mounts = self.state_dir.prepare_mounts(&devices, &holder, &tenant);
        let mounts = mounts.map_err(|error| {
            Status::internal(format!("cannot prepare the mounts for {name}: {error}"))
        })?;
        let mut response = container::mount(&mounts, devices.values().cloned().collect());
        let cards = devices
            .keys()
            .filter_map(|&it| inventory.occupant(it).card());
        let cards: Vec<_> = cards.collect();
        if mode == Allocation::Exclusive && !cards.is_empty() {
            (self.injection.inject(&cards, &mut response))
                .map_err(|error| Status::unavailable(format!("cannot pass on {name}: {error}")))?;
        }
        info!("allocated {name} for {}/{}", holder.namespace, holder.pod);
        Ok(response)
    }
}

fn leased_device(gpu: &Gpu, inventory: &Inventory) -> Result<(u32, Device), Status> {
    let (slot, occupant) = (gpu.spec.slot, inventory.occupant(gpu.spec.slot));
    let device = (occupant.device())
        .filter(|_| occupant.is_described_by(gpu.status.as_ref(), inventory.mode));
    let gone = || format!("the device behind {} has gone", gpu_resource(slot));
    Ok((slot, device.ok_or_else(|| Status::unavailable(gone()))?))
}

pub(super) fn device_id(slot: u32) -> String {
    format!("gpu{slot}")
}

/// Lists the slot's device for kubelet, or nothing if the slot is empty.
pub fn advertise_gpu(
    devices: &watch::Sender<Devices>,
    slot: u32,
    occupant: &Occupant,
    is_healthy: bool,
) {
    let current = Devices::from_iter(occupant.device().map(|_| (device_id(slot), is_healthy)));
    if *devices.borrow() != current {
        devices.send_replace(current);
    }
}
