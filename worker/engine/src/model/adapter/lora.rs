//! An adapter on a device.
//!
//! The projections that share one of the model's matrices share the adapter's two as well: their
//! `A`s lie one below the other, and their scaled `B`s along a diagonal. So a matrix costs two more
//! products, however many of its projections are adapted.

use std::collections::BTreeMap;

use super::AdapterOutline;
use super::outline::{Delta, Site, damaged};
use crate::backend::{Backend, OpResult};
use crate::model::config::Activation;
use crate::model::weights::Checkpoint;
use crate::schedule::StepLimits;
use crate::{DeviceError, LoadError};

struct Factors<B: Backend> {
    a: B::Matrix,
    b: B::Matrix,
    rank: usize,
}

struct Buffers<B: Backend> {
    /// `x·Aᵀ`, by rank.
    thin: BTreeMap<usize, B::Operand>,
    gate_up: Option<B::Floats>,
}

pub(crate) struct Lora<B: Backend> {
    outline: AdapterOutline,
    factors: BTreeMap<(usize, Site), Factors<B>>,
    /// `None` at rest.
    buffers: Option<Buffers<B>>,
    weight_bytes: usize,
}

impl<B: Backend> Lora<B> {
    /// It starts at rest.
    pub(crate) fn load(
        backend: &mut B,
        outline: AdapterOutline,
        checkpoint: &Checkpoint,
    ) -> Result<Self, LoadError> {
        let bytes_before = backend.bytes_ever_allocated();
        let mut factors = BTreeMap::new();
        for (&key, delta) in &outline.deltas {
            let ([a, b], rank) = (join(delta, checkpoint)?, delta.rank());
            let a = backend.adapter_matrix(&a, delta.inputs)?;
            let b = backend.adapter_matrix(&b, rank)?;
            factors.insert(key, Factors { a, b, rank });
        }
        Ok(Self {
            outline,
            factors,
            buffers: None,
            weight_bytes: backend.bytes_ever_allocated() - bytes_before,
        })
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    pub(crate) fn wake(&mut self, backend: &mut B, limits: StepLimits) -> OpResult {
        let ranks = self.outline.ranks().into_iter();
        let thin = ranks.map(|rank| Ok((rank, backend.operand(limits.tokens, rank)?)));
        let thin = thin.collect::<Result<_, DeviceError>>()?;
        let width = self.outline.gate_up_width();
        let gate_up = (width.map(|width| backend.floats(limits.tokens, width))).transpose()?;
        self.buffers = Some(Buffers { thin, gate_up });
        Ok(())
    }

    pub(crate) fn rest(&mut self) {
        self.buffers = None;
    }

    pub(crate) fn adapts(&self, layer: usize, site: Site) -> bool {
        self.factors.contains_key(&(layer, site))
    }

    /// Adds to `out` what the adapter adds to this matrix's product with `x`, if anything.
    pub(crate) fn add(
        &mut self,
        ops: &B,
        rows: usize,
        layer: usize,
        site: Site,
        x: &B::Operand,
        out: &mut B::Floats,
    ) -> OpResult {
        let Some(factors) = self.factors.get(&(layer, site)) else {
            return Ok(());
        };
        let buffers = self.buffers.as_mut().ok_or_else(at_rest)?;
        let thin = factors.narrow(ops, rows, x, &mut buffers.thin)?;
        ops.project_add(rows, thin, &factors.b, None, out)
    }

    /// [`Backend::project_gated`], with the adapter's share added before the activation.
    pub(crate) fn gated(
        &mut self,
        ops: &B,
        rows: usize,
        layer: usize,
        x: &B::Operand,
        w: &B::Matrix,
        out: &mut B::Operand,
    ) -> OpResult {
        let Some(factors) = self.factors.get(&(layer, Site::GateUp)) else {
            return ops.project_gated(rows, x, w, out);
        };
        let buffers = self.buffers.as_mut().ok_or_else(at_rest)?;
        let thin = factors.narrow(ops, rows, x, &mut buffers.thin)?;
        let sums = buffers.gate_up.as_mut().ok_or_else(at_rest)?;
        ops.project(rows, thin, &factors.b, None, sums)?;
        ops.project_gated_onto(rows, x, w, sums, out)
    }
}

impl<B: Backend> Factors<B> {
    /// `x·Aᵀ`
    fn narrow<'a>(
        &self,
        ops: &B,
        rows: usize,
        x: &B::Operand,
        buffers: &'a mut BTreeMap<usize, B::Operand>,
    ) -> Result<&'a B::Operand, DeviceError> {
        let thin = buffers.get_mut(&self.rank).ok_or_else(at_rest)?;
        ops.project_activated(rows, x, &self.a, None, Activation::Identity, thin)?;
        Ok(thin)
    }
}

fn at_rest() -> DeviceError {
    DeviceError::Failed("the adapter was run while at rest".into())
}

/// The values of a delta's `A` and `B`.
fn join(delta: &Delta, checkpoint: &Checkpoint) -> Result<[Vec<f32>; 2], LoadError> {
    let width = delta.rank();
    let (mut all_a, mut all_b) = (Vec::new(), vec![0.0; delta.outputs * width]);
    let mut first_column = 0;
    for term in &delta.terms {
        let a = checkpoint.tensor(term.a).to_f32()?;
        let mut b = checkpoint.tensor(term.b).to_f32()?;
        for value in &mut b {
            *value *= term.scale;
        }
        if !a.iter().chain(&b).all(|value| value.is_finite()) {
            let module = &term.module;
            return Err(damaged(format!("{module} holds a NaN or an infinity")));
        }
        let rank = term.a.shape.rows;
        for (row, values) in all_b
            .chunks_mut(width)
            .skip(term.first_output)
            .zip(b.chunks(rank))
        {
            row[first_column..][..rank].copy_from_slice(values);
        }
        all_a.extend(a);
        first_column += rank;
    }
    all_a.resize(width * delta.inputs, 0.0);
    Ok([all_a, all_b])
}
