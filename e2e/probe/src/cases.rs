//! The seeded models and prompts behind `reference.json`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use warmset_engine::{Prompt, Request};
use warmset_test_models::{Dtype, SeededLlama, Shape};

const ANSWER_TOKENS: usize = 8;

/// Around the edges of a page, and enough of them to pass the streaming kernels' 16 rows.
const PROMPT_LENGTHS: [usize; 18] = [
    1, 12, 27, 33, 64, 150, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14,
];

pub struct Case {
    pub name: &'static str,
    pub model: SeededLlama,
    pub prompts: Vec<Vec<u32>>,
    /// Too large for emulation.
    pub large: bool,
    /// How far a log-probability may lie from transformers'. A GPU rounds activations to the
    /// weights' precision, and every device caches keys and values as F16.
    pub tolerance: f32,
}

impl Case {
    fn new(name: &'static str, model: SeededLlama, tolerance: f32) -> Self {
        let prompts = (0..)
            .zip(PROMPT_LENGTHS)
            .map(|(seed, length)| prompt(seed, length));
        Self {
            name,
            model,
            prompts: prompts.collect(),
            large: false,
            tolerance,
        }
    }

    pub fn requests(&self) -> Vec<Request> {
        let request = |prompt: &Vec<u32>| Request {
            top_logprobs: Some(2),
            ..fixed_length(prompt.clone(), ANSWER_TOKENS)
        };
        self.prompts.iter().map(request).collect()
    }
}

pub fn all() -> Vec<Case> {
    let wide_heads = Shape {
        heads: 4,
        kv_heads: 2,
        head_dim: 128,
        vocab: 301,
        tied: false,
        ..Shape::TINY
    };
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    let odd = Shape {
        hidden: 72,
        intermediate: 104,
        heads: 2,
        kv_heads: 2,
        head_dim: 20,
        ..wide_heads
    };
    let linear = json!({"rope_type": "linear", "factor": 2.0});
    let large = Shape {
        layers: 2,
        vocab: 32_001,
        head_dim: 128,
        heads: 16,
        kv_heads: 4,
        ..Shape::LLAMA_1B
    };
    let mut large = Case::new("large-bf16", SeededLlama::new(large), 0.1);
    large.large = true;
    large.prompts.extend([prompt(98, 700), prompt(99, 2500)]);
    vec![
        Case::new("tied-bf16", SeededLlama::tiny(), 0.1),
        Case::new(
            "sharded-f16-llama3-rope",
            SeededLlama::new(wide_heads)
                .dtype(Dtype::F16)
                .shards(3)
                .rope_scaling(llama3),
            0.02,
        ),
        Case::new(
            "odd-sizes-f32-linear-rope",
            SeededLlama::new(odd).dtype(Dtype::F32).rope_scaling(linear),
            0.02,
        ),
        large,
    ]
}

/// Tokens below 256, which every seeded model has.
pub fn prompt(seed: u32, length: usize) -> Vec<u32> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(seed.wrapping_mul(0x9e37_79b9)), next);
    states.take(length).map(|state| state >> 24).collect()
}

/// Asks for exactly `tokens` likeliest tokens.
pub fn fixed_length(prompt: Vec<u32>, tokens: usize) -> Request {
    Request {
        max_tokens: Some(tokens),
        ignore_eos: true,
        ..Request::greedy(Prompt::Tokens(prompt))
    }
}

pub fn write_all(folder: &Path) -> Result<()> {
    for case in all() {
        let folder = folder.join(case.name);
        case.model.write(&folder)?;
        let prompts = json!({"prompts": case.prompts, "answer_tokens": ANSWER_TOKENS});
        fs::write(folder.join("prompts.json"), prompts.to_string())?;
    }
    Ok(())
}
