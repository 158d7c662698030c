//! Each of a model's operations, in terms of the kernels.

use super::attention::{Attention, Causal, Whole};
use super::buffer::{Rows, Scatter};
use super::cache::KvCache;
use super::matrix::{Matrix, Source, Values};
use super::product::{Finish, Operand};
use super::{Cpu, rows};
use crate::backend::{AttentionPlan, Backend, OpResult, Select};
use crate::model::config::{Activation, Pooling};
use crate::model::weights::Tensor;
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Floats = Rows;
    type Operand = Operand;
    type KvCache = KvCache;

    const LIMITS: StepLimits = StepLimits {
        tokens: 256,
        sequences: 48,
    };

    fn matrix(&mut self, parts: &[Tensor]) -> Result<Matrix, LoadError> {
        self.weights.stack(&self.pool, parts)
    }

    fn gated_matrix(&mut self, gate_and_up: &[Tensor; 2]) -> Result<Matrix, LoadError> {
        self.weights.gate(&self.pool, gate_and_up)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        self.bytes_ever_allocated += size_of_val(values);
        Ok(values.to_vec())
    }

    fn adapter_matrix(&mut self, values: &[f32], columns: usize) -> Result<Matrix, DeviceError> {
        let source = Values { values, columns };
        self.bytes_ever_allocated += Matrix::stacked_bytes(self.instructions, &[source.shape()]);
        Matrix::apart(self.cores(), &source)
    }

    fn overwrite_matrix(&mut self, matrix: &mut Matrix, parts: &[Tensor]) -> Result<(), LoadError> {
        self.weights.fill_stack(&self.pool, matrix, parts)
    }

    fn overwrite_gated_matrix(
        &mut self,
        matrix: &mut Matrix,
        gate_and_up: &[Tensor; 2],
    ) -> Result<(), LoadError> {
        self.weights.fill_gate(&self.pool, matrix, gate_and_up)
    }

    fn overwrite_vector(&mut self, vector: &mut Vec<f32>, values: &[f32]) -> OpResult {
        vector.copy_from_slice(values);
        Ok(())
    }

    fn floats(&mut self, rows: usize, width: usize) -> Result<Rows, DeviceError> {
        self.bytes_ever_allocated += Rows::bytes(rows, width);
        Rows::zeroed(rows, width)
    }

    fn operand(&mut self, rows: usize, width: usize) -> Result<Operand, DeviceError> {
        self.bytes_ever_allocated += Operand::bytes(rows, width);
        Operand::zeroed(rows, width)
    }

    fn kv_cache(&mut self, pages: usize) -> Result<KvCache, DeviceError> {
        self.bytes_ever_allocated += pages * KvCache::page_bytes(self.config.heads);
        KvCache::new(self.config.heads, pages)
    }

    fn bytes_ever_allocated(&self) -> usize {
        self.weights.used_bytes() + self.bytes_ever_allocated
    }

    fn run(&mut self, batch: &Batch, pass: impl FnOnce(&Self) -> OpResult) -> OpResult {
        self.prepare(batch);
        pass(self)
    }

    fn embed(&self, batch: &Batch, table: &Matrix, out: &mut Rows) -> OpResult {
        self.for_each_row(batch.tokens.len(), out, |row, out| {
            self.weights
                .read_row(table, batch.tokens[row] as usize, out);
            rows::multiply(self.config.embedding_scale, out);
        });
        Ok(())
    }

    fn add_positions(&self, batch: &Batch, table: &Vec<f32>, out: &mut Rows) -> OpResult {
        self.for_each_row(batch.tokens.len(), out, |row, out| {
            rows::add(&table[batch.positions[row] as usize * out.len()..], out);
        });
        Ok(())
    }

    fn rms_norm(
        &self,
        batch: &Batch,
        select: Select,
        x: &Rows,
        scale: &Vec<f32>,
        out: &mut Operand,
    ) -> OpResult {
        let rows = match select {
            Select::AllTokens => batch.tokens.len(),
            Select::Outputs => batch.outputs.len(),
        };
        self.for_each_row(rows, &mut out.rows, |row, out| {
            let x = x.row(match select {
                Select::AllTokens => row,
                Select::Outputs => batch.outputs[row] as usize,
            });
            let factor = rows::rms_factor(x, self.config.norm_epsilon);
            for ((out, x), scale) in out.iter_mut().zip(x).zip(scale) {
                *out = x * factor * scale;
            }
        });
        Ok(())
    }

    fn rms_norm_add(&self, rows: usize, x: &Rows, scale: &Vec<f32>, out: &mut Rows) -> OpResult {
        self.for_each_row(rows, out, |row, out| {
            let factor = rows::rms_factor(x.row(row), self.config.norm_epsilon);
            for ((out, x), scale) in out.iter_mut().zip(x.row(row)).zip(scale) {
                *out += x * factor * scale;
            }
        });
        Ok(())
    }

    fn layer_norm(
        &self,
        rows: usize,
        x: &mut Rows,
        [scale, shift]: [&Vec<f32>; 2],
        out: &mut Operand,
    ) -> OpResult {
        let (stride, copies) = (out.rows.stride, Scatter::new(&mut out.rows.values));
        self.for_each_row(rows, x, |row, x| {
            rows::layer_norm(x, scale, shift, self.config.norm_epsilon);
            // SAFETY: each row is in one task.
            unsafe { copies.part(row * stride, x.len()) }.copy_from_slice(x);
        });
        Ok(())
    }

    fn project(
        &self,
        rows: usize,
        x: &Operand,
        w: &Matrix,
        bias: Option<&Vec<f32>>,
        out: &mut Rows,
    ) -> OpResult {
        self.multiply(rows, x, w, Finish::Store, out);
        self.activate(rows, bias.map(Vec::as_slice), Activation::Identity, out);
        Ok(())
    }

    fn project_add(
        &self,
        rows: usize,
        x: &Operand,
        w: &Matrix,
        bias: Option<&Vec<f32>>,
        out: &mut Rows,
    ) -> OpResult {
        self.multiply(rows, x, w, Finish::Add, out);
        self.activate(rows, bias.map(Vec::as_slice), Activation::Identity, out);
        Ok(())
    }

    fn project_activated(
        &self,
        rows: usize,
        x: &Operand,
        w: &Matrix,
        bias: Option<&Vec<f32>>,
        activation: Activation,
        out: &mut Operand,
    ) -> OpResult {
        self.multiply(rows, x, w, Finish::Store, &mut out.rows);
        self.activate(rows, bias.map(Vec::as_slice), activation, &mut out.rows);
        Ok(())
    }

    fn project_gated(&self, rows: usize, x: &Operand, w: &Matrix, out: &mut Operand) -> OpResult {
        self.multiply_gated(rows, x, w, None, out)
    }

    fn project_gated_onto(
        &self,
        rows: usize,
        x: &Operand,
        w: &Matrix,
        sums: &mut Rows,
        out: &mut Operand,
    ) -> OpResult {
        self.multiply_gated(rows, x, w, Some(sums), out)
    }

    fn attend(
        &self,
        batch: &Batch,
        plan: &AttentionPlan<Vec<f32>>,
        qkv: &mut Rows,
        cache: &mut KvCache,
        out: &mut Operand,
    ) -> OpResult {
        self.norm_and_rotate(batch.tokens.len(), plan, qkv);
        cache.store(batch, qkv)?;
        let kernel = Causal {
            attention: Attention::new(self.config.heads, &self.pieces, qkv, &mut out.rows),
            page_table: &batch.page_table,
            cache,
            window: plan.window,
        };
        self.spread(kernel.attention.tasks(), &kernel);
        Ok(())
    }

    fn attend_within_spans(&self, _: &Batch, qkv: &mut Rows, out: &mut Operand) -> OpResult {
        let attention = Attention::new(self.config.heads, &self.pieces, qkv, &mut out.rows);
        self.spread(attention.tasks(), &Whole(attention));
        Ok(())
    }

    fn process_logits(&mut self, batch: &Batch, logits: &mut Rows) -> OpResult {
        let (width, stride) = (logits.width, logits.stride);
        let rows = &mut logits.values[..batch.outputs.len() * stride];
        self.pool.for_each_chunk(rows, stride, |output, row| {
            batch.logit_edits.apply(output, &mut row[..width]);
        });
        Ok(())
    }

    fn sample(&mut self, batch: &Batch, logits: &Rows, drawn: &mut [u32]) -> OpResult {
        self.pool.for_each_chunk(drawn, 1, |row, token| {
            token[0] = batch.draws[row].token(logits.row(row));
        });
        Ok(())
    }

    fn pool(
        &mut self,
        batch: &Batch,
        pooling: Pooling,
        x: &Rows,
        out: &mut Rows,
        vectors: &mut [f32],
    ) -> OpResult {
        self.for_each_row(batch.pooled.len(), out, |text, out| {
            let [first_row, rows] = batch.pooled[text].map(|number| number as usize);
            out.copy_from_slice(x.row(first_row));
            match pooling {
                Pooling::First => {}
                Pooling::Mean => {
                    (first_row + 1..first_row + rows).for_each(|row| rows::add(x.row(row), out));
                    rows::multiply((rows as f32).recip(), out);
                }
            }
        });
        self.read_rows(out, 0, vectors)
    }

    fn read_rows(&self, floats: &Rows, first_row: usize, values: &mut [f32]) -> OpResult {
        for (row, values) in (first_row..).zip(values.chunks_exact_mut(floats.width)) {
            values.copy_from_slice(floats.row(row));
        }
        Ok(())
    }
}
