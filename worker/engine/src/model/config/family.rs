//! The architectures that the engine runs, and what sets each apart.

use serde_json::{Value, json};
use warmset_inference::excerpt;

use super::fields::Fields;
use crate::LoadError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma3,
    Phi3,
    Bert,
    /// XLM-RoBERTa too: they differ only in their tokenizers.
    Roberta,
}

/// Each family's `architectures` and `model_type`s.
const NAMES: [(Family, &[&str]); 8] = [
    (Family::Llama, &["LlamaForCausalLM", "llama"]),
    (Family::Mistral, &["MistralForCausalLM", "mistral"]),
    (Family::Qwen2, &["Qwen2ForCausalLM", "qwen2"]),
    (Family::Qwen3, &["Qwen3ForCausalLM", "qwen3"]),
    (
        Family::Gemma3,
        &[
            "Gemma3ForCausalLM",
            "Gemma3ForConditionalGeneration",
            "gemma3_text",
            "gemma3",
        ],
    ),
    (Family::Phi3, &["Phi3ForCausalLM", "phi3"]),
    (Family::Bert, &["BertModel", "BertForMaskedLM", "bert"]),
    (
        Family::Roberta,
        &[
            "XLMRobertaModel",
            "XLMRobertaForMaskedLM",
            "RobertaModel",
            "RobertaForMaskedLM",
            "xlm-roberta",
            "roberta",
        ],
    ),
];

impl Family {
    pub(super) fn of(config: &Fields) -> Result<Self, LoadError> {
        let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let name = (architectures.into_iter().next())
            .or(config.get("model_type")?)
            .ok_or_else(|| config.corrupt("it names no architecture"))?;
        let known = NAMES
            .iter()
            .find(|(_, names)| names.iter().any(|known| known.eq_ignore_ascii_case(&name)));
        known.map(|&(family, _)| family).ok_or_else(|| {
            LoadError::Unsupported(format!(
                "the architecture {:?} is not supported by the built-in engine; choose one of {} \
                 (see docs/engine.md), or run it in an external runtime (see docs/runtimes.md)",
                excerpt(&name),
                NAMES.map(|(_, names)| names[0]).join(", ")
            ))
        })
    }

    pub(crate) fn is_encoder(self) -> bool {
        matches!(self, Self::Bert | Self::Roberta)
    }

    /// What transformers assumes of the fields that a `config.json` leaves out.
    pub(super) fn defaults(self) -> Value {
        match self {
            Self::Llama => json!({"max_position_embeddings": 2048}),
            Self::Mistral => json!({
                "max_position_embeddings": 131_072, "num_key_value_heads": 8,
                "sliding_window": 4096,
            }),
            Self::Qwen2 => json!({
                "max_position_embeddings": 32_768, "num_key_value_heads": 32,
                "sliding_window": 4096, "max_window_layers": 28,
            }),
            Self::Qwen3 => json!({
                "max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128,
                "sliding_window": 4096, "max_window_layers": 28,
            }),
            // The larger models state only what differs from these.
            Self::Gemma3 => json!({
                "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
                "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
                "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
                "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 4096,
                "sliding_window_pattern": 6,
            }),
            Self::Phi3 => json!({
                "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                "rms_norm_eps": 1e-5,
            }),
            Self::Bert | Self::Roberta => json!({
                "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
                "hidden_act": "gelu", "pad_token_id": 1,
            }),
        }
    }

    /// The names that a tensor or module may be saved under, given its usual one. A checkpoint of a
    /// model with more parts, or from an older transformers, has others.
    pub(crate) fn spellings(self, usual: &str) -> Vec<String> {
        let mut names = vec![usual.to_owned()];
        match self {
            Self::Gemma3 => names.extend([
                format!("language_model.{usual}"),
                usual.replacen("model.", "model.language_model.", 1),
            ]),
            Self::Bert | Self::Roberta => {
                let old = usual.replace("Norm.weight", "Norm.gamma");
                let old = old.replace("Norm.bias", "Norm.beta");
                let within = ["bert", "roberta"].map(|part| format!("{part}.{usual}"));
                names.extend(within.into_iter().chain([format!("bert.{old}"), old]));
            }
            _ => {}
        }
        names
    }
}
