//! How much of a device's memory a model needs. The planner and the worker both judge by this.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A device that cannot hold this many tokens, or the model's own limit, does not fit the model.
const LEAST_CONTEXT_LENGTH: u64 = 1024;

/// The terms of a model's need for memory, computed from its files' headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Footprint {
    /// The weights. A resident model that is not running takes only these.
    pub weight_bytes: u64,
    /// The buffers of a running model.
    pub workspace_bytes: u64,
    /// The KV cache for one token of context.
    pub kv_bytes_per_token: u64,
    /// The model's own limit on a prompt and its answer, in tokens.
    pub max_context_length: u64,
}

impl Footprint {
    /// Whether the model can run at all in `available_bytes`, if only with a shortened context.
    pub fn fits(&self, available_bytes: u64) -> bool {
        self.least_bytes() <= available_bytes
    }

    /// What the model takes to run with the shortest context that is worth having.
    pub fn least_bytes(&self) -> u64 {
        self.running_bytes(self.max_context_length.min(LEAST_CONTEXT_LENGTH))
    }

    /// What the model takes to run with its whole context. A worker evicts until this much is free
    /// or nothing is left to evict, so that no prompt is too long because of another model.
    pub fn full_bytes(&self) -> u64 {
        self.running_bytes(self.max_context_length)
    }

    fn running_bytes(&self, context_length: u64) -> u64 {
        let kv_bytes = self.kv_bytes_per_token.saturating_mul(context_length);
        // An engine never gives its KV cache all of the memory that is left.
        let spare_bytes = kv_bytes / 4;
        [self.workspace_bytes, kv_bytes, spare_bytes]
            .into_iter()
            .fold(self.weight_bytes, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: Footprint = Footprint {
        weight_bytes: 1_000_000,
        workspace_bytes: 20_000,
        kv_bytes_per_token: 4,
        max_context_length: 8192,
    };

    #[test]
    fn a_model_fits_with_less_than_its_whole_context() {
        assert!(MODEL.fits(1_025_120));
        assert!(!MODEL.fits(1_025_119));
        assert_eq!(MODEL.full_bytes(), 1_060_960);
    }

    #[test]
    fn absurd_terms_do_not_wrap_around() {
        let absurd = Footprint {
            kv_bytes_per_token: u64::MAX,
            ..MODEL
        };
        assert!(!absurd.fits(u64::MAX - 1));
    }
}
