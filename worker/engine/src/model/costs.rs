//! What a back end tells the footprint about its use of memory.

use crate::format::Shape;
use crate::schedule::StepLimits;

/// How a back end spends memory.
#[expect(clippy::type_complexity, reason = "each closure is named by its field")]
pub(crate) struct Costs {
    pub limits: StepLimits,
    /// What a matrix of these parts takes.
    pub matrix_bytes: Box<dyn Fn(&[Shape]) -> usize>,
    /// What a gated matrix takes, whose gate and up each have this shape.
    pub gated_matrix_bytes: Box<dyn Fn(Shape) -> usize>,
    /// What an adapter's matrix of these rows and columns takes.
    pub adapter_matrix_bytes: Box<dyn Fn(usize, usize) -> usize>,
    /// What floats of these rows and this width take.
    pub floats_bytes: fn(usize, usize) -> usize,
    /// What an operand takes, likewise.
    pub operand_bytes: Box<dyn Fn(usize, usize) -> usize>,
    /// What any other allocation of some bytes takes.
    pub taken: fn(usize) -> usize,
    /// One page of one layer's KV cache.
    pub page_bytes: usize,
    /// What the KV cache stops at, unless one sequence needs more.
    pub usual_kv_bytes: u64,
    pub max_kv_tokens: usize,
    /// What it keeps on the device to describe a step.
    pub step_bytes: usize,
    pub scratch_bytes: usize,
    pub builds_on_host: bool,
    /// Host memory that it needs besides.
    pub host_bytes: usize,
}
