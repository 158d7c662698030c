//! An adapter on its way to an engine.

use warmset_engine::{AdapterFootprint, Device, Engine, Outline};
use warmset_hub::{CacheLock, Commit, Files, ModelError, OnProgress, Version};
use warmset_storage::CancelToken;

use super::outline;

/// One whose config and header fit its model.
pub struct Adapter<'a> {
    files: Files<'a>,
    cancel: &'a CancelToken,
    pub footprint: AdapterFootprint,
}

impl<'a> Adapter<'a> {
    /// Fetches none of its weights.
    pub fn measure(
        version: &'a Version,
        model: &Outline,
        device: &Device,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Self, ModelError> {
        let mut files = version.open(cancel, on_progress)?;
        Ok(Self {
            footprint: device.adapter_footprint(model, &outline::of_adapter(&mut files, model)?),
            files,
            cancel,
        })
    }

    pub fn commit(&self) -> &Commit {
        &self.files.version.commit
    }

    pub fn fetch(&self) -> Result<(), ModelError> {
        self.files.fetch()
    }

    /// The engine is left at rest, and after an error with no adapter.
    pub fn load(&mut self, engine: &mut Engine) -> Result<(), ModelError> {
        let pulse = || self.cancel.pulse();
        let loaded = (self.files).read(|folder| Ok(engine.load_adapter(folder, &pulse)?));
        loaded.map_err(|error| {
            // It may have loaded from files that were changing.
            engine.remove_adapter();
            self.files.version.blame(error)
        })
    }

    pub fn into_cache_lock(self) -> Option<CacheLock> {
        self.files.into_cache_lock()
    }
}
