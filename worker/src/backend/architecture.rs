//! What a model's configuration says about the memory that it needs, for a model of any family.

use serde_json::Value;
use warmset_core::{Heads, ModelUri, is_gguf};
use warmset_hub::{Files, ModelError};
use warmset_inference::files::{CONFIG_FILE, SENTENCE_CONFIG_FILES, read_optional_text};

/// Where a multimodal model describes its language model.
const TEXT_CONFIGS: [&str; 3] = ["text_config", "llm_config", "language_config"];
/// How the names of the classes that generate text end. No other class needs a KV cache.
const DECODERS: [&str; 3] = ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"];
/// Servers refuse a context that is longer than any of these.
const CONTEXT_LENGTHS: [&str; 8] = [
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_seq_length",
    "max_sequence_length",
    "model_max_length",
    "seq_len",
    "seq_length",
];
/// The dimensions of a recurrent layer's state: Gated `DeltaNet`'s, and Mamba 2's in two spellings.
const STATE_SHAPES: [[&str; 3]; 3] = [
    [
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    ],
    ["mamba_n_heads", "mamba_d_head", "mamba_d_state"],
    ["mamba_num_heads", "mamba_head_dim", "ssm_state_size"],
];
/// No real figure is larger, and the product of three such figures cannot overflow.
const MAX_DIMENSION: u64 = 1 << 18;

/// The default is a model of which nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Architecture {
    pub heads: Option<Heads>,
    pub kv_cache: Option<KvCache>,
    /// The size of one request's state in the recurrent layers, which is kept in 32 bits.
    pub state_bytes: u64,
    /// The size of the input and output embeddings, which are never quantised.
    pub embedding_bytes: u64,
    pub is_quantized: bool,
}

/// The sizes are for one token, in 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCache {
    pub max_context_length: u64,
    /// Of the layers that attend to the whole context.
    pub full_bytes: u64,
    /// Of the layers that attend only to the last `window` tokens.
    pub sliding_bytes: u64,
    pub window: u64,
}

impl Architecture {
    /// Fetches no weights. A configuration that cannot be understood is left for the server to judge.
    pub fn read(files: &mut Files, uri: &ModelUri) -> Result<Self, ModelError> {
        let is_one_file = match uri {
            ModelUri::Hub(model) => model.file().is_some(),
            ModelUri::Stored(uri) => is_gguf(&uri.to_string()),
        };
        if is_one_file {
            return Ok(Self::default());
        }
        let mut read = |name: &str| {
            let bytes = files.inspect(
                |folder| Ok(read_optional_text(folder, name)?.map(String::into_bytes)),
                |fetch| fetch.read_optional(name),
            );
            bytes.map(|bytes| parse(&bytes.unwrap_or_default()))
        };
        let config = read(CONFIG_FILE)?;
        Ok(Self::new(&config, &read(SENTENCE_CONFIG_FILES[0])?))
    }

    fn new(config: &Value, sentence_config: &Value) -> Self {
        let nested = TEXT_CONFIGS.iter().find_map(|name| config.get(name));
        let text = nested.filter(|it| it.is_object()).unwrap_or(config);
        let layers = Layers::count(text);
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let is_decoder =
            DECODERS.iter().any(|end| class.ends_with(end)) && config["is_encoder_decoder"] != true;
        let limits =
            [text, sentence_config].map(|it| CONTEXT_LENGTHS.map(|name| it[name].as_u64()));
        let context_length = limits
            .into_iter()
            .flatten()
            .flatten()
            .chain(short_rope_length(text))
            .filter(|&it| it > 0)
            .min();
        let kv_cache = || {
            let [full, sliding] = layer_bytes(text)?;
            Some(KvCache {
                max_context_length: context_length?,
                full_bytes: full * layers.full,
                sliding_bytes: sliding * layers.sliding,
                window: dimension(text, &["sliding_window"]).unwrap_or(0),
            })
        };
        let state_values = STATE_SHAPES.iter().find_map(|shape| product(text, shape));
        let vocabulary = text["vocab_size"].as_u64().unwrap_or(0);
        Self {
            heads: heads(text),
            kv_cache: kv_cache().filter(|it| is_decoder && it.full_bytes + it.sliding_bytes > 0),
            state_bytes: (state_values.unwrap_or(0) * 4).saturating_mul(layers.recurrent),
            embedding_bytes: vocabulary.saturating_mul(hidden_size(text).unwrap_or(0) * 2 * 2),
            is_quantized: [config, text]
                .iter()
                .any(|it| it["quantization_config"].is_object()),
        }
    }
}

#[derive(Default)]
struct Layers {
    full: u64,
    sliding: u64,
    recurrent: u64,
}

impl Layers {
    /// A layer of an unknown kind counts as full attention, which needs the most memory.
    fn count(text: &Value) -> Self {
        let mut layers = Self::default();
        let kinds = text["layer_types"].as_array();
        let Some(kinds) = kinds.or(text["layers_block_type"].as_array()) else {
            let all = dimension(
                text,
                &["num_hidden_layers", "n_layer", "n_layers", "num_layers"],
            );
            let all = all.unwrap_or(0);
            layers.full = all.div_ceil(dimension(text, &["full_attention_interval"]).unwrap_or(1));
            layers.recurrent = all - layers.full;
            return layers;
        };
        let has_window = dimension(text, &["sliding_window"]).is_some();
        // The bound keeps the sums over the layers from overflowing.
        for (_, kind) in (0..MAX_DIMENSION).zip(kinds) {
            match kind.as_str() {
                Some("sliding_attention") if has_window => layers.sliding += 1,
                Some("linear_attention" | "mamba" | "conv") => layers.recurrent += 1,
                _ => layers.full += 1,
            }
        }
        layers
    }
}

fn heads(text: &Value) -> Option<Heads> {
    let query = dimension(text, &["num_attention_heads", "n_head", "n_heads"])?;
    // With latent attention, every GPU holds all of the cache, as it does with a single KV head.
    let key_value = if latent_values(text).is_some() {
        1
    } else {
        dimension(text, &["num_key_value_heads"]).unwrap_or(query)
    };
    Some(Heads { query, key_value })
}

/// One token's keys and values in a layer of full attention, and in a sliding one.
fn layer_bytes(text: &Value) -> Option<[u64; 2]> {
    if let Some(values) = latent_values(text) {
        return Some([values * 2; 2]);
    }
    let Heads { query, key_value } = heads(text)?;
    let size = dimension(text, &["head_dim"]).or_else(|| Some(hidden_size(text)? / query))?;
    let full_heads = dimension(text, &["num_global_key_value_heads"]).unwrap_or(key_value);
    let full_size = dimension(text, &["global_head_dim"]).unwrap_or(size);
    Some([full_heads * full_size, key_value * size].map(|values| values * 2 * 2))
}

/// With `LongRoPE`, a server whose context is longer than this uses the long factors for every prompt,
/// and so answers short ones worse.
fn short_rope_length(text: &Value) -> Option<u64> {
    const LENGTH: &str = "original_max_position_embeddings";
    let mut ropes = ["rope_scaling", "rope_parameters"]
        .iter()
        .map(|name| &text[name]);
    let rope = ropes.find(|rope| rope["long_factor"].is_array())?;
    rope[LENGTH].as_u64().or(text[LENGTH].as_u64())
}

fn latent_values(text: &Value) -> Option<u64> {
    let rotary = dimension(text, &["qk_rope_head_dim"]).unwrap_or(0);
    Some(dimension(text, &["kv_lora_rank"])? + rotary)
}

fn hidden_size(text: &Value) -> Option<u64> {
    dimension(text, &["hidden_size", "n_embd", "d_model"])
}

fn product(text: &Value, names: &[&str]) -> Option<u64> {
    names.iter().map(|name| dimension(text, &[name])).product()
}

/// The first of `names` that the configuration has.
fn dimension(text: &Value, names: &[&str]) -> Option<u64> {
    let found = names.iter().find_map(|&name| text[name].as_u64());
    found.filter(|it| (1..=MAX_DIMENSION).contains(it))
}

/// Python writes `Infinity`, which is not JSON, in the configurations of Mamba models.
fn parse(bytes: &[u8]) -> Value {
    let text = String::from_utf8_lossy(bytes).replace("Infinity", "0");
    serde_json::from_str(&text).unwrap_or_default()
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::json;

    use super::*;

    /// A model with the shape of Llama 3.1 8B, and these changes.
    pub fn llama_with(changes: &Value) -> Architecture {
        Architecture::new(&llama_config(changes), &Value::Null)
    }

    fn llama_config(changes: &Value) -> Value {
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256,
            "max_position_embeddings": 131_072,
        });
        (config.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
        config
    }

    #[test]
    fn each_kind_of_attention_has_its_own_cache() {
        let layers = |kind| json!([kind, kind, kind, "full_attention"]);
        for (changes, expected) in [
            (json!({}), [32 * 4096, 0]),
            (
                json!({"num_key_value_heads": null, "head_dim": 64}),
                [32 * 8192, 0],
            ),
            (
                json!({"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
                [32 * 1152, 0],
            ),
            (json!({"full_attention_interval": 4}), [8 * 4096, 0]),
            (
                json!({"layer_types": layers("linear_attention")}),
                [4096, 0],
            ),
            (
                json!({"layer_types": layers("new_attention")}),
                [4 * 4096, 0],
            ),
            (
                json!({
                    "layer_types": layers("sliding_attention"), "sliding_window": 128,
                    "num_global_key_value_heads": 1, "global_head_dim": 256,
                }),
                [1024, 3 * 4096],
            ),
        ] {
            let cache = llama_with(&changes).kv_cache.unwrap();
            assert_eq!(
                [cache.full_bytes, cache.sliding_bytes],
                expected,
                "{changes}"
            );
        }
        let latent = llama_with(&json!({"kv_lora_rank": 512}));
        assert_eq!(latent.heads.unwrap().key_value, 1);
    }

    #[test]
    fn a_multimodal_model_is_sized_by_its_language_model() {
        let config = json!({
            "architectures": ["Idefics3ForConditionalGeneration"], "num_attention_heads": 5,
            "text_config": llama_config(&json!({})),
        });
        assert_eq!(
            Architecture::new(&config, &Value::Null),
            llama_with(&json!({}))
        );
    }

    #[test]
    fn the_shortest_stated_context_counts() {
        let config = llama_config(&json!({}));
        let embedder = Architecture::new(&config, &json!({"max_seq_length": 512}));
        assert_eq!(embedder.kv_cache.unwrap().max_context_length, 512);
    }

    #[test]
    fn a_model_with_long_rope_keeps_to_its_short_context() {
        let phi = llama_with(&json!({
            "original_max_position_embeddings": 4096,
            "rope_scaling": {"type": "longrope", "long_factor": [2.0]},
        }));
        assert_eq!(phi.kv_cache.unwrap().max_context_length, 4096);
    }

    #[test]
    fn an_encoder_or_an_odd_configuration_has_no_known_cache() {
        for changes in [
            json!({"architectures": ["BertModel"]}),
            json!({"is_encoder_decoder": true}),
            json!({"max_position_embeddings": null}),
            json!({"num_attention_heads": 0}),
            json!({"num_hidden_layers": u64::MAX}),
        ] {
            assert_eq!(llama_with(&changes).kv_cache, None, "{changes}");
        }
        let unreadable = Architecture::new(&parse(b"<html>"), &json!([]));
        assert_eq!(unreadable, Architecture::default());
        assert_eq!(parse(br#"{"limit": [0.0, Infinity], "n": 2}"#)["n"], 2);
    }
}
