//! The CUDA back end. The driver is loaded at run time, and nothing else of CUDA is needed.
//!
//! Weights stay in their stored format, and what is multiplied by them is rounded to it, or to 16
//! bits if they are quantised. Sums and the residual stream are `f32`. A value that overflows F16
//! fails its step. The kernels are in `kernels/`.

#![expect(unsafe_code, reason = "calls into the CUDA driver")]

mod args;
mod attention;
mod backend;
mod costs;
mod cublas;
mod error;
mod finisher;
mod formats;
mod gpu;
mod graphs;
mod matmul;
mod memory;
mod paths;
mod products;
mod rows;
mod sampler;
mod self_test;
mod step;
mod stream;
mod weights;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use gpu::DeviceMemory;
pub(crate) use gpu::{Gpu, uuids};
pub use paths::{FastPath, PathOff};

use self::attention::{Attention, Sight};
use self::formats::{Formats, packed_bytes};
use self::graphs::Graphs;
use self::matmul::{Finish, Product};
use self::memory::Memory;
use self::products::Products;
use self::rows::{RowBuffer, Rows};
use self::sampler::Sampler;
use self::step::{StepData, padded};
use self::stream::Stream;
use self::weights::Weights;
use crate::backend::{Backend, OpResult};
use crate::format::{Format, Shape};
use crate::model::config::Config;
use crate::{DeviceError, LoadError};

const MAX_KV_PAGES: usize = 1 << 16;
const MAX_WIDTH: usize = weights::PIECE_BYTES / size_of::<f32>();

pub(crate) struct Matrix {
    home: Home,
    /// Each below the one before. Neighbours differ in format.
    parts: Vec<Shape>,
}

enum Home {
    /// Its number among the model's weights, which move when they are parked.
    Weights(usize),
    Adapter(Memory),
}

pub(crate) struct Cuda {
    gpu: Arc<Gpu>,
    stream: Stream,
    config: Config,
    formats: Formats,
    rows: Rows,
    products: Products,
    attention: Attention,
    /// An encoder's keys and values, while it is awake.
    span_cache: Option<Memory>,
    sampler: Sampler,
    step: StepData,
    graphs: Graphs,
    weights: Weights,
    bytes_ever_allocated: usize,
}

impl Cuda {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        config: &Config,
        stored: &BTreeSet<Format>,
    ) -> Result<Self, LoadError> {
        let (formats, heads) = (Formats::of_model(config, stored), config.heads);
        let widths = [config.hidden, config.intermediate, heads.query_width()];
        let is_odd = |width: &usize| !width.is_multiple_of(8) || *width > MAX_WIDTH;
        if let Some(width) = widths.into_iter().find(is_odd) {
            return Err(LoadError::Unsupported(format!(
                "the model has a layer {width} wide, and a GPU needs multiples of 8 up to \
                 {MAX_WIDTH}; run it on the CPU"
            )));
        }
        self_test::run(gpu, &formats, heads.dim)?;
        let (stream, limits) = (Stream::new(gpu)?, Self::limits(config));
        let (ropes, epsilon) = (&config.ropes, config.norm_epsilon);
        let attention = Attention::new(gpu, &stream, heads, ropes, epsilon, formats.precision)?;
        let step = StepData::new(gpu, limits, heads, config.max_positions)?;
        let sampler_bytes = Sampler::bytes(config, limits);
        Ok(Self {
            gpu: Arc::clone(gpu),
            stream,
            config: config.clone(),
            rows: Rows::new(gpu, config)?,
            products: Products::new(gpu, &formats)?,
            formats,
            bytes_ever_allocated: attention.allocated_bytes() + step.memory.bytes + sampler_bytes,
            attention,
            span_cache: None,
            sampler: Sampler::new(gpu, sampler_bytes)?,
            step,
            graphs: Graphs::default(),
            weights: Weights::new(gpu),
        })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Memory, DeviceError> {
        Memory::new(&self.gpu, bytes).inspect(|_| self.bytes_ever_allocated += bytes)
    }

    /// Attention multiplies the unused end of a page by zero, so it must hold numbers.
    fn cache(&mut self, bytes: usize) -> Result<Memory, DeviceError> {
        let memory = self.allocate(bytes)?;
        self.stream.zero(&memory).map(|()| memory)
    }

    fn free_scratch(&mut self) {
        self.products.free_scratch();
        self.span_cache = None;
    }

    fn buffer(
        &mut self,
        rows: usize,
        width: usize,
        format: Format,
    ) -> Result<RowBuffer, DeviceError> {
        Ok(RowBuffer {
            memory: self.allocate(padded(rows) * format.row_bytes(width))?,
            width,
            format,
        })
    }

    fn memory<'a>(&'a self, matrix: &'a Matrix) -> &'a Memory {
        match &matrix.home {
            Home::Weights(number) => self.weights.memory(*number),
            Home::Adapter(memory) => memory,
        }
    }

    fn multiply(
        &self,
        rows: usize,
        x: &RowBuffer,
        w: &Matrix,
        bias: Option<&Memory>,
        finish: Finish,
        out: &RowBuffer,
    ) -> OpResult {
        let (mut weights, mut first_output) = (self.memory(w).address, 0);
        for &part in &w.parts {
            let product = Product {
                x: x.memory.address,
                w: weights,
                bias: bias.map(|bias| bias.address),
                out: out.memory.address,
                rows: padded(rows),
                inputs: part.columns,
                outputs: part.rows,
                stride: out.width,
                finish,
                format: part.format,
                precision: self.formats.precision,
            };
            (self.products).launch(&self.stream, &product.moved_by(first_output))?;
            weights += packed_bytes(part) as u64;
            first_output += part.rows;
        }
        Ok(())
    }

    /// Fails if a value did not fit its format in this step, or in one that gave no result.
    fn check_range(&self, results_are_numbers: bool) -> OpResult {
        let [cache_overflowed, met_no_number] = self.attention.take_faults(&self.stream)?;
        if cache_overflowed {
            Err(DeviceError::CacheOverflow)
        } else if results_are_numbers && !met_no_number {
            Ok(())
        } else if self.formats.precision == Format::F16 {
            Err(DeviceError::ActivationOverflow)
        } else {
            Err(DeviceError::NotANumber)
        }
    }

    fn attend_by(
        &self,
        sight: Sight,
        qkv: &RowBuffer,
        cache: &Memory,
        out: &RowBuffer,
    ) -> OpResult {
        let on_tensor_cores = self.gpu.paths.is_on(FastPath::TensorAttention);
        let (step, memories) = (&self.step.layout, [&qkv.memory, cache, &out.memory]);
        (self.attention).launch(&self.stream, step, sight, on_tensor_cores, memories)
    }
}
