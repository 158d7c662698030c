//! Requests for an encoder, which turns each text into one vector in one step.

mod queue;
mod tokenizer;

use std::borrow::Cow;
use std::sync::Arc;

use warmset_inference::{EmbeddingRequest, Prompt, RequestError, Truncate};

use crate::model::config::{Config, EncoderConfig};
use crate::text::Codec;

pub(crate) use queue::Queue;

const MAX_INPUTS: usize = 2048;

/// What an encoder does before and after its layers.
#[derive(Debug, Clone)]
pub(crate) struct Embedder {
    /// The numbers in a pooled vector.
    width: usize,
    config: Arc<EncoderConfig>,
}

/// A request in tokens.
pub(crate) struct Texts {
    pub inputs: Vec<Vec<u32>>,
    /// How many of each input's first tokens are left out of its vector.
    pub unpooled: Vec<usize>,
    /// If a vector is normalised, how many of its first numbers that takes in.
    pub normalized: Option<usize>,
    /// How many are then kept.
    pub dimensions: usize,
}

impl Embedder {
    pub(crate) fn of(config: &Config) -> Option<Self> {
        config.encoder().map(|encoder| Self {
            width: config.hidden,
            config: Arc::new(encoder.clone()),
        })
    }

    pub(crate) fn dimensions(&self) -> usize {
        self.config.dimensions
    }

    pub(crate) fn has_defaults(&self) -> bool {
        !self.config.prompt.is_empty() || self.config.dimensions < self.width
    }

    pub(crate) fn prepare(
        &self,
        request: EmbeddingRequest,
        codec: &Codec,
        context_length: usize,
    ) -> Result<Texts, RequestError> {
        if !(1..=MAX_INPUTS).contains(&request.inputs.len()) {
            let message = format!("must have from 1 to {MAX_INPUTS} items");
            return Err(invalid("input", message));
        }
        let dimensions = request.dimensions.unwrap_or(self.dimensions());
        if !(1..=self.width).contains(&dimensions) {
            let message = format!("must be from 1 to this model's {}", self.width);
            return Err(invalid("dimensions", message));
        }
        let max_tokens = match request.truncate {
            Truncate::No | Truncate::ToFit => context_length,
            Truncate::To(tokens) => tokens.min(context_length),
        };
        let prompt_tokens = self.unpooled_tokens(codec, context_length);
        let tokenize = |(index, input): (usize, Prompt)| {
            let is_text = matches!(input, Prompt::Text(_));
            let unpooled = if is_text { prompt_tokens } else { 0 };
            let (tokens, is_truncated) = (self.tokenize(input, codec, max_tokens))
                .map_err(|problem| invalid("input", format!("{index} {problem}")))?;
            if is_truncated && request.truncate == Truncate::No {
                return Err(RequestError::InputTooLong { index, max_tokens });
            }
            if unpooled >= tokens.len() {
                let message = format!("{index} has no tokens after the model's prompt; allow more");
                return Err(invalid("input", message));
            }
            Ok((tokens, unpooled))
        };
        let texts = request.inputs.into_iter().enumerate().map(tokenize);
        let (inputs, unpooled) = texts.collect::<Result<_, RequestError>>()?;
        let normalized = request.dimensions.unwrap_or(self.width);
        Ok(Texts {
            inputs,
            unpooled,
            normalized: self.config.normalizes.then_some(normalized),
            dimensions,
        })
    }

    fn cased<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.config.lowercases {
            text.to_lowercase().into()
        } else {
            text.into()
        }
    }

    /// As in sentence-transformers, the tokens of the prompt alone, less the one that ends a text.
    fn unpooled_tokens(&self, codec: &Codec, context_length: usize) -> usize {
        if self.config.pools_prompt || self.config.prompt.is_empty() {
            return 0;
        }
        let prompt = codec.passage(&self.cased(&self.config.prompt), context_length);
        prompt.map_or(0, |prompt| prompt.tokens.len().saturating_sub(1))
    }

    /// Returns whether it was truncated too. An error continues a sentence about the input.
    fn tokenize(
        &self,
        input: Prompt,
        codec: &Codec,
        max_tokens: usize,
    ) -> Result<(Vec<u32>, bool), String> {
        let (tokens, is_truncated) = match input {
            Prompt::Chat(_) => return Err("is a chat; give a text".into()),
            Prompt::Text(text) if text.is_empty() => (Vec::new(), false),
            Prompt::Text(text) => {
                let prompted = [self.config.prompt.as_str(), &text].concat();
                // Most of these models were trained on texts with no space around them.
                let passage = (codec.passage(&self.cased(prompted.trim()), max_tokens))
                    .ok_or("has text that the model's tokenizer cannot encode")?;
                (passage.tokens, passage.is_truncated)
            }
            Prompt::Tokens(tokens) => {
                let kept = &tokens[..tokens.len().min(max_tokens)];
                (kept.to_vec(), kept.len() < tokens.len())
            }
        };
        let vocab = codec.vocab();
        if tokens.is_empty() {
            Err("is empty; leave it out".into())
        } else if tokens.len() > max_tokens {
            let least = tokens.len();
            Err(format!(
                "cannot be cut to {max_tokens} tokens, as this model adds {least}; allow more"
            ))
        } else if tokens.iter().any(|&token| token as usize >= vocab) {
            Err(format!(
                "has a token outside the model's {vocab}; use its tokenizer's ids, or give text"
            ))
        } else {
            Ok((tokens, is_truncated))
        }
    }
}

impl Texts {
    pub(crate) fn check_fit(&self, max_tokens: usize) -> Result<(), RequestError> {
        let too_long = self.inputs.iter().position(|text| text.len() > max_tokens);
        too_long.map_or(Ok(()), |index| {
            Err(RequestError::InputTooLong { index, max_tokens })
        })
    }
}

fn invalid(param: &'static str, message: String) -> RequestError {
    RequestError::Invalid { param, message }
}
