//! A model's shape and options, wherever they were read from.

use serde::Deserialize;

use super::family::Family;
use super::rope::{self, Rope};
use crate::LoadError;

/// A model's shape and options, checked.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Config {
    pub family: Family,
    pub hidden: usize,
    pub intermediate: usize,
    pub vocab: usize,
    pub heads: Heads,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    /// A decoder's is [`Activation::Silu`] or [`Activation::GeluTanh`].
    pub activation: Activation,
    pub embedding_scale: f32,
    /// At most two. An encoder has none.
    pub ropes: Vec<Rope>,
    pub layers: Vec<LayerConfig>,
    pub role: Role,
}

/// What only one kind of model has.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Role {
    Decoder(DecoderConfig),
    Encoder(EncoderConfig),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct DecoderConfig {
    pub tied_embeddings: bool,
    pub end_tokens: Vec<u32>,
    /// What queries are multiplied by, besides [`Heads::score_scale`].
    pub query_scale: f32,
    /// What is added to the stored scale of each norm.
    pub norm_offset: f32,
    /// A sequence with more tokens than this takes [`Rope::long_frequencies`].
    pub short_context: Option<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct EncoderConfig {
    /// The rows of the stored table of positions, and the one that a text starts at.
    pub position_rows: usize,
    pub first_position_row: usize,
    pub token_types: usize,
    pub pooling: Pooling,
    /// Whether an embedding is scaled to length one.
    pub normalizes: bool,
    pub lowercases: bool,
    /// What is put before each text.
    pub prompt: String,
    /// Whether the prompt's tokens count in an embedding.
    pub pools_prompt: bool,
    /// How many of an embedding's first numbers are kept, unless a request says.
    pub dimensions: usize,
    pub tokenizer: TokenizerOptions,
}

/// What an encoder's `tokenizer_config.json` changes in its `tokenizer.json`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct TokenizerOptions {
    pub lowercase: Option<bool>,
    pub strip_accents: Option<bool>,
    pub split_chinese: Option<bool>,
    pub add_prefix_space: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LayerConfig {
    /// A token sees only the last so many keys, its own among them.
    pub window: Option<usize>,
    /// Which of [`Config::ropes`] it takes.
    pub rope: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activation {
    Identity,
    Silu,
    /// `x/2 × (1 + erf(x/√2))`
    Gelu,
    /// `x/2 × (1 + tanh(√(2/π) × (x + 0.044715 x³)))`
    GeluTanh,
}

impl Activation {
    /// From its name in transformers.
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "silu" | "swish" => Some(Self::Silu),
            "gelu" => Some(Self::Gelu),
            "gelu_pytorch_tanh" | "gelu_new" => Some(Self::GeluTanh),
            _ => None,
        }
    }
}

/// How an encoder's tokens become one embedding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pooling {
    Mean,
    First,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    pub(crate) const MAX_QUERY: usize = 1 << 9;
    pub(crate) const MAX_DIM: usize = 256;

    pub(crate) fn checked(self, file: &str) -> Result<Self, LoadError> {
        let Self { query, kv, dim } = self;
        if query.is_multiple_of(kv) && dim.is_multiple_of(2) {
            return Ok(self);
        }
        let problem = format!(
            "{query} attention heads must be a multiple of {kv} key-value heads, and the head size \
             {dim} must be even"
        );
        Err(LoadError::corrupt(file, problem))
    }

    /// Query heads that share one key and value head.
    pub(crate) fn group(self) -> usize {
        self.query / self.kv
    }

    pub(crate) fn query_width(self) -> usize {
        self.query * self.dim
    }

    pub(crate) fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    pub(crate) fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    pub(crate) fn score_scale(self) -> f32 {
        (self.dim as f32).sqrt().recip()
    }
}

/// `eos_token_id`, which is one token or a list.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TokenIds {
    pub(crate) fn into_vec(self) -> Vec<u32> {
        match self {
            Self::One(id) => vec![id],
            Self::Many(ids) => ids,
        }
    }
}

impl Config {
    pub(crate) const MAX_LAYERS: usize = 1 << 10;
    pub(crate) const MAX_HIDDEN: usize = 1 << 16;
    pub(crate) const MAX_INTERMEDIATE: usize = 1 << 18;
    pub(crate) const MAX_VOCAB: usize = 1 << 20;
    pub(crate) const MAX_POSITIONS: usize = rope::MAX_POSITIONS;

    pub(crate) fn short_context(&self) -> Option<usize> {
        self.decoder()?.short_context
    }

    pub(crate) fn encoder(&self) -> Option<&EncoderConfig> {
        match &self.role {
            Role::Encoder(encoder) => Some(encoder),
            Role::Decoder(_) => None,
        }
    }

    pub(crate) fn decoder(&self) -> Option<&DecoderConfig> {
        match &self.role {
            Role::Decoder(decoder) => Some(decoder),
            Role::Encoder(_) => None,
        }
    }

    /// How many KV caches it runs with. An encoder takes each text whole, and needs none.
    pub(crate) fn caches(&self) -> usize {
        self.encoder().map_or(self.layers.len(), |_| 0)
    }
}
