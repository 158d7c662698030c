//! What a worker is asked to do.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Batch, Blend, Failure, ModelKey, ModelUri, Quantization, ResponseFormat, Revisions, Serving,
    Sizing, Step, Variant, Workload, text,
};

/// The requests of one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Work {
    /// The job's. A task that only loads its model takes any kind.
    #[serde(default, skip_serializing_if = "Workload::is_default")]
    pub workload: Workload,
    /// The external runtime to run it on. Default: the built-in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Box<Serving>>,
    /// The model to run.
    pub model: ModelUri,
    /// The format to load its weights in. Default: as they are stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    /// Another model to average its weights with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blend: Option<Blend>,
    /// A `LoRA` adapter to run on top of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<ModelUri>,
    /// For prompts, once their job has answers: the revisions that gave those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revisions: Option<Revisions>,
    /// What the job says of the model's size.
    #[serde(default, skip_serializing_if = "Sizing::is_default")]
    pub sizing: Sizing,
    /// Each is one user message in a conversation of its own. With none and no batch, the task
    /// only loads the model, ahead of the jobs that are expected to need it.
    pub prompts: Vec<String>,
    /// For a job with an input file, in place of prompts: its files, and this task's step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<Box<Batch>>,
    /// How every prompt is answered.
    #[serde(default)]
    pub parameters: Parameters,
    /// When the job was created, in seconds since 1970. A chat template that prints today's date
    /// prints this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job_created_seconds: Option<u64>,
    /// True if one of its requests may have crashed a worker. It then runs with no other task's
    /// requests beside it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub isolated: bool,
    /// For a range whose request keeps crashing workers: the error that it gets in place of an answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejection: Option<Failure>,
    /// A request that the engine has worked on for this long ends in an error. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_timeout_seconds: Option<u32>,
    /// The keys of the models to evict if room is needed, least wanted first. After these the
    /// worker evicts the least recently used. Another revision of the task's own model that is
    /// named here is overwritten even if there is room for both.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evict: Vec<ModelKey>,
}

impl Work {
    /// Work that only loads `model`, into the built-in engine.
    pub fn load(model: impl Into<Variant>) -> Self {
        let variant = model.into();
        Self {
            workload: Workload::default(),
            runtime: None,
            model: variant.uri,
            quantization: variant.quantization,
            blend: variant.blend,
            adapter: None,
            revisions: None,
            sizing: Sizing::default(),
            prompts: Vec::new(),
            batch: None,
            parameters: Parameters::default(),
            job_created_seconds: None,
            isolated: false,
            rejection: None,
            request_timeout_seconds: None,
            evict: Vec::new(),
        }
    }

    pub fn variant(&self) -> Variant {
        Variant {
            uri: self.model.clone(),
            quantization: self.quantization.clone(),
            blend: self.blend.clone(),
            runtime: self.runtime_name().map(str::to_owned),
        }
    }

    pub fn model_key(&self) -> ModelKey {
        let (quantization, blend) = (self.quantization.as_ref(), self.blend.as_ref());
        (self.model.key()).made(quantization, blend, self.runtime_name())
    }

    fn runtime_name(&self) -> Option<&str> {
        Some(&self.runtime.as_ref()?.name)
    }

    /// The revisions that it must run, if its job has begun with some.
    pub fn pinned_revisions(&self) -> Option<Revisions> {
        match self.batch.as_ref().map(|batch| &batch.step) {
            Some(Step::Run { pinned, .. } | Step::Finalize { pinned, .. }) => {
                Some(pinned.revisions())
            }
            Some(Step::Prepare {}) => None,
            None => self.revisions.clone(),
        }
    }

    /// The date that a chat template prints.
    pub fn date(&self) -> SystemTime {
        let since_epoch = self.job_created_seconds.map(Duration::from_secs);
        (since_epoch.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)))
            .unwrap_or_else(SystemTime::now)
    }

    pub fn is_load(&self) -> bool {
        self.prompts.is_empty() && self.batch.is_none()
    }

    /// The most bytes that its text takes when stored.
    pub fn stored_bytes(&self) -> usize {
        let Parameters { system, stop, .. } = &self.parameters;
        let format = self.parameters.response_format.as_ref();
        let format = format.map(|format| format.to_request().to_string());
        let texts = self.prompts.iter().chain(system).chain(stop).chain(&format);
        texts.map(|text| text::json_bytes(text)).sum()
    }
}

/// How every prompt is answered. The names are those of OpenAI's chat API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[expect(
    clippy::doc_markdown,
    reason = "`kubectl explain` prints these comments"
)]
pub struct Parameters {
    /// A system message, put before each prompt. Default: what the model's chat template adds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// The most tokens in each answer. Default: 256 for input.prompts, and OpenAI's for input.uri.
    /// A lower max_new_tokens in the model's generation_config.json shortens the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
    /// From 0, which always takes the likeliest token, to 2. Default: the value in the model's
    /// generation_config.json. If it has none, 1 for input.uri, and 0 for input.prompts unless
    /// topP or the model asks for sampling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// Sample from the likeliest tokens whose probabilities add up to this: above 0, at most 1.
    /// Default: the value in the model's generation_config.json, or else 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    /// Makes sampling repeatable. Default: a new seed for each prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<i64>,
    /// Up to 4 strings. An answer ends before the first that it would hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop: Vec<String>,
    /// Makes each answer JSON, by ruling out every token that would break it. Default: free text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_format: Option<ResponseFormat>,
}

impl Parameters {
    pub const DEFAULT_MAX_TOKENS: u32 = 256;
}
