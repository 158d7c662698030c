//! What a caller asks for.

use serde_json::{Map, Value};

use crate::{LogitsProcessors, RequestError};

pub const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Who is speaking, for a chat template that shows it.
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            name: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Prompt {
    /// Rendered with the model's chat template. A special token's name in a message is plain text.
    Chat(Vec<Message>),
    /// Continued as it is. A special token's name stands for that token.
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub prompt: Prompt,
    /// More variables for the chat template, such as Qwen3's `enable_thinking`.
    pub template_variables: Map<String, Value>,
    /// `None` runs to the end of the context. Zero only scores or echoes the prompt.
    pub max_tokens: Option<usize>,
    /// Zero always takes the likeliest token.
    pub temperature: f32,
    pub top_p: f32,
    /// `None` draws a fresh seed.
    pub seed: Option<u64>,
    /// The answer ends before the first of these.
    pub stop: Vec<String>,
    /// Report each token's log-probability, with this many of the likeliest alternatives.
    pub top_logprobs: Option<usize>,
    /// Report the log-probability of each of the prompt's tokens from this position on. The very
    /// first token follows nothing, and has none.
    pub score_from: Option<usize>,
    /// Give the prompt back in words.
    pub echo: bool,
    /// Go on past the model's end-of-text token, for answers of a known length. An answer with a
    /// format ends where that does.
    pub ignore_eos: bool,
    /// How many answers to draw. The first is the one that a request for one would get.
    pub choices: usize,
    pub logits_processors: LogitsProcessors,
    pub format: Format,
}

impl Request {
    /// A request for the likeliest answer, of any length.
    pub fn greedy(prompt: Prompt) -> Self {
        Self {
            prompt,
            template_variables: Map::new(),
            max_tokens: None,
            temperature: 0.0,
            top_p: 1.0,
            seed: None,
            stop: Vec::new(),
            top_logprobs: None,
            score_from: None,
            echo: false,
            ignore_eos: false,
            choices: 1,
            logits_processors: LogitsProcessors::default(),
            format: Format::Text,
        }
    }

    /// Refuses values that are out of range for a model with `vocab` tokens.
    pub fn check(&self, vocab: usize) -> Result<(), RequestError> {
        let invalid = |param, message: String| Err(RequestError::Invalid { param, message });
        if self.max_tokens == Some(0) && self.score_from.is_none() && !self.echo {
            return invalid("max_tokens", "must be at least 1".into());
        }
        if !(0.0..=2.0).contains(&self.temperature) {
            return invalid("temperature", "must be from 0 to 2".into());
        }
        if !(0.0..=1.0).contains(&self.top_p) {
            return invalid("top_p", "must be from 0 to 1".into());
        }
        if self.stop.len() > MAX_STOPS {
            return invalid("stop", format!("may list at most {MAX_STOPS} strings"));
        }
        let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        if !self.stop.iter().all(fits) {
            return invalid(
                "stop",
                format!("strings must have 1 to {MAX_STOP_BYTES} bytes"),
            );
        }
        if !self.stop.is_empty() && self.format != Format::Text {
            let message = "cannot be used with a JSON response_format, because it would cut the \
                           JSON short; remove it";
            return invalid("stop", message.into());
        }
        if self.top_logprobs > Some(MAX_TOP_LOGPROBS) {
            return invalid(
                "top_logprobs",
                format!("must be at most {MAX_TOP_LOGPROBS}"),
            );
        }
        if !(1..=MAX_CHOICES).contains(&self.choices) {
            return invalid("n", format!("must be from 1 to {MAX_CHOICES}"));
        }
        self.logits_processors.check(vocab)
    }
}

/// The form that an answer must have.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that this schema accepts, with properties in the schema's order.
    JsonSchema(Value),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EmbeddingRequest {
    /// Texts, or tokens that are taken as they are. A chat is refused.
    pub inputs: Vec<Prompt>,
    /// Keep only this many of each vector's first numbers. A model that normalises then does so.
    /// Without it, the model's `truncate_dim` cuts a vector that has been normalised already.
    pub dimensions: Option<usize>,
    pub truncate: Truncate,
}

impl EmbeddingRequest {
    /// A request for whole vectors of whole inputs.
    pub fn of(inputs: Vec<Prompt>) -> Self {
        Self {
            inputs,
            dimensions: None,
            truncate: Truncate::No,
        }
    }
}

/// What becomes of a long input. Truncation keeps its start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Truncate {
    /// One that is longer than the model takes is an error.
    No,
    ToFit,
    /// To this many tokens, or to fit if that is fewer.
    To(usize),
}
