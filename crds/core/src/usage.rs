//! Counts of requests, tokens and GPU time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_COUNT, MAX_SECONDS};

/// Counts of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Requests {
    /// The number of requests.
    pub total: u64,
    /// The number of requests that were answered, not counting those that failed.
    pub completed: u64,
    /// The number of requests that ended in an error.
    pub failed: u64,
}

impl Requests {
    /// A job fails if more than this percentage of its requests fail, unless it sets its own limit.
    pub const DEFAULT_MAX_FAILED_PERCENT: u32 = 10;

    /// The number of requests that have an output line.
    pub fn done(self) -> u64 {
        self.completed.saturating_add(self.failed)
    }

    pub fn has_too_many_failed(self, max_percent: u32) -> bool {
        self.failed.saturating_mul(100) > self.total.saturating_mul(max_percent.into())
    }
}

/// The tokens and GPU time that were used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// The number of prompt tokens, including those that the chat template adds.
    pub prompt_tokens: u64,
    /// The number of tokens generated.
    pub completion_tokens: u64,
    /// How long a GPU or a CPU slot was occupied, including the time to load the model.
    pub gpu_seconds: f64,
}

impl Usage {
    /// The same usage, brought within [`limits`](crate::limits).
    #[must_use]
    pub fn bounded(self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens.min(MAX_COUNT),
            completion_tokens: self.completion_tokens.min(MAX_COUNT),
            gpu_seconds: bounded_seconds(self.gpu_seconds),
        }
    }
}

pub(crate) fn bounded_seconds(seconds: f64) -> f64 {
    if seconds.is_nan() {
        0.0
    } else {
        seconds.clamp(0.0, MAX_SECONDS)
    }
}
