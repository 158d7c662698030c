//! The weights that an engine holds: one model's, or a blend of two.

use std::cell::Cell;

use warmset_core::{Alpha, Revisions};
use warmset_engine::{Blend, Device, Engine, LoadError, Outline, Quantization, Source, Update};
use warmset_hub::{CacheLock, Commit, Files, ModelError, OnProgress, Version};
use warmset_storage::CancelToken;

use super::outline;

pub struct Versions {
    pub model: Version,
    pub blend: Option<(Version, Alpha)>,
}

/// What tells [`Versions`] from others of the same URIs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commits {
    pub model: Commit,
    pub blend: Option<Commit>,
}

impl Commits {
    pub fn revisions(&self, adapter: Option<&Commit>) -> Revisions {
        Revisions {
            model: self.model.to_string(),
            blend: self.blend.as_ref().map(Commit::to_string),
            adapter: adapter.map(Commit::to_string),
        }
    }
}

/// An answer's `system_fingerprint`: `REVISION[+blend:ALPHA:REVISION][+adapter:REVISION]`.
pub fn fingerprint(revisions: &Revisions, alpha: Option<Alpha>) -> String {
    let blend = (revisions.blend.as_ref().zip(alpha))
        .map(|(revision, alpha)| format!("+blend:{alpha}:{revision}"));
    let adapter = (revisions.adapter.as_ref()).map(|revision| format!("+adapter:{revision}"));
    ([Some(revisions.model.clone()), blend, adapter]
        .into_iter()
        .flatten())
    .collect()
}

impl Versions {
    pub fn commits(&self) -> Commits {
        Commits {
            model: self.model.commit.clone(),
            blend: (self.blend.as_ref()).map(|(other, _)| other.commit.clone()),
        }
    }

    pub fn open<'a>(
        &'a self,
        quantization: Option<Quantization>,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Model<'a>, ModelError> {
        Ok(Model {
            files: self.model.open(cancel, on_progress)?,
            blend: match &self.blend {
                Some((other, alpha)) => Some((other.open(cancel, on_progress)?, *alpha)),
                None => None,
            },
            quantization,
            cancel,
        })
    }
}

/// Weights on their way to an engine.
pub struct Model<'a> {
    files: Files<'a>,
    blend: Option<(Files<'a>, Alpha)>,
    quantization: Option<Quantization>,
    cancel: &'a CancelToken,
}

/// Why new weights did not take the place of old ones.
pub struct FailedUpdate {
    pub error: ModelError,
    /// The old weights, unless some had been written over.
    pub is_old_whole: bool,
}

impl Model<'_> {
    /// Reads the config and the weights' headers, and none of the weights.
    pub fn outline(&mut self) -> Result<Outline, ModelError> {
        let stored = outline::of_model(&mut self.files)?;
        if let Some((other, _)) = &mut self.blend {
            (stored.check_blend(&outline::of_model(other)?))
                .map_err(|error| other.version.blame(error.into()))?;
        }
        Ok(stored.quantized(self.quantization)?)
    }

    /// Brings the weights to this machine.
    pub fn fetch(&self) -> Result<(), ModelError> {
        self.files.fetch()?;
        self.blend.iter().try_for_each(|(other, _)| other.fetch())
    }

    /// The engine is at rest.
    pub fn load(&mut self, device: &Device) -> Result<Engine, ModelError> {
        let cancel = self.cancel;
        self.read(|source| Engine::load_at_rest(device, source, &|| cancel.pulse()))
    }

    /// Reads every weight, to see that it is worth another revision's place.
    pub fn check(&mut self) -> Result<(), ModelError> {
        let cancel = self.cancel;
        self.read(|source| Update::check(source, &|| cancel.pulse()).map(drop))
    }

    /// Checks the weights, and writes them over `engine`'s.
    pub fn overwrite(&mut self, engine: &mut Engine) -> Result<(), FailedUpdate> {
        let (cancel, is_old_whole) = (self.cancel, Cell::new(true));
        let pulse = || cancel.pulse();
        let outcome = self.read(|source| {
            let update = Update::check(source, &pulse)?;
            is_old_whole.set(false);
            engine.update(update)
        });
        outcome.map_err(|error| FailedUpdate {
            error,
            is_old_whole: is_old_whole.get(),
        })
    }

    pub fn into_cache_locks(self) -> Vec<CacheLock> {
        let other = self.blend.and_then(|(other, _)| other.into_cache_lock());
        self.files
            .into_cache_lock()
            .into_iter()
            .chain(other)
            .collect()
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
                // The engine reads both, so the fault may be either's.
                ModelError::Load(_) => error,
                _ => other.version.blame(error),
            })
        })
    }
}
