//! Looks tensors up by name, and numbers the matrices and vectors that they make.

use super::place::Place;
use super::tensors::{MatrixId, Stack, VectorId, VectorLayout};
use crate::LoadError;

/// Looks up a tensor that must have these sizes, the outermost first.
pub(crate) type Find<'a> = &'a dyn Fn(&Name, &[usize]) -> Result<Place, LoadError>;

/// A module's or a tensor's name in each kind of file.
#[derive(Debug, Clone)]
pub(crate) struct Name {
    pub in_safetensors: String,
    pub in_gguf: String,
}

impl Name {
    pub(super) fn new(in_safetensors: impl Into<String>, in_gguf: impl Into<String>) -> Self {
        Self {
            in_safetensors: in_safetensors.into(),
            in_gguf: in_gguf.into(),
        }
    }

    pub(super) fn child(&self, in_safetensors: &str, in_gguf: &str) -> Self {
        Self::new(
            format!("{}.{in_safetensors}", self.in_safetensors),
            format!("{}.{in_gguf}", self.in_gguf),
        )
    }
}

pub(super) struct Builder<'a> {
    find: Find<'a>,
    pub matrices: Vec<Stack>,
    pub vectors: Vec<VectorLayout>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(find: Find<'a>) -> Self {
        Self {
            find,
            matrices: Vec::new(),
            vectors: Vec::new(),
        }
    }

    pub(super) fn weight(&self, module: &Name, sizes: &[usize]) -> Result<Place, LoadError> {
        (self.find)(&module.child("weight", "weight"), sizes)
    }

    /// The weights of modules that read the same inputs, each given with its outputs.
    pub(super) fn weights(
        &self,
        modules: &[(Name, usize)],
        inputs: usize,
    ) -> Result<Vec<Place>, LoadError> {
        let weight = |(name, outputs): &(Name, usize)| self.weight(name, &[*outputs, inputs]);
        modules.iter().map(weight).collect()
    }

    pub(super) fn matrix(
        &mut self,
        modules: &[(Name, usize)],
        inputs: usize,
    ) -> Result<MatrixId, LoadError> {
        let (parts, is_gated) = (self.weights(modules, inputs)?, false);
        Ok(self.add_matrix(Stack { parts, is_gated }))
    }

    pub(super) fn biases(&mut self, modules: &[(Name, usize)]) -> Result<VectorId, LoadError> {
        let bias =
            |(name, outputs): &(Name, usize)| (self.find)(&name.child("bias", "bias"), &[*outputs]);
        let parts = modules.iter().map(bias).collect::<Result<_, _>>()?;
        Ok(self.add_vector(VectorLayout::of(parts)))
    }

    pub(super) fn add_matrix(&mut self, stack: Stack) -> MatrixId {
        self.matrices.push(stack);
        MatrixId(self.matrices.len() - 1)
    }

    pub(super) fn add_vector(&mut self, vector: VectorLayout) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }
}

impl VectorLayout {
    /// The values as they are stored.
    pub(super) fn of(parts: Vec<Place>) -> Self {
        Self {
            parts,
            offset: 0.0,
            factor: 1.0,
            added_row: None,
        }
    }
}
