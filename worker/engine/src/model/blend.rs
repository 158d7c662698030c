//! A weighted average of two models, made row by row as the weights are read.

use std::collections::BTreeMap;
use std::path::Path;

use super::Outline;
use super::weights::HEAD;
use crate::LoadError;

/// Tables that only some releases of transformers save. They are computed, not trained.
const COMPUTED_TABLES: [&str; 2] = [".inv_freq", ".position_ids"];

/// Makes each weight `(1 − alpha) ×` the model's `+ alpha ×` another's.
#[derive(Debug, Clone, Copy)]
pub struct Blend<'a> {
    /// The other model. Its config and tokenizer have no part in the result.
    pub path: &'a Path,
    /// From 0 to 1.
    pub alpha: f32,
}

impl Outline {
    /// Checks that `other` has the same tensors, by name and shape, and that both are in floats.
    pub fn check_blend(&self, other: &Self) -> Result<(), LoadError> {
        let mut places = self.layout.places().chain(other.layout.places());
        if let Some(place) = places.find(|place| place.stored.is_quantized()) {
            return Err(LoadError::Unsupported(format!(
                "weights that are stored as {} cannot be blended; blend the models' F16 or BF16 \
                 weights, and set a quantization for the result",
                place.stored
            )));
        }
        self.difference_in_tensors(other).map_or(Ok(()), |difference| {
            Err(LoadError::Unsupported(format!(
                "{difference}; blend only models that were trained from one base, and saved alike"
            )))
        })
    }

    /// The first way in which the tensors of `other`, "it", are not the model's.
    pub(super) fn difference_in_tensors(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (self.trained_tensors(), other.trained_tensors());
        let counts = format!("{} tensors to the model's {}", theirs.len(), ours.len());
        if let Some(name) = ours.keys().find(|name| !theirs.contains_key(*name)) {
            return Some(format!("it has {counts}, and no {name}"));
        }
        for (name, sizes) in theirs {
            match ours.get(name) {
                None => return Some(format!("it has {counts}, and the model has no {name}")),
                Some(&own) if own != sizes => {
                    return Some(format!(
                        "its {name} has shape {sizes:?}, and the model's has {own:?}"
                    ));
                }
                Some(_) => {}
            }
        }
        // The same tensors can be cut into heads in different ways.
        let shapes = |outline: &Self| {
            let shapes = outline.layout.places().map(|place| place.shape);
            shapes
                .map(|shape| (shape.rows, shape.columns))
                .collect::<Vec<_>>()
        };
        (self.config.heads != other.config.heads || shapes(self) != shapes(other))
            .then(|| "its config gives its tensors other parts than the model's does".to_owned())
    }

    fn trained_tensors(&self) -> BTreeMap<&str, &[usize]> {
        let is_tied = (self.config.decoder()).is_some_and(|decoder| decoder.tied_embeddings);
        let is_derived = |name: &str| {
            COMPUTED_TABLES.iter().any(|table| name.ends_with(table))
                || (is_tied && name.ends_with(HEAD))
        };
        (self.tensors.iter())
            .filter(|(name, _)| !is_derived(name))
            .map(|(name, sizes)| (name.as_str(), sizes.as_slice()))
            .collect()
    }
}
