//! Where a model is kept between tasks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Blend, ModelKey, ModelUri, Quantization, Variant};

// Ordered from the quickest start to the slowest. A CPU slot's own memory counts as `Gpu`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum Tier {
    Gpu,
    Host,
    Disk,
}

/// A model that a device can start without downloading it. It is listed once, in its fastest tier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResidentModel {
    /// The model's URI, as written in the job that loaded it.
    pub uri: ModelUri,
    /// The format that the weights were loaded in. A copy on disk has none, and can be loaded in
    /// any format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    /// The model that is blended into the weights. A copy on disk has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blend: Option<Blend>,
    /// The external runtime that holds the model. It is absent for the built-in engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// True if that runtime's worker has found that the built-in engine cannot run the model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_runtime: bool,
    /// The model's hub commit, or a fingerprint of its files.
    pub revision: String,
    /// Where the model is: Gpu for the device's memory, Host for the worker's host memory, or Disk
    /// for the node's model cache.
    pub tier: Tier,
    /// The space that the model takes in that tier while it is not running.
    pub bytes: u64,
    /// For the Disk tier, the only namespace that can use this copy. Models in the other tiers
    /// belong to the holder's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

impl ResidentModel {
    pub fn key(&self) -> ModelKey {
        let (quantization, blend) = (self.quantization.as_ref(), self.blend.as_ref());
        (self.uri.key()).for_variant(quantization, blend, self.runtime.as_deref())
    }

    pub fn variant(&self) -> Variant {
        Variant {
            uri: self.uri.clone(),
            quantization: self.quantization.clone(),
            blend: self.blend.clone(),
            runtime: self.runtime.clone(),
        }
    }
}
