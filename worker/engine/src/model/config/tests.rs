use serde_json::{Value, json};
use warmset_inference::files::{
    EMBEDDER_CONFIG_FILE, MODULES_FILE, NORMALIZE_FILE, POOLING_FILE, SENTENCE_CONFIG_FILES,
    TOKENIZER_CONFIG_FILE,
};
use warmset_test_models::Family as Seeded;

use super::*;

/// With a byte order mark, as some editors save it.
fn parse(config: &Value) -> Result<Config, LoadError> {
    Config::parse(format!("\u{feff}{config}").as_bytes())
}

fn parse_with(family: Seeded, field: &str, value: Value) -> Result<Config, LoadError> {
    let mut config = family.config();
    config[field] = value;
    parse(&config)
}

fn windows(config: &Config) -> Vec<Option<usize>> {
    config.layers.iter().map(|layer| layer.window).collect()
}

/// The seeded BERT's config, completed by these files.
fn bert_with(files: &[(&str, Value)]) -> Result<Config, LoadError> {
    let mut config = parse(&Seeded::Bert.config())?;
    config.read_modules::<LoadError>(|wanted| {
        let found = files.iter().find(|(name, _)| *name == wanted);
        Ok(found.map(|(_, content)| content.to_string().into_bytes()))
    })?;
    Ok(config)
}

fn modules(more: &[&str]) -> (&'static str, Value) {
    let usual = [
        (
            "",
            "sentence_transformers.base.modules.transformer.Transformer",
        ),
        ("1_Pooling", "sentence_transformers.models.Pooling"),
    ];
    let all = usual
        .into_iter()
        .chain(more.iter().map(|class| ("2_Normalize", *class)));
    let listed = all.map(|(path, class)| json!({"path": path, "type": class}));
    (MODULES_FILE, listed.collect())
}

#[test]
fn a_config_means_the_same_once_transformers_5_has_saved_it_again() {
    for family in Seeded::all() {
        let (old, new) = (family.config(), &family.expected()["config"]);
        assert_eq!(parse(&old).unwrap(), parse(new).unwrap(), "{family:?}");
    }
}

#[test]
fn a_field_that_is_left_out_takes_its_default_and_a_null_one_does_not() {
    let mut config = Seeded::Mistral.config();
    for field in ["sliding_window", "max_position_embeddings", "architectures"] {
        config.as_object_mut().unwrap().remove(field);
    }
    assert_eq!(windows(&parse(&config).unwrap()), [Some(4096); 2]);
    config["sliding_window"] = Value::Null;
    assert_eq!(windows(&parse(&config).unwrap()), [None; 2]);
}

#[test]
fn a_window_that_is_off_or_holds_the_whole_context_is_none() {
    for (family, field, value) in [
        (Seeded::Qwen2, "use_sliding_window", json!(false)),
        (Seeded::Phi3, "sliding_window", json!(262_144)),
        (Seeded::Llama2, "sliding_window", json!(8)),
    ] {
        let config = parse_with(family, field, value).unwrap();
        assert_eq!(windows(&config), [None; 2], "{family:?}");
    }
}

#[test]
fn yarn_lengthens_the_context_by_its_factor() {
    assert_eq!(parse(&Seeded::Qwen3.config()).unwrap().max_positions, 512);
}

#[test]
fn a_refusal_names_its_cause() {
    use Seeded::{Bert, Gemma3, Llama2, Phi3, Qwen2, XlmRoberta};
    let zeros = json!({"type": "su", "short_factor": vec![0; 36], "long_factor": vec![1; 36]});
    for (family, field, value, cause) in [
        (
            Llama2,
            "architectures",
            json!(["GPT2Model"]),
            "\"GPT2Model\"",
        ),
        (
            Llama2,
            "architectures",
            json!(["MixtralForCausalLM"]),
            "Phi3ForCausalLM",
        ),
        (
            Llama2,
            "quantization_config",
            json!({"bits": 4}),
            "quantised",
        ),
        (Llama2, "hidden_act", json!("relu2"), "relu2"),
        (Llama2, "attention_bias", json!(true), "attention_bias"),
        (
            Llama2,
            "rope_scaling",
            json!({"type": "dynamic"}),
            "dynamic",
        ),
        (
            Llama2,
            "rope_scaling",
            json!({"type": "llama3"}),
            "no factor",
        ),
        (Llama2, "rope_theta", json!(0), "rope_theta"),
        (Llama2, "partial_rotary_factor", json!(0.5), "factor of 0.5"),
        (
            Llama2,
            "num_attention_heads",
            json!(0),
            "num_attention_heads",
        ),
        (Llama2, "num_attention_heads", json!(3), "multiple of 2"),
        (Llama2, "vocab_size", json!(u64::MAX), "vocab_size"),
        (Llama2, "hidden_size", json!("128"), "in hidden_size"),
        (
            Qwen2,
            "layer_types",
            json!(["full_attention"]),
            "1 items for 2",
        ),
        (Qwen2, "layer_types", json!(["mamba", "mamba"]), "\"mamba\""),
        (Gemma3, "attn_logit_softcapping", json!(50), "softcapping"),
        (
            Gemma3,
            "use_bidirectional_attention",
            json!(true),
            "bidirectional",
        ),
        (Gemma3, "sliding_window_pattern", json!(0), "pattern to 0"),
        (
            Phi3,
            "partial_rotary_factor",
            json!(1),
            "36 items, and needs 48",
        ),
        (Phi3, "partial_rotary_factor", json!(-1), "factor of -1"),
        (Phi3, "rope_scaling", zeros, "give no number"),
        (
            Bert,
            "architectures",
            json!(["BertForSequenceClassification"]),
            "Classification",
        ),
        (Bert, "position_embedding_type", json!("alibi"), "\"alibi\""),
        (Bert, "is_decoder", json!(true), "is_decoder"),
        (Bert, "max_position_embeddings", json!(1 << 20), "to 32768"),
        (XlmRoberta, "pad_token_id", json!(u64::MAX), "no position"),
    ] {
        let message = parse_with(family, field, value).unwrap_err().to_string();
        assert!(message.contains(cause), "{field}: {message}");
    }
    let message = parse(&json!({})).unwrap_err().to_string();
    assert!(message.contains("names no architecture"), "{message}");
}

#[test]
fn no_value_in_any_field_causes_a_panic() {
    let odd = json!([null, true, 0, 1, -1, 1e30, u64::MAX, "", [], [0], {}, {"type": "yarn"}]);
    for family in Seeded::all() {
        let config = family.expected()["config"].take();
        let (mut tried, mut refused) = (0, 0);
        for field in config.as_object().unwrap().keys() {
            for value in odd.as_array().unwrap() {
                let mut config = config.clone();
                config[field] = value.clone();
                tried += 1;
                refused += usize::from(parse(&config).is_err());
            }
        }
        assert!((1..tried).contains(&refused), "{family:?}");
    }
}

#[test]
fn an_encoder_without_modules_takes_the_mean_of_what_its_tokenizer_allows() {
    for (stated, longest) in [(json!(100), 100), (json!(1e30), 160), (Value::Null, 160)] {
        let tokenizer = (TOKENIZER_CONFIG_FILE, json!({"model_max_length": stated}));
        let config = bert_with(&[tokenizer]).unwrap();
        let encoder = config.encoder().unwrap();
        assert_eq!(
            (encoder.pooling, encoder.normalizes),
            (Pooling::Mean, false)
        );
        assert_eq!(config.max_positions, longest);
    }
}

#[test]
fn pooling_is_read_by_name_too_and_a_text_never_outruns_the_positions() {
    for mode in [json!("cls"), json!(["cls"])] {
        let config = bert_with(&[
            modules(&["sentence_transformers.models.Normalize"]),
            (POOLING_FILE, json!({"pooling_mode": mode})),
            (SENTENCE_CONFIG_FILES[0], json!({"max_seq_length": 512})),
        ])
        .unwrap();
        let encoder = config.encoder().unwrap();
        assert_eq!(
            (encoder.pooling, encoder.normalizes),
            (Pooling::First, true)
        );
        assert_eq!(config.max_positions, 160);
    }
}

#[test]
fn other_modules_and_poolings_are_refused_by_name() {
    let pooling = |flag: &str| (POOLING_FILE, json!({flag: true}));
    for (files, cause) in [
        (
            vec![modules(&["sentence_transformers.models.Dense"])],
            "Dense in 2",
        ),
        (vec![modules(&["custom.Normalize"])], "custom.Normalize"),
        (vec![modules(&[])], "1_Pooling/config.json is missing"),
        (
            vec![modules(&[]), pooling("pooling_mode_max_tokens")],
            "max and mean",
        ),
    ] {
        let message = bert_with(&files).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// The usual three modules, and one more file.
fn embedder_with(file: &str, content: Value) -> Result<Config, LoadError> {
    let modules = modules(&["sentence_transformers.models.Normalize"]);
    bert_with(&[modules, (POOLING_FILE, json!({})), (file, content)])
}

#[test]
fn each_saved_setting_that_is_not_applied_is_refused_by_name() {
    let sentence = SENTENCE_CONFIG_FILES[0];
    for (file, name, value) in [
        (EMBEDDER_CONFIG_FILE, "model_type", json!("SparseEncoder")),
        (EMBEDDER_CONFIG_FILE, "default_prompt_name", json!("lost")),
        (EMBEDDER_CONFIG_FILE, "truncate_dim", json!(0)),
        (
            NORMALIZE_FILE,
            "module_input_name",
            json!("token_embeddings"),
        ),
        (sentence, "transformer_task", json!("fill-mask")),
        (sentence, "module_output_name", json!("sentence_embedding")),
        (sentence, "modality_config", json!({"message": {}})),
        (sentence, "processing_kwargs", json!({"text": {}})),
        (sentence, "config_args", json!({"num_hidden_layers": 1})),
        (sentence, "tokenizer_args", json!({"do_lower_case": true})),
        (sentence, "tokenizer_name_or_path", json!("another")),
        (sentence, "a_later_setting", json!(false)),
        (TOKENIZER_CONFIG_FILE, "truncation_side", json!("left")),
        (TOKENIZER_CONFIG_FILE, "split_special_tokens", json!(true)),
    ] {
        let refusal = embedder_with(file, json!({name: value})).unwrap_err();
        let message = refusal.to_string();
        assert!(
            message.contains(file) && message.contains(name),
            "{message}"
        );
    }
}

#[test]
fn the_transformers_settings_are_read_under_each_name_and_neutral_ones_are_accepted() {
    let settings = json!({
        "max_seq_length": 100, "tokenizer_args": {"model_max_length": 50},
        "transformer_task": "feature-extraction", "module_output_name": "token_embeddings",
        "modality_config": {"text": {"method_output_name": "last_hidden_state", "method": "forward"}},
        "processing_kwargs": {}, "unpad_inputs": true, "model_args": {"trust_remote_code": true},
    });
    for file in SENTENCE_CONFIG_FILES {
        let config = embedder_with(file, settings.clone()).unwrap();
        assert_eq!(config.max_positions, 50);
    }
}

#[test]
fn a_change_to_what_attention_sees_or_to_the_files_that_are_read_is_refused() {
    for (family, field, value) in [
        (
            Seeded::Qwen3,
            "transformers_weights",
            json!("ema.safetensors"),
        ),
        (
            Seeded::Bert,
            "configuration_files",
            json!(["config.5.0.json"]),
        ),
        (Seeded::Qwen3, "is_causal", json!(false)),
        (Seeded::Bert, "is_causal", json!(true)),
        (
            Seeded::Mistral,
            "per_layer_config",
            json!({"0": {"sliding_window": 8}}),
        ),
    ] {
        let message = parse_with(family, field, value).unwrap_err().to_string();
        assert!(message.contains(field), "{message}");
    }
}

#[test]
fn an_original_context_length_beside_the_rope_settings_wins_over_the_one_in_them() {
    const FIELD: &str = "original_max_position_embeddings";
    for family in [Seeded::Llama3, Seeded::Qwen3] {
        let mut within = family.config();
        within["rope_scaling"][FIELD] = json!(256);
        let beside = parse_with(family, FIELD, json!(256)).unwrap();
        assert_eq!(beside, parse(&within).unwrap());
    }
}
