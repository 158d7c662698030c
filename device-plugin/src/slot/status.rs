//! What a `Gpu`'s status should say, and when that is worth a write.

use kube::ResourceExt;
use warmset_core::ResidentModel;
use warmset_core::limits::MAX_RESIDENT_MODELS;
use warmset_crds::{GpuMemory, GpuState, GpuStatus, InferenceTask};

use crate::inventory::Occupant;

/// Free memory that has moved by less than this share of the total has not changed.
const FREE_MEMORY_STEP_PERCENT: u64 = 5;

/// The status to store, unless `stored` says as much already.
pub fn update(
    stored: Option<&GpuStatus>,
    occupant: &Occupant,
    active: Option<&InferenceTask>,
    residents: &[ResidentModel],
) -> Option<GpuStatus> {
    let usable = || GpuStatus {
        state: active.map_or(GpuState::Idle, |_| GpuState::Generating),
        active_model: active.map(|task| task.spec.work.model.clone()),
        active_since: active.and_then(ResourceExt::creation_timestamp),
        resident_models: residents.to_vec(),
        ..GpuStatus::default()
    };
    let status = match occupant {
        Occupant::Cpu => GpuStatus {
            product: "CPU".to_owned(),
            ..usable()
        },
        Occupant::Gpu(card) => GpuStatus {
            uuid: Some(card.uuid.clone()),
            product: card.product.clone(),
            memory: Some(GpuMemory {
                total_bytes: card.memory_total_bytes,
                free_bytes: card.memory_free_bytes,
            }),
            compute_capability: Some(card.compute_capability.clone()),
            ..usable()
        },
        Occupant::Missing(why) => GpuStatus {
            state: GpuState::Unhealthy,
            reason: Some("DeviceMissing".to_owned()),
            message: Some(why.clone()),
            active_model: None,
            active_since: None,
            resident_models: Vec::new(),
            ..stored?.clone()
        },
        Occupant::Unused => return None,
    };
    (!stored.is_some_and(|stored| is_as_good_as(stored, &status))).then_some(status)
}

fn is_as_good_as(stored: &GpuStatus, current: &GpuStatus) -> bool {
    let mut current = current.clone();
    if let (Some(before), Some(now)) = (stored.memory, &mut current.memory)
        && before.free_bytes.abs_diff(now.free_bytes)
            < now.total_bytes / 100 * FREE_MEMORY_STEP_PERCENT
    {
        now.free_bytes = before.free_bytes;
    }
    *stored == current
}

/// A worker's list, made safe to store: whatever it holds, the API server takes it.
pub fn bounded_residents(mut models: Vec<ResidentModel>) -> Vec<ResidentModel> {
    const MAX_REVISION_BYTES: usize = 128;
    models.truncate(MAX_RESIDENT_MODELS);
    for model in &mut models {
        model.revision.retain(|c| c.is_ascii_graphic());
        model.revision.truncate(MAX_REVISION_BYTES);
        model.bytes = model.bytes.min(i64::MAX.unsigned_abs());
    }
    // A worker may list them by last use, and that order is no change.
    models.sort_by_cached_key(ResidentModel::key);
    models.shrink_to_fit();
    models
}
