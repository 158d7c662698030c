//! A resource for each tier, with a device for each model in it. They are there only to be seen.

use tokio::sync::watch;
use tonic::Status;
use warmset_core::{ResidentModel, Tier};
use warmset_crds::RESIDENT_MODEL_RESOURCE;

use super::endpoint::{Devices, Resource};
use super::gpu::device_id;
use super::proto::ContainerResponse;

/// kubelet shows only a count of each resource, so one resource could not tell the tiers apart.
pub struct ResidentModels(pub Tier);

impl Resource for ResidentModels {
    fn name(&self) -> String {
        let name = match self.0 {
            Tier::Gpu => RESIDENT_MODEL_RESOURCE,
            Tier::Host => "warmset.dev/parked-model",
            Tier::Disk => "warmset.dev/cached-model",
        };
        name.to_owned()
    }

    async fn allocate(&self) -> Result<ContainerResponse, Status> {
        Err(Status::failed_precondition(format!(
            "{} only shows which models the node holds, and cannot be allocated. To use a model, \
             create an InferenceJob",
            self.name()
        )))
    }
}

/// The node's devices in each tier.
#[derive(Default)]
pub struct ResidentIds {
    gpu: watch::Sender<Devices>,
    host: watch::Sender<Devices>,
    disk: watch::Sender<Devices>,
}

impl ResidentIds {
    pub fn subscribe(&self, tier: Tier) -> watch::Receiver<Devices> {
        match tier {
            Tier::Gpu => self.gpu.subscribe(),
            Tier::Host => self.host.subscribe(),
            Tier::Disk => self.disk.subscribe(),
        }
    }

    /// Replaces the share of one slot's worker.
    pub fn advertise_slot(&self, slot: u32, models: &[ResidentModel]) {
        let prefix = format!("{}-", device_id(slot));
        replace(&self.gpu, &prefix, models, Tier::Gpu);
        replace(&self.host, &prefix, models, Tier::Host);
    }

    /// The disk belongs to the node, and not to a slot.
    pub fn advertise_disk(&self, models: &[ResidentModel]) {
        replace(&self.disk, "disk-", models, Tier::Disk);
    }
}

fn replace(ids: &watch::Sender<Devices>, prefix: &str, models: &[ResidentModel], tier: Tier) {
    let current: Devices = (models.iter().filter(|model| model.tier == tier))
        .map(|model| (format!("{prefix}{}", model.key()), true))
        .collect();
    ids.send_if_modified(|ids| {
        let former: Devices = ids.extract_if(.., |id, _| id.starts_with(prefix)).collect();
        let changed = former != current;
        ids.extend(current);
        changed
    });
}
