//! `warmset.dev/resident-model`: a device for each model on each GPU, there only to be seen.

use tokio::sync::watch;
use tonic::Status;
use warmset_core::ResidentModel;
use warmset_crds::RESIDENT_MODEL_RESOURCE;

use super::endpoint::{DeviceIds, Resource};
use super::gpu::device_id;
use super::proto::ContainerResponse;

pub struct ResidentModels;

impl Resource for ResidentModels {
    fn name(&self) -> String {
        RESIDENT_MODEL_RESOURCE.to_owned()
    }

    async fn allocate(&self) -> Result<ContainerResponse, Status> {
        Err(Status::failed_precondition(format!(
            "{RESIDENT_MODEL_RESOURCE} only shows which models are in memory, and cannot be \
             allocated. To use a model, create an InferenceJob"
        )))
    }
}

/// Replaces one slot's share of the node's list.
pub fn advertise(ids: &watch::Sender<DeviceIds>, slot: u32, models: &[ResidentModel]) {
    let prefix = format!("{}-", device_id(slot));
    let current: DeviceIds = (models.iter())
        .map(|model| format!("{prefix}{}", model.key()))
        .collect();
    ids.send_if_modified(|ids| {
        let former: DeviceIds = ids.extract_if(.., |id| id.starts_with(&prefix)).collect();
        let changed = former != current;
        ids.extend(current);
        changed
    });
}
