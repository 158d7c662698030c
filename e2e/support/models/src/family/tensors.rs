//! Each family's tensors. `families/make.py` checks their names against transformers' own.

use serde_json::Value;

use super::{Family, SeededModel};
use crate::weights::Tensors;

pub(super) fn of(model: &SeededModel) -> Tensors {
    let (family, config) = (model.family, &model.config);
    let mut tensors = Tensors::new(model.seed, model.dtype).coarse();
    let (config, prefix) = match family {
        Family::Gemma3Vision => (&config["text_config"], "language_model."),
        Family::XlmRoberta => (config, "roberta."),
        _ => (config, ""),
    };
    let (name_end, factor) = model.scaled;
    let mut add = |name: &str, shape: &[usize], gain: f32| {
        let factor = if name.ends_with(name_end) {
            factor
        } else {
            1.0
        };
        tensors.add(format!("{prefix}{name}"), shape, gain * factor);
    };
    if Family::ENCODERS.contains(&family) {
        encoder(config, &mut add);
    } else {
        decoder(family, config, &mut add);
    }
    tensors
}

type Add<'a> = &'a mut dyn FnMut(&str, &[usize], f32);

fn optional_size(config: &Value, field: &str) -> Option<usize> {
    config[field].as_u64().and_then(|size| size.try_into().ok())
}

fn size(config: &Value, field: &str) -> usize {
    optional_size(config, field).expect("the fixtures state every size")
}

fn decoder(family: Family, config: &Value, add: Add) {
    let size = |field| size(config, field);
    let (hidden, inner) = (size("hidden_size"), size("intermediate_size"));
    let heads = size("num_attention_heads");
    let dim = optional_size(config, "head_dim").unwrap_or(hidden / heads);
    let (queries, keys) = (heads * dim, size("num_key_value_heads") * dim);
    let is_gemma = matches!(family, Family::Gemma3 | Family::Gemma3Vision);
    // Gemma stores a norm's scale less one.
    let norm = if is_gemma { 0.0 } else { 1.0 };

    let mut parts = vec![
        ("input_layernorm.weight", vec![hidden], norm),
        ("self_attn.o_proj.weight", vec![hidden, queries], 1.0),
        ("post_attention_layernorm.weight", vec![hidden], norm),
        ("mlp.down_proj.weight", vec![hidden, inner], 1.5),
    ];
    if family == Family::Phi3 {
        let outputs = queries + 2 * keys;
        parts.push(("self_attn.qkv_proj.weight", vec![outputs, hidden], 1.2));
        parts.push(("mlp.gate_up_proj.weight", vec![2 * inner, hidden], 1.0));
    } else {
        parts.extend([
            ("self_attn.q_proj.weight", vec![queries, hidden], 1.5),
            ("self_attn.k_proj.weight", vec![keys, hidden], 1.0),
            ("self_attn.v_proj.weight", vec![keys, hidden], 1.0),
            ("mlp.gate_proj.weight", vec![inner, hidden], 1.0),
            ("mlp.up_proj.weight", vec![inner, hidden], 1.0),
        ]);
    }
    if family == Family::Qwen2 {
        parts.push(("self_attn.q_proj.bias", vec![queries], 0.3));
        parts.push(("self_attn.k_proj.bias", vec![keys], -0.3));
        parts.push(("self_attn.v_proj.bias", vec![keys], 0.0));
    }
    if is_gemma || family == Family::Qwen3 {
        parts.push(("self_attn.q_norm.weight", vec![dim], norm + 0.5));
        parts.push(("self_attn.k_norm.weight", vec![dim], norm));
    }
    if is_gemma {
        parts.push(("pre_feedforward_layernorm.weight", vec![hidden], norm));
        parts.push(("post_feedforward_layernorm.weight", vec![hidden], norm));
    }

    let (table, gain) = (
        [size("vocab_size"), hidden],
        if is_gemma { 1.0 } else { 2.5 },
    );
    add("model.embed_tokens.weight", &table, gain);
    for layer in 0..size("num_hidden_layers") {
        for (part, shape, gain) in &parts {
            add(&format!("model.layers.{layer}.{part}"), shape, *gain);
        }
    }
    add("model.norm.weight", &[hidden], norm);
    if config["tie_word_embeddings"] == false {
        add("lm_head.weight", &table, gain);
    }
}

fn encoder(config: &Value, add: Add) {
    let size = |field| size(config, field);
    let (hidden, inner) = (size("hidden_size"), size("intermediate_size"));
    for (table, rows, gain) in [
        ("word", "vocab_size", 2.0),
        ("position", "max_position_embeddings", 1.0),
        ("token_type", "type_vocab_size", 0.5),
    ] {
        let name = format!("embeddings.{table}_embeddings.weight");
        add(&name, &[size(rows), hidden], gain);
    }
    let mut module = |name: &str, shape: &[usize], gain| {
        add(&format!("{name}.weight"), shape, gain);
        add(&format!("{name}.bias"), &shape[..1], 0.0);
    };
    module("embeddings.LayerNorm", &[hidden], 1.0);
    for layer in 0..size("num_hidden_layers") {
        for (part, shape, gain) in [
            ("attention.self.query", [hidden, hidden].as_slice(), 2.0),
            ("attention.self.key", &[hidden, hidden], 1.0),
            ("attention.self.value", &[hidden, hidden], 1.0),
            ("attention.output.dense", &[hidden, hidden], 1.0),
            ("attention.output.LayerNorm", &[hidden], 1.0),
            ("intermediate.dense", &[inner, hidden], 1.5),
            ("output.dense", &[hidden, inner], 1.0),
            ("output.LayerNorm", &[hidden], 1.0),
        ] {
            module(&format!("encoder.layer.{layer}.{part}"), shape, gain);
        }
    }
}
