//! The models that stay in memory between tasks, and which of them gives way.
//!
//! Only the model of the latest task is awake. The others rest on the device with their weights
//! alone, or are parked in host memory. Memory is measured afresh after each eviction.

use std::time::Instant;

use warmset_core::limits::MAX_MODELS_IN_MEMORY;
use warmset_core::{Footprint, ModelKey, ModelUri, ResidentModel, Tier};
use warmset_engine::{Device, DeviceError, Engine};

use super::failure::Interruption;
use super::ledger::Task;
use crate::host_memory;
use crate::models::{Claim, Commit};

/// Parking leaves this much host memory for the next model's tokenizer and for a task's text.
const HOST_RESERVE_BYTES: u64 = 512 << 20;

pub struct Resident {
    pub engine: Engine,
    pub uri: ModelUri,
    pub commit: Commit,
    /// When the hub last said that `uri` stands for `commit`.
    pub resolved_at: Instant,
    pub footprint: Footprint,
    pub claim: Claim,
}

impl Resident {
    pub fn tier(&self) -> Tier {
        match self.engine.parked_bytes() {
            0 => Tier::Gpu,
            _ => Tier::Host,
        }
    }
}

/// The model that room is made for. It is off the shelf meanwhile.
pub struct Need<'a> {
    footprint: Footprint,
    evict_first: &'a [ModelKey],
    max_resident_models: usize,
}

impl<'a> Need<'a> {
    pub fn new(task: &'a Task, footprint: Footprint) -> Self {
        Self {
            footprint,
            evict_first: &task.work.evict,
            max_resident_models: (task.max_resident_models as usize).min(MAX_MODELS_IN_MEMORY),
        }
    }
}

pub struct Shelf {
    device: Device,
    /// Within each tier, the one that has waited longest comes first.
    models: Vec<Resident>,
}

impl Shelf {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            models: Vec::new(),
        }
    }

    /// In an order that use does not change, so that a warm task gives the plugin no news.
    pub fn list(&self) -> Vec<ResidentModel> {
        let describe = |model: &Resident| ResidentModel {
            uri: model.uri.clone(),
            revision: model.commit.to_string(),
            tier: model.tier(),
            bytes: model.footprint.weight_bytes,
            namespace: None,
        };
        let mut models: Vec<_> = self.models.iter().map(describe).collect();
        models.sort_by_cached_key(ResidentModel::key);
        models
    }

    /// All that the models take of the device's memory.
    pub fn device_bytes(&self) -> u64 {
        let engines = self.models.iter().map(|model| &model.engine);
        engines.map(Engine::resident_bytes).sum()
    }

    pub fn named(&self, uri: &ModelUri) -> Option<&Resident> {
        let key = uri.key();
        self.models.iter().find(|model| model.uri.key() == key)
    }

    /// Drops the commit that `uri` used to stand for.
    pub fn forget(&mut self, uri: &ModelUri) {
        let key = uri.key();
        self.models.retain(|model| model.uri.key() != key);
    }

    /// Takes this commit off the shelf, under whichever of its names it was loaded.
    pub fn take(&mut self, uri: &ModelUri, commit: &Commit) -> Option<Resident> {
        let position = (self.models.iter())
            .position(|held| held.commit == *commit && held.uri.repository() == uri.repository())?;
        let resident = self.models.remove(position);
        self.forget(uri);
        Some(resident)
    }

    pub fn put(&mut self, resident: Resident) {
        self.models.push(resident);
    }

    /// The engine that was last [`put`](Self::put).
    pub fn newest(&mut self) -> &mut Engine {
        &mut self.models.last_mut().expect("a model was put").engine
    }

    /// The device memory that a model could have if every other were evicted.
    pub fn room_if_emptied(&mut self) -> Result<u64, DeviceError> {
        self.rest();
        let held = self
            .models
            .iter()
            .map(|model| model.engine.resident_bytes());
        Ok(self.free_bytes()? + held.sum::<u64>())
    }

    /// Evicts until the model has a place and its memory, `held_bytes` of which it has already.
    pub fn make_room(&mut self, need: &Need, held_bytes: u64) -> Result<(), DeviceError> {
        self.rest();
        while self.in_tier(Tier::Gpu).count() >= need.max_resident_models && self.evict(need)? {}
        while self.models.len() >= MAX_MODELS_IN_MEMORY && self.drop_parked(need) {}
        // On a GPU, what is free when a model is loaded limits its context from then on.
        let wanted_bytes = match self.device.memory()? {
            Some(_) => need.footprint.full_bytes(),
            None => need.footprint.least_bytes(),
        };
        self.evict_until_free(need, wanted_bytes.saturating_sub(held_bytes))
    }

    /// On the CPU a new KV cache takes memory only as it fills, so room is made for all of it.
    pub fn make_room_to_fill(
        &mut self,
        need: &Need,
        untouched_bytes: u64,
    ) -> Result<(), DeviceError> {
        if self.device.memory()?.is_some() {
            return Ok(());
        }
        self.evict_until_free(need, untouched_bytes)
    }

    /// A footprint leaves out alignment and the driver's own use. So while `attempt` runs out of
    /// memory, one more model is evicted and it is tried again.
    pub fn insist<T>(
        &mut self,
        need: &Need,
        mut attempt: impl FnMut() -> Result<T, Interruption>,
    ) -> Result<T, Interruption> {
        loop {
            match attempt() {
                Err(Interruption::OutOfMemory(_)) if self.evict(need)? => {}
                outcome => return outcome,
            }
        }
    }

    fn rest(&mut self) {
        for model in &mut self.models {
            model.engine.rest();
        }
    }

    fn free_bytes(&self) -> Result<u64, DeviceError> {
        let gpu = self.device.memory()?;
        Ok(gpu.map_or_else(host_memory::spare_bytes, |memory| memory.free_bytes))
    }

    fn evict_until_free(&mut self, need: &Need, bytes: u64) -> Result<(), DeviceError> {
        while bytes > 0 && self.free_bytes()? < bytes && self.evict(need)? {}
        Ok(())
    }

    /// Takes the least wanted model off the device, and says whether there was one.
    fn evict(&mut self, need: &Need) -> Result<bool, DeviceError> {
        let Some(position) = self.least_wanted(need, Tier::Gpu) else {
            return Ok(false);
        };
        let mut model = self.models.remove(position);
        let bytes = model.engine.resident_bytes();
        if self.device.memory()?.is_some() && self.make_host_room(need, bytes) {
            match model.engine.park() {
                Ok(()) => {
                    tracing::info!(model = %model.uri, "parked in host memory");
                    self.models.push(model);
                    return Ok(true);
                }
                Err(error) => tracing::warn!(model = %model.uri, "cannot park: {error}"),
            }
        }
        tracing::info!(model = %model.uri, "evicted");
        Ok(true)
    }

    /// Drops parked models to make room for another, unless that would not be enough.
    fn make_host_room(&mut self, need: &Need, bytes: u64) -> bool {
        let wanted_bytes = bytes + HOST_RESERVE_BYTES;
        loop {
            let lacking_bytes = wanted_bytes.saturating_sub(host_memory::spare_bytes());
            if lacking_bytes == 0 {
                return true;
            }
            let parked = self.models.iter().map(|model| model.engine.parked_bytes());
            if parked.sum::<u64>() < lacking_bytes || !self.drop_parked(need) {
                return false;
            }
        }
    }

    fn drop_parked(&mut self, need: &Need) -> bool {
        let position = self.least_wanted(need, Tier::Host);
        let dropped = position.map(|position| self.models.remove(position));
        (dropped.inspect(|model| tracing::info!(model = %model.uri, "evicted"))).is_some()
    }

    fn least_wanted(&self, need: &Need, tier: Tier) -> Option<usize> {
        let rank = |&position: &usize| {
            let key = self.models[position].uri.key();
            let named = need.evict_first.iter().position(|first| *first == key);
            named.unwrap_or(usize::MAX)
        };
        self.in_tier(tier).min_by_key(rank)
    }

    fn in_tier(&self, tier: Tier) -> impl Iterator<Item = usize> {
        (0..self.models.len()).filter(move |&position| self.models[position].tier() == tier)
    }
}
