//! Adapters and blends of the seeded families, and what PEFT and transformers compute with them.

use serde_json::{Value, json};

use crate::{Dtype, Family, SeededAdapter};

/// The share of seed one in each blend with seed zero.
pub const ALPHA: f32 = 0.3;

pub const BLENDED: [Family; 3] = [Family::Qwen2, Family::Gemma3, Family::Phi3];

/// One for each of these families. Between them they have every option that changes an answer.
pub fn adapters() -> [(Family, SeededAdapter); 6] {
    let case = |family, ranks: &[_], options: Value| {
        (
            family,
            SeededAdapter::of(family).ranks(ranks).with(&options),
        )
    };
    let patterns = json!({r"layers\.1\.self_attn\..*": 6, "v_proj": 40, "proj": 1});
    [
        (Family::Llama3, SeededAdapter::of(Family::Llama3)),
        (
            Family::Phi3,
            SeededAdapter::of(Family::Phi3).dtype(Dtype::F16),
        ),
        (
            Family::Gemma3,
            SeededAdapter::of(Family::Gemma3).dtype(Dtype::Bf16),
        ),
        case(
            Family::Qwen2,
            &[("q_proj", 5), ("v_proj", 40), ("up_proj", 16)],
            json!({"alpha_pattern": patterns}),
        ),
        case(
            Family::Qwen3,
            &[("k_proj", 16), ("gate_proj", 4)],
            json!({"use_rslora": true, "lora_alpha": 6, "layers_to_transform": [1]}),
        ),
        case(Family::Gemma3Vision, &[("down_proj", 8)], json!({})),
    ]
}

/// What `tuned/make.py` got: a `prompt`, and the `logprobs` of each of its tokens but the first.
/// `kind` is "adapter" or "blend".
#[expect(clippy::missing_panics_doc, reason = "the file is built in")]
pub fn expected(kind: &str, family: Family) -> Value {
    let all: Value =
        serde_json::from_str(include_str!("../tuned/expected.json")).expect("it is JSON");
    json!({"prompt": all["prompt"], "logprobs": all[format!("{} {kind}", family.name())]})
}
