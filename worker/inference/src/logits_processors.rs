//! The biases, penalties and filters that a request applies to the model's logits.

use std::collections::BTreeMap;

use crate::RequestError;

/// The steps are taken in the order of these fields. The default changes nothing.
#[derive(Debug, Clone, PartialEq)]
pub struct LogitsProcessors {
    /// Added to these tokens' logits. From -100 to 100.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Divides the positive logit, and multiplies the negative, of each token that is in the prompt
    /// or the answer. From 0.01 to 2.
    pub repetition_penalty: f32,
    /// Taken off a token's logit for each time that it is in the answer. From -2 to 2.
    pub frequency_penalty: f32,
    /// Taken off the logit of each token that is in the answer. From -2 to 2.
    pub presence_penalty: f32,
    /// Drops tokens with less than this share of the likeliest one's probability. From 0 to 1.
    pub min_p: f32,
    /// Keeps only this many tokens, and those that tie with the last. Zero keeps all.
    pub top_k: usize,
}

impl Default for LogitsProcessors {
    fn default() -> Self {
        Self {
            logit_bias: BTreeMap::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            min_p: 0.0,
            top_k: 0,
        }
    }
}

impl LogitsProcessors {
    pub(crate) fn check(&self, vocab: usize) -> Result<(), RequestError> {
        let invalid = |param, message| Err(RequestError::Invalid { param, message });
        let biases = (self.logit_bias.values()).map(|&bias| ("logit_bias", bias, -100.0, 100.0));
        let others = [
            ("repetition_penalty", self.repetition_penalty, 0.01, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("min_p", self.min_p, 0.0, 1.0),
        ];
        for (param, value, least, most) in biases.chain(others) {
            if !(least..=most).contains(&value) {
                return invalid(param, format!("must be from {least} to {most}"));
            }
        }
        match self.logit_bias.keys().next_back() {
            Some(&token) if token as usize >= vocab => invalid(
                "logit_bias",
                format!("has token {token}, but the model has {vocab}; use its tokenizer's ids"),
            ),
            _ => Ok(()),
        }
    }
}
