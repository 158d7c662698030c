//! The files in which sentence-transformers says how to embed with an encoder. Each setting that
//! changes what its `encode` returns is applied or refused.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use warmset_inference::excerpt;
use warmset_inference::files::{
    EMBEDDER_CONFIG_FILE, MODULES_FILE, NORMALIZE_FILE, POOLING_FILE, SENTENCE_CONFIG_FILES,
    TOKENIZER_CONFIG_FILE, parse_json,
};

use super::fields::Fields;
use super::shape::{Config, EncoderConfig, Pooling, Role, TokenizerOptions};
use crate::LoadError;

/// Older versions have a flag for each way to pool, and join the results of all that are on.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

/// Arguments for transformers, under their old and new names.
const TOKENIZER_ARGUMENTS: [&str; 2] = ["tokenizer_args", "processor_kwargs"];
const MODEL_ARGUMENTS: [&str; 4] = ["model_args", "model_kwargs", "config_args", "config_kwargs"];

/// These choose only how the same numbers are computed.
const NEUTRAL_ARGUMENTS: [&str; 6] = [
    "trust_remote_code",
    "attn_implementation",
    "add_pooling_layer",
    "dtype",
    "torch_dtype",
    "use_fast",
];

/// These do not reach a plain `encode`, which has no task.
const NEUTRAL_SETTINGS: [&str; 5] = [
    "backend",
    "unpad_inputs",
    "query_length",
    "document_length",
    "query_expansion",
];

impl Config {
    /// Follows sentence-transformers' files, which `read` gives if the model has them.
    pub(crate) fn read_modules<E: From<LoadError>>(
        &mut self,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<(), E> {
        let Role::Encoder(encoder) = &mut self.role else {
            return Ok(());
        };
        let fields = |file| -> Result<_, E> {
            Ok(read(file)?
                .map(|json| Fields::parse(file, &json))
                .transpose()?)
        };
        let mut most_tokens = None;
        if let Some(modules) = read(MODULES_FILE)? {
            if let Some(settings) = fields(EMBEDDER_CONFIG_FILE)? {
                encoder.read_embedder(&settings, self.hidden)?;
            }
            encoder.normalizes = normalizes(&modules)?;
            if let Some(normalize) = fields(NORMALIZE_FILE)?.filter(|_| encoder.normalizes) {
                for name in ["module_input_name", "module_output_name"] {
                    normalize.refuse_other_than(name, &"sentence_embedding".into())?;
                }
            }
            let missing = || LoadError::corrupt(MODULES_FILE, format!("{POOLING_FILE} is missing"));
            let pooler = fields(POOLING_FILE)?.ok_or_else(missing)?;
            encoder.pooling = pooling(&pooler)?;
            encoder.pools_prompt = pooler.get("include_prompt")?.unwrap_or(true);
            let mut found = SENTENCE_CONFIG_FILES.into_iter().map(&fields);
            if let Some(transformer) = found.find_map(Result::transpose).transpose()? {
                encoder.lowercases = transformer.is_on("do_lower_case")?;
                most_tokens = checked_transformer_length(&transformer)?;
            }
        }
        if let Some(tokenizer) = fields(TOKENIZER_CONFIG_FILE)? {
            encoder.tokenizer = tokenizer_options(&tokenizer)?;
            most_tokens = most_tokens.or(length(&tokenizer, "model_max_length")?);
        }
        self.max_positions = most_tokens.unwrap_or(usize::MAX).min(self.max_positions);
        Ok(())
    }
}

impl EncoderConfig {
    fn read_embedder(&mut self, settings: &Fields, hidden: usize) -> Result<(), LoadError> {
        // The others are sparse encoders, rerankers and models with a vector for each token.
        settings.refuse_other_than("model_type", &"SentenceTransformer".into())?;
        let dimensions = settings.size_or("truncate_dim", hidden, usize::MAX)?;
        self.dimensions = dimensions.min(hidden);
        let Some(name) = settings.get::<String>("default_prompt_name")? else {
            return Ok(());
        };
        let prompts: Option<HashMap<String, Option<String>>> = settings.get("prompts")?;
        self.prompt = match prompts.unwrap_or_default().remove(&name) {
            Some(prompt) => prompt.unwrap_or_default(),
            // Every model has these two, and they are empty unless it says otherwise.
            None if name == "query" || name == "document" => String::new(),
            None => {
                let name = excerpt(&name);
                let problem = format!("default_prompt_name is {name:?}, which is not in prompts");
                return Err(settings.corrupt(problem));
            }
        };
        Ok(())
    }
}

/// The most tokens that the Transformer module takes, once its other settings have been checked.
fn checked_transformer_length(transformer: &Fields) -> Result<Option<usize>, LoadError> {
    let text_only =
        json!({"text": {"method": "forward", "method_output_name": "last_hidden_state"}});
    let mut most_tokens = length(transformer, "max_seq_length")?;
    for name in transformer.names() {
        match name {
            "max_seq_length" | "do_lower_case" => {}
            "transformer_task" => {
                transformer.refuse_other_than(name, &"feature-extraction".into())?;
            }
            "module_output_name" => {
                transformer.refuse_other_than(name, &"token_embeddings".into())?;
            }
            "modality_config" => transformer.refuse_other_than(name, &text_only)?,
            _ if NEUTRAL_SETTINGS.contains(&name) => {}
            _ if TOKENIZER_ARGUMENTS.contains(&name) || MODEL_ARGUMENTS.contains(&name) => {
                let arguments = transformer.nested(name)?.unwrap_or(transformer.empty());
                for argument in arguments.names() {
                    if argument == "model_max_length" && TOKENIZER_ARGUMENTS.contains(&name) {
                        most_tokens = length(&arguments, argument)?.or(most_tokens);
                    } else if !NEUTRAL_ARGUMENTS.contains(&argument) {
                        let feature = format!("{name}.{}", excerpt(argument));
                        return Err(transformer.unsupported(&feature));
                    }
                }
            }
            _ => transformer.refuse_other_than(name, &json!({}))?,
        }
    }
    Ok(most_tokens)
}

fn tokenizer_options(tokenizer: &Fields) -> Result<TokenizerOptions, LoadError> {
    tokenizer.refuse_other_than("truncation_side", &"right".into())?;
    tokenizer.refuse_any(&["split_special_tokens"])?;
    let class: Option<String> = tokenizer.get("tokenizer_class")?;
    // These classes take `tokenizer.json` as it is.
    if let Some("PreTrainedTokenizerFast" | "TokenizersBackend") = class.as_deref() {
        return Ok(TokenizerOptions::default());
    }
    Ok(TokenizerOptions {
        lowercase: tokenizer.get("do_lower_case")?,
        strip_accents: tokenizer.get("strip_accents")?,
        split_chinese: tokenizer.get("tokenize_chinese_chars")?,
        add_prefix_space: tokenizer.get("add_prefix_space")?,
    })
}

/// It is read as a float, because transformers writes 10³⁰ for no limit.
#[expect(clippy::cast_sign_loss, reason = "it is above zero")]
fn length(fields: &Fields, name: &str) -> Result<Option<usize>, LoadError> {
    Ok((fields.positive(name)?).map(|length| (length as usize).max(1)))
}

/// Whether the list of modules ends in a normalisation. Any but the two usual lists is refused.
fn normalizes(modules_json: &[u8]) -> Result<bool, LoadError> {
    #[derive(Deserialize)]
    struct Module {
        #[serde(rename = "type")]
        class: String,
        path: String,
    }
    let modules: Vec<Module> = parse_json(MODULES_FILE, modules_json)?;
    // The package's modules have moved between its versions, and kept their names.
    let steps = modules.iter().map(|Module { class, path }| {
        let own = class.strip_prefix("sentence_transformers.");
        let name = own.and_then(|class| class.rsplit('.').next());
        (name.unwrap_or(class), path.as_str())
    });
    match &steps.collect::<Vec<_>>()[..] {
        [("Transformer", ""), ("Pooling", "1_Pooling")] => Ok(false),
        [
            ("Transformer", ""),
            ("Pooling", "1_Pooling"),
            ("Normalize", _),
        ] => Ok(true),
        steps => {
            let step = |(name, path): &(&str, &str)| match *path {
                "" => excerpt(name).to_owned(),
                _ => format!("{} in {}", excerpt(name), excerpt(path)),
            };
            Err(LoadError::Unsupported(format!(
                "{MODULES_FILE} lists {:?}, which is not supported; choose a model with a \
                 Transformer in its own folder, Pooling in 1_Pooling, and at most Normalize",
                steps.iter().take(8).map(step).collect::<Vec<_>>()
            )))
        }
    }
}

fn pooling(fields: &Fields) -> Result<Pooling, LoadError> {
    let mut modes = Vec::new();
    match fields.get("pooling_mode")? {
        Some(Value::String(mode)) => modes.push(mode),
        Some(_) => modes = fields.require("pooling_mode")?,
        None => {
            for (flag, mode) in POOLING_FLAGS {
                if fields.get(flag)?.unwrap_or(mode == "mean") {
                    modes.push(mode.to_owned());
                }
            }
        }
    }
    match modes.join(" and ").as_str() {
        "mean" => Ok(Pooling::Mean),
        "cls" => Ok(Pooling::First),
        other => Err(fields.unsupported(&format!("pooling by {:?}", excerpt(other)))),
    }
}
