//! The memory that a model needs, from its config and headers alone.

use super::config::Config;
use super::weights::Precision;
use crate::schedule::StepLimits;

/// What a model needs on a device, before alignment and the driver's own use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    pub weight_bytes: u64,
    /// The buffers of the largest step.
    pub workspace_bytes: u64,
    pub kv_bytes_per_token: u64,
    /// The model's own limit, in tokens.
    pub max_context_length: u64,
}

impl Footprint {
    /// `operands` is the precision of what the device multiplies by a matrix.
    pub(crate) fn new(
        config: &Config,
        weights: Precision,
        operands: Precision,
        limits: StepLimits,
    ) -> Self {
        let Config {
            layers,
            hidden,
            intermediate,
            vocab,
            heads,
            ..
        } = *config;
        let tables = if config.tied_embeddings { 1 } else { 2 };
        let matrix_rows =
            layers * (heads.qkv_width() + heads.query_width() + 3 * intermediate) + tables * vocab;
        let norms = 2 * layers + 1;
        let floats = limits.tokens * (hidden + heads.qkv_width()) + limits.sequences * vocab;
        let operand_items = limits.tokens * (hidden + heads.query_width() + intermediate);
        Self {
            weight_bytes: (hidden * (matrix_rows * weights.bytes() + norms * size_of::<f32>()))
                as u64,
            workspace_bytes: (floats * size_of::<f32>() + operand_items * operands.bytes()) as u64,
            kv_bytes_per_token: (layers * 2 * heads.kv_width() * size_of::<u16>()) as u64,
            max_context_length: config.max_positions as u64,
        }
    }
}
