//! Seeded models for tests and benchmarks, saved as transformers would save them.

mod adapter;
mod family;
pub mod gguf;
mod tokenizer;
pub mod tuned;
mod weights;

use std::path::Path;
use std::{fs, io};

pub use adapter::SeededAdapter;
pub use family::{Family, SeededModel};
use serde_json::{Value, json};
pub use weights::Dtype;

/// A model's sizes, under transformers' names.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub context: usize,
    pub tied: bool,
}

impl Shape {
    /// Small enough for emulated CUDA, with sizes that the tensor kernels take.
    pub const TINY: Self = Self {
        layers: 2,
        hidden: 192,
        intermediate: 256,
        heads: 3,
        kv_heads: 1,
        head_dim: 64,
        vocab: tokenizer::TOKENS,
        context: 512,
        tied: true,
    };

    /// Llama-3.2-1B's.
    pub const LLAMA_1B: Self = Self {
        layers: 16,
        hidden: 2048,
        intermediate: 8192,
        heads: 32,
        kv_heads: 8,
        head_dim: 64,
        vocab: 128_256,
        context: 131_072,
        tied: true,
    };

    /// Llama-3.1-8B's.
    pub const LLAMA_8B: Self = Self {
        layers: 32,
        hidden: 4096,
        intermediate: 14_336,
        head_dim: 128,
        tied: false,
        ..Self::LLAMA_1B
    };
}

/// A model with random weights. The same settings give the same bytes on every machine.
#[derive(Debug, Clone)]
#[must_use]
pub struct SeededLlama {
    shape: Shape,
    dtype: Dtype,
    shards: usize,
    seed: u64,
    rope_scaling: Value,
}

impl SeededLlama {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            dtype: Dtype::Bf16,
            shards: 1,
            seed: 0,
            rope_scaling: Value::Null,
        }
    }

    pub fn tiny() -> Self {
        Self::new(Shape::TINY)
    }

    pub fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    pub fn shards(self, shards: usize) -> Self {
        Self { shards, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn rope_scaling(self, rope_scaling: Value) -> Self {
        Self {
            rope_scaling,
            ..self
        }
    }

    /// Writes the config, a tokenizer with a token for each byte, a chat template and the weights.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        for (name, content) in [
            ("config.json", self.config()),
            ("tokenizer.json", tokenizer::tokenizer()),
            ("tokenizer_config.json", tokenizer::config()),
        ] {
            fs::write(folder.join(name), format!("{content:#}"))?;
        }
        weights::write(self, folder)
    }

    fn config(&self) -> Value {
        let shape = self.shape;
        json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.intermediate,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "vocab_size": shape.vocab,
            "max_position_embeddings": shape.context,
            "tie_word_embeddings": shape.tied,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10_000.0,
            "rope_scaling": self.rope_scaling,
            "bos_token_id": tokenizer::START,
            "eos_token_id": tokenizer::END,
        })
    }
}
