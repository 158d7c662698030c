//! The matrices and vectors that a layout lists.

use super::place::Place;

/// A number in [`Layout::matrices`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MatrixId(pub usize);

/// A number in [`Layout::vectors`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct VectorId(pub usize);

/// Tensors of one width that a back end holds as one matrix.
#[derive(Debug, Clone)]
pub(crate) struct Stack {
    pub parts: Vec<Place>,
    /// Its two parts are a gate and an up projection.
    pub is_gated: bool,
}

/// Tensors that a back end holds end to end in `f32`, each value as `(value + offset) × factor`.
#[derive(Debug, Clone)]
pub(crate) struct VectorLayout {
    pub parts: Vec<Place>,
    pub offset: f32,
    pub factor: f32,
    /// A row that is added to each of theirs.
    pub added_row: Option<Place>,
}

impl VectorLayout {
    pub(crate) fn values(&self) -> usize {
        let sizes = self.parts.iter().map(|part| part.shape);
        sizes.map(|shape| shape.rows * shape.columns).sum()
    }
}
