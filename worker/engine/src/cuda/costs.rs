//! What a model will take of a GPU, before any of it is there.
//!
//! The workspace of `cuBLASLt` and the slices for dequantization count as part of the CUDA context.

use std::collections::BTreeSet;

use super::attention::{Attention, page_bytes, span_cache_bytes};
use super::formats::{Formats, packed_bytes};
use super::memory::Memory;
use super::products::ScratchBytes;
use super::sampler::Sampler;
use super::step::StepData;
use super::{Cuda, Gpu, MAX_KV_PAGES, graphs, weights};
use crate::backend::Backend;
use crate::format::{Format, Shape};
use crate::model::Costs;
use crate::model::config::Config;
use crate::schedule::PAGE_TOKENS;

/// What cuBLASLt is allowed on the host, for the kernels that it unpacks and for its caches.
const CUBLAS_HOST_BYTES: usize = 256 << 20;

impl Cuda {
    pub(crate) fn costs(gpu: &Gpu, config: &Config, stored: &BTreeSet<Format>) -> Costs {
        let (formats, limits) = (Formats::of_model(config, stored), Self::limits(config));
        let (precision, taken) = (formats.precision, Memory::taken_bytes);
        let held_bytes = {
            let formats = formats.clone();
            move |part: Shape| packed_bytes(formats.held(part))
        };
        let gate_bytes = held_bytes.clone();
        let rows_bytes = move |rows: usize, width| taken(rows * precision.row_bytes(width));
        let products = ScratchBytes::new(gpu, config, &formats, limits.tokens).each();
        let scratch = products.into_iter().chain([
            Attention::partials_bytes(gpu, config.heads),
            span_cache_bytes(config, limits),
        ]);
        let step = [
            StepData::bytes(limits, config.heads, config.max_positions),
            Sampler::bytes(config, limits),
        ];
        Costs {
            limits,
            matrix_bytes: Box::new(move |parts| {
                taken(parts.iter().map(|&part| held_bytes(part)).sum())
            }),
            gated_matrix_bytes: Box::new(move |gate| taken(2 * gate_bytes(gate))),
            adapter_matrix_bytes: Box::new(rows_bytes),
            floats_bytes: |rows, width| Memory::taken_bytes(rows * width * size_of::<f32>()),
            operand_bytes: Box::new(rows_bytes),
            taken,
            page_bytes: page_bytes(config.heads),
            usual_kv_bytes: u64::MAX,
            max_kv_tokens: MAX_KV_PAGES * PAGE_TOKENS,
            step_bytes: step.into_iter().map(taken).sum(),
            scratch_bytes: scratch.filter(|&bytes| bytes > 0).map(taken).sum(),
            builds_on_host: false,
            host_bytes: weights::STAGING_BYTES
                + graphs::HOST_BYTES
                + gpu.cublas.as_ref().map_or(0, |_| CUBLAS_HOST_BYTES),
        }
    }
}
