//! The operations that a model is written in.

use crate::model::config::{Activation, Config, Pooling};
use crate::model::weights::Tensor;
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

pub(crate) type OpResult = Result<(), DeviceError>;

/// Which rows of a step an operation reads. It writes them densely, from row zero.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Select {
    AllTokens,
    /// Only the rows that a next token is drawn from.
    Outputs,
}

/// What one decoder layer's attention does, in the order of these fields.
pub(crate) struct AttentionPlan<'a, V> {
    /// The scales of an RMS norm over each query head, and of one over each key head.
    pub head_norms: Option<[&'a V; 2]>,
    /// Which of [`Config::ropes`] rotates queries and keys.
    pub rope: Option<usize>,
    /// A token sees only the last so many keys, its own among them.
    pub window: Option<usize>,
}

/// One model's share of a device. Buffers hold a row for each token of a step.
pub(crate) trait Backend: Send + 'static {
    /// Weights with a row for each output, in their stored precision.
    type Matrix: Send;
    type Vector: Send;
    /// Rows in `f32`.
    type Floats: Send;
    /// Rows in the precision that this back end multiplies by a matrix.
    type Operand: Send;
    /// One layer's keys and values, as `f16`, in pages.
    type KvCache: Send;

    const LIMITS: StepLimits;

    /// An encoder cannot take a text in pieces, so its step holds the longest.
    fn limits(config: &Config) -> StepLimits {
        let least_tokens = config.encoder().map_or(0, |_| config.max_positions);
        StepLimits {
            tokens: Self::LIMITS.tokens.max(least_tokens.next_power_of_two()),
            ..Self::LIMITS
        }
    }

    /// Loads tensors of equal width as one matrix, each below the one before. They may differ in
    /// format.
    fn matrix(&mut self, parts: &[Tensor]) -> Result<Self::Matrix, LoadError>;
    /// Loads the matrix that [`Self::project_gated`] takes. Its two parts have one shape and format.
    fn gated_matrix(&mut self, gate_and_up: &[Tensor; 2]) -> Result<Self::Matrix, LoadError>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, DeviceError>;
    /// Makes a matrix of row-major `values`, in a precision that an operand can be multiplied by.
    /// Its rank is a multiple of 32. It is freed when it is dropped, and is never parked.
    fn adapter_matrix(
        &mut self,
        values: &[f32],
        columns: usize,
    ) -> Result<Self::Matrix, DeviceError>;
    /// Puts `parts`, of the same shapes and formats, in place of those that `matrix` was loaded
    /// from. The model is at rest, and not parked.
    fn overwrite_matrix(
        &mut self,
        matrix: &mut Self::Matrix,
        parts: &[Tensor],
    ) -> Result<(), LoadError>;
    fn overwrite_gated_matrix(
        &mut self,
        matrix: &mut Self::Matrix,
        gate_and_up: &[Tensor; 2],
    ) -> Result<(), LoadError>;
    fn overwrite_vector(&mut self, vector: &mut Self::Vector, values: &[f32]) -> OpResult;
    fn floats(&mut self, rows: usize, width: usize) -> Result<Self::Floats, DeviceError>;
    fn operand(&mut self, rows: usize, width: usize) -> Result<Self::Operand, DeviceError>;
    /// Takes what it needs besides buffers and caches, for steps within `limits`, until it rests.
    fn take_scratch(&mut self, _limits: StepLimits) -> OpResult {
        Ok(())
    }
    /// The most pages, in each of [`Config::caches`], that there is room for.
    fn kv_pages_available(&self) -> Result<usize, DeviceError> {
        Ok(usize::MAX)
    }
    fn kv_cache(&mut self, pages: usize) -> Result<Self::KvCache, DeviceError>;
    /// The sum of every allocation so far, freed or not.
    fn bytes_ever_allocated(&self) -> usize;

    /// Lets go of all that it keeps for loading, or for the present buffers and caches.
    fn rest(&mut self) {}
    /// Moves the matrices to host memory, if they are not there anyway.
    fn park(&mut self) -> OpResult {
        Ok(())
    }
    /// Copies parked matrices back. [`Self::settle`] must follow.
    fn unpark(&mut self) -> OpResult {
        Ok(())
    }
    /// Keeps one of the two copies that [`Self::unpark`] leaves.
    fn settle(&mut self, _on_device: bool) {}
    fn parked_bytes(&self) -> usize {
        0
    }

    /// Runs a forward pass. `pass` may depend only on the batch's sizes, because a back end may
    /// replay what an earlier pass of the same sizes did instead of calling it, or call it twice.
    fn run(&mut self, batch: &Batch, pass: impl FnMut(&Self) -> OpResult) -> OpResult;

    /// Each token's row of `table`, times [`Config::embedding_scale`].
    fn embed(&self, batch: &Batch, table: &Self::Matrix, out: &mut Self::Floats) -> OpResult;
    /// Adds to each token the row of `table` for its position. The rows are as wide as `out`'s.
    fn add_positions(
        &self,
        batch: &Batch,
        table: &Self::Vector,
        out: &mut Self::Floats,
    ) -> OpResult;
    fn rms_norm(
        &self,
        batch: &Batch,
        select: Select,
        x: &Self::Floats,
        scale: &Self::Vector,
        out: &mut Self::Operand,
    ) -> OpResult;
    /// `out += rms_norm(x) × scale`
    fn rms_norm_add(
        &self,
        rows: usize,
        x: &Self::Floats,
        scale: &Self::Vector,
        out: &mut Self::Floats,
    ) -> OpResult;
    /// `x = (x − mean) / √(variance + ε) × scale + shift`, and `out` gets a copy.
    fn layer_norm(
        &self,
        rows: usize,
        x: &mut Self::Floats,
        scale_and_shift: [&Self::Vector; 2],
        out: &mut Self::Operand,
    ) -> OpResult;
    /// `out = x · wᵀ + bias`
    fn project(
        &self,
        rows: usize,
        x: &Self::Operand,
        w: &Self::Matrix,
        bias: Option<&Self::Vector>,
        out: &mut Self::Floats,
    ) -> OpResult;
    /// `out += x · wᵀ + bias`
    fn project_add(
        &self,
        rows: usize,
        x: &Self::Operand,
        w: &Self::Matrix,
        bias: Option<&Self::Vector>,
        out: &mut Self::Floats,
    ) -> OpResult;
    /// `out = activation(x · wᵀ + bias)`
    fn project_activated(
        &self,
        rows: usize,
        x: &Self::Operand,
        w: &Self::Matrix,
        bias: Option<&Self::Vector>,
        activation: Activation,
        out: &mut Self::Operand,
    ) -> OpResult;
    /// `out = activation(x · gateᵀ) × (x · upᵀ)`, with [`Config::activation`].
    fn project_gated(
        &self,
        rows: usize,
        x: &Self::Operand,
        w: &Self::Matrix,
        out: &mut Self::Operand,
    ) -> OpResult;
    /// [`Self::project_gated`], with the two products added to `sums` first. A row of `sums` has
    /// the gate's outputs and then the up projection's; it is left scrambled.
    fn project_gated_onto(
        &self,
        rows: usize,
        x: &Self::Operand,
        w: &Self::Matrix,
        sums: &mut Self::Floats,
        out: &mut Self::Operand,
    ) -> OpResult;
    /// Prepares queries and keys as `plan` says, caches keys and values, and attends causally.
    /// A row of `qkv` is a token's queries, keys and values; it is left scrambled.
    fn attend(
        &self,
        batch: &Batch,
        plan: &AttentionPlan<Self::Vector>,
        qkv: &mut Self::Floats,
        cache: &mut Self::KvCache,
        out: &mut Self::Operand,
    ) -> OpResult;
    /// Attends each token to all of its span, which is a whole text. `qkv` is as above, with as many
    /// keys as queries.
    fn attend_within_spans(
        &self,
        batch: &Batch,
        qkv: &mut Self::Floats,
        out: &mut Self::Operand,
    ) -> OpResult;

    /// Does to each output's logits what [`crate::logits_processors::LogitEdits::apply`] does.
    fn process_logits(&mut self, batch: &Batch, logits: &mut Self::Floats) -> OpResult;
    /// Draws a token for each output of the batch, as [`crate::sampling`] defines.
    /// `drawn` has a place for each.
    fn sample(&mut self, batch: &Batch, logits: &Self::Floats, drawn: &mut [u32]) -> OpResult;
    /// Makes a row of `out` from each of [`Batch::pooled`], and copies those rows to `vectors`.
    /// Like [`Self::sample`], it follows [`Self::run`].
    fn pool(
        &mut self,
        batch: &Batch,
        pooling: Pooling,
        x: &Self::Floats,
        out: &mut Self::Floats,
        vectors: &mut [f32],
    ) -> OpResult;
    /// Fills `values` with whole rows, from `first_row`.
    fn read_rows(&self, floats: &Self::Floats, first_row: usize, values: &mut [f32]) -> OpResult;
}
