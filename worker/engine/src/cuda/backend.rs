//! A model's operations, handed to the parts that launch their kernels.

use super::attention::{Sight, page_bytes, span_cache_bytes};
use super::formats::{self, packed_bytes};
use super::graphs::Graphs;
use super::matmul::Finish;
use super::memory::Memory;
use super::products::ScratchBytes;
use super::rows::{Norm, RowBuffer};
use super::step::padded;
use super::{Cuda, FastPath, Home, MAX_KV_PAGES, Matrix};
use crate::backend::{AttentionPlan, Backend, OpResult, Select};
use crate::format::{Format, Shape};
use crate::model::config::{Activation, Pooling};
use crate::model::weights::Tensor;
use crate::sampling::NO_TOKEN;
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

/// The share of free memory that the KV cache may take. The rest is for the driver's own needs.
const KV_PERCENT_OF_FREE: usize = 89;

impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Memory;
    type Floats = RowBuffer;
    type Operand = RowBuffer;
    type KvCache = Memory;

    const LIMITS: StepLimits = StepLimits {
        tokens: 2048,
        sequences: 256,
    };

    fn matrix(&mut self, parts: &[Tensor]) -> Result<Matrix, LoadError> {
        let number = self.weights.load(parts, &self.formats)?;
        let mut joined: Vec<Shape> = Vec::new();
        for part in parts.iter().map(|part| self.formats.held(part.shape())) {
            self.bytes_ever_allocated += packed_bytes(part);
            match joined.last_mut() {
                Some(last) if last.format == part.format => last.rows += part.rows,
                _ => joined.push(part),
            }
        }
        Ok(Matrix {
            home: Home::Weights(number),
            parts: joined,
        })
    }

    fn gated_matrix(&mut self, gate_and_up: &[Tensor; 2]) -> Result<Matrix, LoadError> {
        self.matrix(gate_and_up)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Memory, DeviceError> {
        self.bytes_ever_allocated += size_of_val(values);
        Memory::holding(&self.gpu, &self.stream, values)
    }

    fn adapter_matrix(&mut self, values: &[f32], columns: usize) -> Result<Matrix, DeviceError> {
        let (format, rows) = (self.formats.precision, values.len() / columns);
        let mut bytes = vec![0; format.row_bytes(values.len())];
        formats::narrow(values, format, &mut bytes);
        self.bytes_ever_allocated += bytes.len();
        Ok(Matrix {
            home: Home::Adapter(Memory::holding(&self.gpu, &self.stream, &bytes)?),
            parts: vec![Shape {
                format,
                rows,
                columns,
            }],
        })
    }

    fn overwrite_matrix(&mut self, matrix: &mut Matrix, parts: &[Tensor]) -> Result<(), LoadError> {
        // Other streams write the matrix, and a step that drew no token was never waited for.
        self.gpu.bind()?;
        self.stream.wait()?;
        self.weights.fill(self.memory(matrix), parts, &self.formats)
    }

    fn overwrite_gated_matrix(
        &mut self,
        matrix: &mut Matrix,
        gate_and_up: &[Tensor; 2],
    ) -> Result<(), LoadError> {
        self.overwrite_matrix(matrix, gate_and_up)
    }

    fn overwrite_vector(&mut self, vector: &mut Memory, values: &[f32]) -> OpResult {
        self.gpu.bind()?;
        self.stream.upload(values, vector, 0)
    }

    fn floats(&mut self, rows: usize, width: usize) -> Result<RowBuffer, DeviceError> {
        self.buffer(rows, width, Format::F32)
    }

    fn operand(&mut self, rows: usize, width: usize) -> Result<RowBuffer, DeviceError> {
        self.buffer(rows, width, self.formats.precision)
    }

    fn take_scratch(&mut self, limits: StepLimits) -> OpResult {
        self.gpu.bind()?;
        self.attention.clear_faults(&self.stream)?;
        let rows = padded(limits.tokens);
        let bytes = ScratchBytes::new(&self.gpu, &self.config, &self.formats, rows);
        self.bytes_ever_allocated += bytes.each().iter().sum::<usize>();
        self.products.take_scratch(bytes)?;
        let bytes = span_cache_bytes(&self.config, limits);
        self.span_cache = (bytes > 0).then(|| self.cache(bytes)).transpose()?;
        Ok(())
    }

    fn kv_pages_available(&self) -> Result<usize, DeviceError> {
        let bytes = self.gpu.memory()?.free_bytes as usize / 100 * KV_PERCENT_OF_FREE;
        let pages = bytes.checked_div(self.config.caches() * page_bytes(self.config.heads));
        Ok(pages.map_or(MAX_KV_PAGES, |pages| pages.min(MAX_KV_PAGES)))
    }

    fn kv_cache(&mut self, pages: usize) -> Result<Memory, DeviceError> {
        self.cache(pages * page_bytes(self.config.heads))
    }

    fn bytes_ever_allocated(&self) -> usize {
        self.bytes_ever_allocated
    }

    fn rest(&mut self) {
        self.graphs = Graphs::default();
        self.free_scratch();
        self.weights.end_loading();
    }

    fn park(&mut self) -> OpResult {
        self.weights.park()
    }

    fn unpark(&mut self) -> OpResult {
        self.weights.unpark()
    }

    fn settle(&mut self, on_device: bool) {
        self.weights.settle(on_device);
        if !on_device {
            self.free_scratch();
        }
    }

    fn parked_bytes(&self) -> usize {
        self.weights.parked_bytes()
    }

    fn run(&mut self, batch: &Batch, mut pass: impl FnMut(&Self) -> OpResult) -> OpResult {
        self.gpu.bind()?;
        let splits = |tiles, pages| self.attention.splits(tiles, pages);
        self.step.send(&self.stream, batch, splits)?;
        let (layout, paths) = (self.step.layout, &self.gpu.paths);
        if paths.is_on(FastPath::Graphs) && self.graphs.is_due(layout) {
            match self.stream.record(|| pass(self)) {
                Ok(graph) => self.graphs.insert(layout, graph),
                Err(error) => return paths.or_else(FastPath::Graphs, Err(error), || pass(self)),
            }
        }
        match self.graphs.get(&layout) {
            Some(graph) => self.stream.replay(graph),
            None => pass(self),
        }
    }

    fn embed(&self, _: &Batch, table: &Matrix, out: &mut RowBuffer) -> OpResult {
        let (address, format) = (self.memory(table).address, table.parts[0].format);
        (self.rows).embed(&self.stream, &self.step.layout, address, format, out)
    }

    fn add_positions(&self, _: &Batch, table: &Memory, out: &mut RowBuffer) -> OpResult {
        (self.rows).add_positions(&self.stream, &self.step.layout, table, out)
    }

    fn rms_norm(
        &self,
        batch: &Batch,
        select: Select,
        x: &RowBuffer,
        scale: &Memory,
        out: &mut RowBuffer,
    ) -> OpResult {
        let (norm, rows) = match select {
            Select::AllTokens => (Norm::Rms, batch.tokens.len()),
            Select::Outputs => (Norm::RmsOf(self.step.layout.outputs), batch.outputs.len()),
        };
        self.rows.norm(&self.stream, norm, rows, x, scale, out)
    }

    fn rms_norm_add(
        &self,
        rows: usize,
        x: &RowBuffer,
        scale: &Memory,
        out: &mut RowBuffer,
    ) -> OpResult {
        (self.rows).norm(&self.stream, Norm::RmsAdded, rows, x, scale, out)
    }

    fn layer_norm(
        &self,
        rows: usize,
        x: &mut RowBuffer,
        [scale, shift]: [&Memory; 2],
        out: &mut RowBuffer,
    ) -> OpResult {
        (self.rows).norm(&self.stream, Norm::Layer(shift), rows, x, scale, out)
    }

    fn project(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        bias: Option<&Memory>,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.multiply(rows, x, w, bias, Finish::Store, out)
    }

    fn project_add(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        bias: Option<&Memory>,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.multiply(rows, x, w, bias, Finish::Add, out)
    }

    fn project_activated(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        bias: Option<&Memory>,
        activation: Activation,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.multiply(rows, x, w, bias, Finish::Activate(activation), out)
    }

    fn project_gated(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.multiply(rows, x, w, None, Finish::Gate(self.config.activation), out)
    }

    fn project_gated_onto(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        sums: &mut RowBuffer,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.multiply(rows, x, w, None, Finish::Add, sums)?;
        let activation = self.config.activation;
        (self.products.finisher).gate(&self.stream, padded(rows), activation, sums, out)
    }

    fn attend(
        &self,
        _: &Batch,
        plan: &AttentionPlan<Memory>,
        qkv: &mut RowBuffer,
        cache: &mut Memory,
        out: &mut RowBuffer,
    ) -> OpResult {
        self.attend_by(Sight::Causal(plan), qkv, cache, out)
    }

    fn attend_within_spans(&self, _: &Batch, qkv: &mut RowBuffer, out: &mut RowBuffer) -> OpResult {
        let at_rest = || DeviceError::Failed("an encoder was run while at rest".into());
        let cache = self.span_cache.as_ref().ok_or_else(at_rest)?;
        self.attend_by(Sight::WholeSpan, qkv, cache, out)
    }

    fn process_logits(&mut self, batch: &Batch, logits: &mut RowBuffer) -> OpResult {
        self.sampler
            .process_logits(&self.stream, &batch.logit_edits, logits)
    }

    fn sample(&mut self, _: &Batch, logits: &RowBuffer, drawn: &mut [u32]) -> OpResult {
        if drawn.is_empty() {
            return Ok(());
        }
        (self.sampler).sample(&self.stream, self.step.layout.draws, logits, drawn)?;
        self.check_range(!drawn.contains(&NO_TOKEN))
    }

    fn pool(
        &mut self,
        batch: &Batch,
        pooling: Pooling,
        x: &RowBuffer,
        out: &mut RowBuffer,
        vectors: &mut [f32],
    ) -> OpResult {
        let (step, texts) = (&self.step.layout, batch.spans.len());
        self.rows.pool(&self.stream, step, texts, pooling, x, out)?;
        self.read_rows(out, 0, vectors)?;
        self.check_range(vectors.iter().all(|value| value.is_finite()))
    }

    fn read_rows(&self, floats: &RowBuffer, first_row: usize, values: &mut [f32]) -> OpResult {
        let offset_bytes = first_row * floats.format.row_bytes(floats.width);
        self.stream.download(&floats.memory, offset_bytes, values)
    }
}
