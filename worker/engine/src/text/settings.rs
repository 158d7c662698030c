//! What a model's smaller files say about its text.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::LoadError;
use crate::model::config::TokenIds;
use crate::model::files::{
    self, GENERATION_CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG_FILE,
};

pub(super) struct Settings {
    pub chat_template: Option<String>,
    /// `bos_token` and its like, which templates use by name.
    pub named_tokens: BTreeMap<String, String>,
    pub end_tokens: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
}

impl Settings {
    pub(super) fn read(folder: &Path) -> Result<Self, LoadError> {
        let special: Map<_, _> = files::read_json_or_default(folder, SPECIAL_TOKENS_FILE)?;
        let config: Map<_, _> = files::read_json_or_default(folder, TOKENIZER_CONFIG_FILE)?;
        let generation: GenerationConfig =
            files::read_json_or_default(folder, GENERATION_CONFIG_FILE)?;

        let named_token = |(name, token): (&String, &Value)| {
            let text = token.as_str().or_else(|| token["content"].as_str())?;
            name.ends_with("_token")
                .then(|| (name.clone(), text.to_owned()))
        };
        let embedded = config.get("chat_template").and_then(default_template);
        Ok(Self {
            chat_template: files::read_optional_text(folder, TEMPLATE_FILE)?.or(embedded),
            named_tokens: special
                .iter()
                .chain(&config)
                .filter_map(named_token)
                .collect(),
            end_tokens: generation
                .eos_token_id
                .map(TokenIds::into_vec)
                .unwrap_or_default(),
        })
    }
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(value: &Value) -> Option<String> {
    let template = match value.as_array() {
        Some(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        None => value,
    };
    template.as_str().map(str::to_owned)
}
