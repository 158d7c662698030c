//! The memory that a model needs, from its config and headers alone.

use std::collections::{BTreeMap, BTreeSet};

use super::config::Config;
use super::layout::{Layout, Place, Stack};
use super::shards::{self, Header};
use super::{Costs, Quantization, buffers};
use crate::LoadError;
use crate::allowance::Room;
use crate::format::{Format, Shape};
use crate::gguf::{Description, GgufHeader};
use crate::schedule::PAGE_TOKENS;

/// The KV cache stops at this many tokens, unless one sequence can be longer.
const KV_TOKENS_WANTED: u64 = 256 * 1024;

/// What a tokenizer takes while it is built, for each byte of its file.
const TOKENIZER_GROWTH: u64 = 16;

/// All that decides a model's need for memory.
#[derive(Debug, Clone)]
pub struct Outline {
    pub(crate) config: Config,
    pub(crate) layout: Layout,
    /// The sizes of every tensor in the files, read or not.
    pub(crate) tensors: BTreeMap<String, Vec<usize>>,
    file_bytes: u64,
    tokenizer_bytes: u64,
}

impl From<Description> for Outline {
    fn from(gguf: Description) -> Self {
        Self {
            config: gguf.config,
            layout: gguf.layout,
            tensors: gguf.tensors,
            file_bytes: gguf.file_bytes,
            tokenizer_bytes: gguf.tokenizer_bytes,
        }
    }
}

impl Outline {
    /// For a model whose files are elsewhere. `headers` has one for each weight file.
    pub fn of_safetensors(
        config_json: &[u8],
        headers: &[Header],
        tokenizer_bytes: u64,
    ) -> Result<Self, LoadError> {
        Self::of_shards(Config::parse(config_json)?, headers, tokenizer_bytes)
    }

    /// Likewise.
    pub fn of_gguf(header: &GgufHeader) -> Result<Self, LoadError> {
        header.describe().map(Self::from)
    }

    pub(super) fn of_shards(
        config: Config,
        headers: &[Header],
        tokenizer_bytes: u64,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            layout: shards::layout(&config, headers)?,
            config,
            tensors: headers.iter().flat_map(Header::sizes).collect(),
            file_bytes: (headers.iter().map(Header::file_bytes)).fold(0, u64::saturating_add),
            tokenizer_bytes,
        })
    }

    /// The query heads and the key and value heads of each layer.
    pub fn heads(&self) -> [usize; 2] {
        [self.config.heads.query, self.config.heads.kv]
    }

    /// Whether the model makes embeddings, and no text.
    pub fn is_encoder(&self) -> bool {
        self.config.encoder().is_some()
    }

    /// Completes [`Self::of_safetensors`] for an encoder, whose longest text is set in other files.
    /// `read` gives one of [`warmset_inference::files::SUPPORT_FILES`], if the model has it.
    pub fn with_modules<E: From<LoadError>>(
        mut self,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<Self, E> {
        self.config.read_modules(read).map(|()| self)
    }

    /// The model as it will be once it is loaded with this quantization.
    pub fn quantized(mut self, quantization: Option<Quantization>) -> Result<Self, LoadError> {
        if let Some(quantization) = quantization {
            quantization.apply(&mut self.layout)?;
        }
        Ok(self)
    }

    /// The names of the formats that its matrices are loaded in.
    pub fn format_names(&self) -> Vec<&'static str> {
        self.formats().into_iter().map(Format::name).collect()
    }

    /// What quantising takes off the size of the files.
    fn saved_bytes(&self) -> u64 {
        let saved = |place: &Place| place.stored_bytes() - place.shape.bytes() as u64;
        self.layout.matrices().map(saved).sum()
    }

    /// Every format that a back end will be given a matrix in.
    pub(crate) fn formats(&self) -> BTreeSet<Format> {
        self.layout.formats()
    }

    fn weight_bytes(&self, costs: &Costs) -> usize {
        let matrices = self
            .layout
            .matrices
            .iter()
            .map(|Stack { parts, is_gated }| {
                let shapes: Vec<Shape> = parts.iter().map(|part| part.shape).collect();
                if *is_gated {
                    (costs.gated_matrix_bytes)(shapes[0])
                } else {
                    (costs.matrix_bytes)(&shapes)
                }
            });
        let vectors = (self.layout.vectors.iter())
            .map(|vector| (costs.taken)(vector.values() * size_of::<f32>()));
        matrices.chain(vectors).sum()
    }

    pub(crate) fn footprint(&self, costs: &Costs) -> Footprint {
        let Config {
            hidden,
            vocab,
            max_positions,
            ..
        } = self.config;
        let weights = self.weight_bytes(costs);
        let kv_bytes_per_token = (self.config.caches() * costs.page_bytes / PAGE_TOKENS) as u64;
        let usual_kv_tokens = costs.usual_kv_bytes.checked_div(kv_bytes_per_token);
        let if_on_host = |bytes: u64| if costs.builds_on_host { bytes } else { 0 };
        Footprint {
            weight_bytes: (weights + costs.step_bytes) as u64,
            workspace_bytes: buffers::bytes(&self.config, costs) as u64,
            scratch_bytes: costs.scratch_bytes as u64,
            kv_bytes_per_token,
            max_context_length: max_positions.min(costs.max_kv_tokens) as u64,
            host_file_bytes: if_on_host(self.file_bytes.saturating_sub(self.saved_bytes())),
            host_weight_bytes: if_on_host(weights as u64),
            host_embedding_bytes: if_on_host((vocab * hidden * size_of::<f32>()) as u64),
            host_tokenizer_bytes: self.tokenizer_bytes.saturating_mul(TOKENIZER_GROWTH),
            host_buffer_bytes: costs.host_bytes as u64,
            usual_kv_tokens: usual_kv_tokens.unwrap_or(0).min(KV_TOKENS_WANTED),
            max_sequences: costs.limits.sequences as u64,
            is_quantized_on_load: self.saved_bytes() > 0,
        }
    }
}

/// What a model needs on a device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weight_bytes: u64,
    /// The buffers of the largest step.
    pub workspace_bytes: u64,
    /// What kernels keep for each of a GPU's multiprocessors.
    pub scratch_bytes: u64,
    /// Zero for an encoder, which has no KV cache.
    pub kv_bytes_per_token: u64,
    /// The model's own limit, in tokens.
    pub max_context_length: u64,
    /// The weight files, as they would be in its quantization, if the model is built in host memory.
    pub host_file_bytes: u64,
    /// The weights as they are held, likewise. Packed for speed, they can be larger than the files.
    pub host_weight_bytes: u64,
    /// The token embedding as `f32`, likewise.
    pub host_embedding_bytes: u64,
    pub host_tokenizer_bytes: u64,
    /// Host memory that is needed only while the model is loading or running.
    pub host_buffer_bytes: u64,
    /// What the KV cache stops at, unless one context is longer.
    pub usual_kv_tokens: u64,
    pub max_sequences: u64,
    pub is_quantized_on_load: bool,
}

impl Footprint {
    /// The room to run in with this context, where memory holds a KV cache of `most_kv_tokens`.
    pub fn room(&self, context_length: u64, most_kv_tokens: u64) -> Room {
        let page = PAGE_TOKENS as u64;
        let sequence = context_length.next_multiple_of(page);
        let useful = (self.usual_kv_tokens.max(sequence)).min(sequence * self.max_sequences);
        Room {
            context_length,
            kv_tokens: (useful.min(most_kv_tokens) / page * page).max(context_length),
        }
    }
}
