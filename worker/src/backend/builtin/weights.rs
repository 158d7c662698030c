//! A model's and an adapter's files, on their way into an engine.

use std::cell::Cell;

use warmset_core::{Alpha, Heads, Sizing};
use warmset_engine::{
    AdapterFootprint, Blend, Device, Engine, LoadError, Outline, Quantization, Source, Update,
};
use warmset_hub::{CacheLock, Files, ModelError, OnProgress, Version};
use warmset_storage::CancelToken;

use super::outline;
use crate::admission::Demand;
use crate::backend::resolver::Versions;

/// The weights of one model, or of a blend of two.
pub struct Checkpoint<'a> {
    files: Files<'a>,
    blend: Option<(Files<'a>, Alpha)>,
    quantization: Option<Quantization>,
    cancel: &'a CancelToken,
}

/// A LoRA adapter whose config and header fit its model.
pub struct Adapter<'a> {
    pub files: Files<'a>,
    pub footprint: AdapterFootprint,
    cancel: &'a CancelToken,
}

/// A model and its adapter whose headers have been read, and none of whose weights.
pub struct Measured<'a> {
    pub checkpoint: Checkpoint<'a>,
    pub outline: Outline,
    pub adapter: Option<Adapter<'a>>,
    /// Without the adapter.
    pub base_demand: Demand,
    pub demand: Demand,
}

impl<'a> Checkpoint<'a> {
    pub fn open(
        versions: &'a Versions,
        quantization: Option<Quantization>,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Self, ModelError> {
        Ok(Self {
            files: versions.model.open(cancel, on_progress)?,
            blend: match &versions.blend {
                Some((other, alpha)) => Some((other.open(cancel, on_progress)?, *alpha)),
                None => None,
            },
            quantization,
            cancel,
        })
    }

    /// Reads the configs and the headers. `on_progress` follows the adapter's download.
    pub fn measure(
        mut self,
        adapter: Option<&'a Version>,
        device: &Device,
        sizing: Sizing,
        on_progress: OnProgress<'a>,
    ) -> Result<Measured<'a>, ModelError> {
        let stored = outline::of_model(&mut self.files)?;
        if let Some((other, _)) = &mut self.blend {
            (stored.check_blend(&outline::of_model(other)?))
                .map_err(|error| other.version.blame(error.into()))?;
        }
        let outline = stored.quantized(self.quantization)?;
        let adapter = Adapter::measure(adapter, &outline, device, self.cancel, on_progress)?;
        let base_demand = Demand::builtin(device, &outline).map_err(LoadError::from)?;
        let mut base_demand = base_demand.sized(sizing);
        let [query, key_value] = outline.heads().map(|count| count as u64);
        base_demand.footprint.heads = Some(Heads { query, key_value });
        Ok(Measured {
            demand: base_demand.with_adapter(adapter.as_ref().map(|adapter| adapter.footprint)),
            checkpoint: self,
            outline,
            adapter,
            base_demand,
        })
    }

    /// The engine has no KV cache yet.
    pub fn load(&mut self, device: &Device) -> Result<Engine, ModelError> {
        let cancel = self.cancel;
        self.read(|source| Engine::load_at_rest(device, source, &|| cancel.pulse()))
    }

    /// Reads every weight, to be sure that it is worth evicting another revision for.
    pub fn check(&mut self) -> Result<(), ModelError> {
        let cancel = self.cancel;
        self.read(|source| Update::check(source, &|| cancel.pulse()).map(drop))
    }

    /// Checks the weights, and writes them over `engine`'s. Also returns whether it began to write.
    pub fn overwrite(&mut self, engine: &mut Engine) -> (Result<(), ModelError>, bool) {
        let (cancel, has_written) = (self.cancel, Cell::new(false));
        let pulse = || cancel.pulse();
        let outcome = self.read(|source| {
            let update = Update::check(source, &pulse)?;
            has_written.set(true);
            engine.update(update)
        });
        (outcome, has_written.get())
    }

    pub fn into_cache_locks(self) -> Vec<CacheLock> {
        let files = [Some(self.files), self.blend.map(|(other, _)| other)];
        let locks = files.into_iter().filter_map(|it| it?.into_cache_lock());
        locks.collect()
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "weights have no more than single precision"
    )]
    fn read<T>(
        &mut self,
        mut read: impl FnMut(Source) -> Result<T, LoadError>,
    ) -> Result<T, ModelError> {
        let (quantization, blend) = (self.quantization, &mut self.blend);
        self.files.read(|path| {
            let alone = Source {
                quantization,
                ..path.into()
            };
            let Some((other, alpha)) = blend else {
                return Ok(read(alone)?);
            };
            let alpha = alpha.get() as f32;
            let blended = other.read(|path| {
                let blend = Some(Blend { path, alpha });
                Ok(read(Source { blend, ..alone })?)
            });
            blended.map_err(|error| match error {
                // The engine reads both models, so the fault may be in either.
                ModelError::Load(_) => error,
                _ => other.version.blame(error),
            })
        })
    }
}

impl Measured<'_> {
    /// Brings all of the weights to this machine.
    pub fn fetch(&self) -> Result<(), ModelError> {
        let adapter = self.adapter.iter().map(|adapter| &adapter.files);
        let blend = self.checkpoint.blend.iter().map(|(other, _)| other);
        (adapter.chain([&self.checkpoint.files]).chain(blend)).try_for_each(Files::fetch)
    }
}

impl<'a> Adapter<'a> {
    /// Fetches none of its weights.
    pub fn measure(
        version: Option<&'a Version>,
        model: &Outline,
        device: &Device,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Option<Self>, ModelError> {
        let Some(version) = version else {
            return Ok(None);
        };
        let mut files = version.open(cancel, on_progress)?;
        Ok(Some(Self {
            footprint: device.adapter_footprint(model, &outline::of_adapter(&mut files, model)?),
            files,
            cancel,
        }))
    }

    /// The engine is left with no KV cache, and after an error with no adapter.
    pub fn load(&mut self, engine: &mut Engine) -> Result<(), ModelError> {
        let pulse = || self.cancel.pulse();
        let loaded = (self.files).read(|folder| Ok(engine.load_adapter(folder, &pulse)?));
        loaded.map_err(|error| {
            // It may have loaded from files that were changing.
            engine.remove_adapter();
            self.files.version.blame(error)
        })
    }
}
