//! What a `Gpu`'s status should say, and when that is worth a write.

use kube::ResourceExt;
use warmset_core::limits::{MAX_COUNT, MAX_MODELS_IN_MEMORY, MAX_RESIDENT_MODELS};
use warmset_core::{ResidentModel, Tier};
use warmset_crds::{GpuMemory, GpuState, GpuStatus, Holder, InferenceTask};

use crate::inventory::Occupant;

/// Free memory that has moved by less than this share of the total has not changed.
const FREE_MEMORY_STEP_PERCENT: u64 = 5;

/// The status to store, unless `stored` says as much already.
pub fn update(
    stored: Option<&GpuStatus>,
    occupant: &Occupant,
    active: Option<&InferenceTask>,
    resident_models: Vec<ResidentModel>,
    max_resident_models: u32,
) -> Option<GpuStatus> {
    let usable = || GpuStatus {
        state: active.map_or(GpuState::Idle, |_| GpuState::Generating),
        active_model: active.map(|task| task.spec.work.model.clone()),
        active_since: active.and_then(ResourceExt::creation_timestamp),
        max_resident_models: Some(max_resident_models),
        resident_models,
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
                used_by_others_bytes: 0,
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

/// The worker's models, and as many of the disk's as there is room for. Their order does not follow
/// their use, or each warm job would cost a write.
pub fn all_tiers(
    in_memory: &[ResidentModel],
    holder: Option<&Holder>,
    cached: &[ResidentModel],
) -> Vec<ResidentModel> {
    let keys: Vec<_> = in_memory.iter().map(ResidentModel::key).collect();
    let namespace = holder.map(|holder| &holder.namespace);
    let only_on_disk = (cached.iter())
        .filter(|model| model.namespace.as_ref() != namespace || !keys.contains(&model.key()));
    let models = in_memory.iter().chain(only_on_disk);
    let mut models: Vec<_> = models.take(MAX_RESIDENT_MODELS).cloned().collect();
    models.sort_by_cached_key(|model| (model.tier, model.namespace.clone(), model.key()));
    models
}

/// A worker's list, made safe to store. It speaks for its own memory, and for no namespace's disk.
pub fn bounded_residents(mut models: Vec<ResidentModel>) -> Vec<ResidentModel> {
    const MAX_REVISION_BYTES: usize = 128;
    models.retain(|model| model.tier != Tier::Disk);
    models.truncate(MAX_MODELS_IN_MEMORY);
    for model in &mut models {
        model.revision.retain(|c| c.is_ascii_graphic());
        model.revision.truncate(MAX_REVISION_BYTES);
        model.bytes = model.bytes.min(MAX_COUNT);
        model.namespace = None;
    }
    models.shrink_to_fit();
    models
}
