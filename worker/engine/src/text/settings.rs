//! What a model's smaller files say about its text.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::Tokenizer;
use warmset_inference::files::{
    self, GENERATION_CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG_FILE,
};

use crate::LoadError;
use crate::model::config::TokenIds;

/// The classes that obey `add_bos_token` and `add_eos_token` in transformers 4, which is the version
/// that saves those keys. In the others they are left over, and `tokenizer.json` decides.
const CLASSES_THAT_ADD: [&str; 5] = ["Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere"];

pub(super) struct Settings {
    pub chat_template: Option<String>,
    /// `bos_token` and its like, which templates use by name.
    pub named_tokens: BTreeMap<String, String>,
    stated_ends: Vec<u32>,
    adds_start: Option<bool>,
    adds_end: Option<bool>,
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
        let class = config.get("tokenizer_class").and_then(Value::as_str);
        let obeys =
            class.is_none_or(|class| CLASSES_THAT_ADD.iter().any(|it| class.starts_with(it)));
        let adds = |key| config.get(key)?.as_bool().filter(|_| obeys);
        Ok(Self {
            adds_start: adds("add_bos_token"),
            adds_end: adds("add_eos_token"),
            chat_template: files::read_optional_text(folder, TEMPLATE_FILE)?.or(embedded),
            named_tokens: special
                .iter()
                .chain(&config)
                .filter_map(named_token)
                .collect(),
            stated_ends: generation
                .eos_token_id
                .map(TokenIds::into_vec)
                .unwrap_or_default(),
        })
    }

    pub(super) fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let named = self.id("eos_token", tokenizer);
        self.stated_ends.iter().copied().chain(named).collect()
    }

    /// The tokens before and after a text, for each side that these files decide.
    pub(super) fn enclosing(&self, tokenizer: &Tokenizer) -> [Option<Vec<u32>>; 2] {
        [(self.adds_start, "bos_token"), (self.adds_end, "eos_token")].map(|(adds, name)| {
            if adds? {
                Some(vec![self.id(name, tokenizer)?])
            } else {
                Some(Vec::new())
            }
        })
    }

    /// The name of a start or end token that these files give and `tokenizer` lacks.
    pub(super) fn unknown_token(&self, tokenizer: &Tokenizer) -> Option<&'static str> {
        let is_given = |name: &str| self.named_tokens.get(name).is_some_and(|it| !it.is_empty());
        let mut names = ["bos_token", "eos_token"].into_iter();
        names.find(|name| is_given(name) && self.id(name, tokenizer).is_none())
    }

    fn id(&self, name: &str, tokenizer: &Tokenizer) -> Option<u32> {
        tokenizer.token_to_id(self.named_tokens.get(name)?)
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
