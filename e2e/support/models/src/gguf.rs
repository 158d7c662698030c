//! GGUF files that llama.cpp's tools made of seeded models, and what those tools read in them.
//!
//! `gguf/make.py` makes them again.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Family, SeededLlama, SeededModel, Shape, tokenizer};

/// The model behind `every-type.gguf`, which has a matrix of each supported type.
pub fn wide() -> SeededLlama {
    SeededLlama::new(wide_shape(false)).rope_scaling(json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }))
}

/// The model behind `bf16.gguf`.
pub fn narrow() -> SeededLlama {
    let shape = Shape {
        layers: 1,
        hidden: 64,
        ..wide_shape(true)
    };
    SeededLlama::new(shape).rope_scaling(json!({"rope_type": "linear", "factor": 2.0}))
}

/// Each model that the tools were given, by name.
pub fn models() -> [(&'static str, SeededLlama); 3] {
    let tied = SeededLlama::new(wide_shape(true));
    [("wide", wide()), ("tied", tied), ("narrow", narrow())]
}

/// The models behind `qwen2.gguf` and the like, by name. They keep the options that GGUF has.
pub fn families() -> [(&'static str, SeededModel); 3] {
    let small = json!({
        "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "max_position_embeddings": 512,
    });
    let gemma = json!({
        "num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    });
    [
        (Family::Qwen2, json!({"use_sliding_window": false})),
        (Family::Qwen3, json!({"rope_scaling": null})),
        (Family::Gemma3, gemma),
    ]
    .map(|(family, own)| (family.name(), family.seeded(0).with(&small).with(&own)))
}

/// Only what reads the hidden state is wide enough for the K types.
fn wide_shape(tied: bool) -> Shape {
    Shape {
        hidden: 256,
        intermediate: 32,
        heads: 4,
        kv_heads: 2,
        head_dim: 16,
        // llama.cpp insists on a merge, and the last token is for that.
        vocab: tokenizer::TOKENS + 1,
        tied,
        ..Shape::TINY
    }
}

/// One of the files in `gguf/`.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("gguf")
        .join(name)
}

/// The parts that `llama-gguf-split` made of `qwen2.gguf`.
pub const PARTS: [&str; 3] = [
    "qwen2-00001-of-00003.gguf",
    "qwen2-00002-of-00003.gguf",
    "qwen2-00003-of-00003.gguf",
];

/// What llama.cpp and its Python package gave.
///
/// # Panics
/// If `gguf/expected.json` is not JSON.
pub fn expected() -> Value {
    serde_json::from_str(include_str!("../gguf/expected.json")).expect("make.py writes JSON")
}
