//! A small seeded model of each architecture, and what transformers computes with it.
//!
//! `families/configs.json` gives each the options that its real models have, with windows and
//! trained lengths short enough to matter in a test. `families/make.py` writes the expected numbers.

mod tensors;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde_json::{Value, json};

use crate::{Dtype, tokenizer, weights};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama2,
    Llama3,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma3,
    /// As the 4B model and larger are saved, without the tensors that read images.
    Gemma3Vision,
    Phi3,
    /// It lowers case, takes the mean of at most 128 tokens, and normalises.
    Bert,
    /// It takes the first of at most 300 tokens, as it is.
    XlmRoberta,
}

impl Family {
    pub const DECODERS: [Self; 8] = [
        Self::Llama2,
        Self::Llama3,
        Self::Mistral,
        Self::Qwen2,
        Self::Qwen3,
        Self::Gemma3,
        Self::Gemma3Vision,
        Self::Phi3,
    ];
    pub const ENCODERS: [Self; 2] = [Self::Bert, Self::XlmRoberta];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::DECODERS.into_iter().chain(Self::ENCODERS)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Llama2 => "llama2",
            Self::Llama3 => "llama3",
            Self::Mistral => "mistral",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Gemma3 => "gemma3",
            Self::Gemma3Vision => "gemma3-vision",
            Self::Phi3 => "phi3",
            Self::Bert => "bert",
            Self::XlmRoberta => "xlm-roberta",
        }
    }

    /// Its `config.json`, as transformers 4 wrote them.
    pub fn config(self) -> Value {
        self.entry(include_str!("../../families/configs.json"))
    }

    /// What `families/make.py` got from the model of seed zero.
    pub fn expected(self) -> Value {
        self.entry(include_str!("../../families/expected.json"))
    }

    pub fn seeded(self, seed: u64) -> SeededModel {
        SeededModel {
            family: self,
            config: self.config(),
            files: Value::Null,
            seed,
            dtype: Dtype::Bf16,
            scaled: ("", 1.0),
        }
    }

    /// Writes the model of seed zero, in BF16.
    pub fn write(self, folder: &Path) -> io::Result<()> {
        self.seeded(0).write(folder)
    }

    fn entry(self, json: &str) -> Value {
        let mut entries: Value = serde_json::from_str(json).expect("the fixtures are JSON");
        entries[self.name()].take()
    }

    /// The files that are neither its config nor its weights.
    fn support_files(self) -> Vec<(&'static str, Value)> {
        let module = |number: usize, path: &str, class: &str| {
            let class = format!("sentence_transformers.models.{class}");
            json!({"idx": number, "name": number.to_string(), "path": path, "type": class})
        };
        let mut modules = vec![
            module(0, "", "Transformer"),
            module(1, "1_Pooling", "Pooling"),
        ];
        let is_bert = match self {
            Self::Bert => true,
            Self::XlmRoberta => false,
            _ => {
                return vec![
                    ("tokenizer.json", tokenizer::tokenizer()),
                    ("tokenizer_config.json", tokenizer::config()),
                ];
            }
        };
        modules.extend(is_bert.then(|| module(2, "2_Normalize", "Normalize")));
        let pooling = json!({
            "word_embedding_dimension": self.config()["hidden_size"],
            "pooling_mode_cls_token": !is_bert,
            "pooling_mode_mean_tokens": is_bert,
            "pooling_mode_max_tokens": false,
        });
        let longest = if is_bert { 128 } else { 300 };
        let text = json!({"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|end|>"});
        let sentence = json!({"max_seq_length": longest, "do_lower_case": is_bert});
        vec![
            ("tokenizer.json", tokenizer::enclosing_tokenizer()),
            ("tokenizer_config.json", text),
            ("modules.json", modules.into()),
            ("sentence_bert_config.json", sentence),
            ("1_Pooling/config.json", pooling),
        ]
    }
}

/// Its weights have the same values in BF16 and in F32.
#[derive(Debug, Clone)]
#[must_use]
pub struct SeededModel {
    family: Family,
    config: Value,
    files: Value,
    seed: u64,
    dtype: Dtype,
    scaled: (&'static str, f32),
}

impl SeededModel {
    pub fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    /// Multiplies the matrices whose names end in `name_end`.
    pub fn scaled(self, name_end: &'static str, factor: f32) -> Self {
        let scaled = (name_end, factor);
        Self { scaled, ..self }
    }

    /// Sets fields of its config. The weights follow any sizes among them.
    pub fn with(mut self, fields: &Value) -> Self {
        set_fields(&mut self.config, fields);
        self
    }

    /// Sets fields of its other JSON files, which `files` lists by name. Missing ones are added.
    pub fn with_files(self, files: &Value) -> Self {
        let files = files.clone();
        Self { files, ..self }
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut files = BTreeMap::<&str, _>::from_iter(self.family.support_files());
        files.insert("config.json", self.config.clone());
        for (name, fields) in self.files.as_object().into_iter().flatten() {
            set_fields(files.entry(name).or_default(), fields);
        }
        for (name, content) in files {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, format!("{content:#}"))?;
        }
        weights::write_shards(&tensors::of(self), 1, folder)
    }
}

fn set_fields(object: &mut Value, fields: &Value) {
    for (name, value) in fields.as_object().into_iter().flatten() {
        object[name] = value.clone();
    }
}
