//! A model that a busy worker downloads for the next job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ModelUri;

/// A model for a busy worker to download to its node's model cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Download {
    /// The model's URI.
    pub model: ModelUri,
    /// True if the model is for an external runtime, which needs more of its files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_runtime: bool,
    /// The model is skipped if its files are larger than this, since it may not fit the node's GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<u64>,
}
