//! The answer to one inline prompt, and the limit on the size of a task's answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_COUNT, MAX_PROMPTS, MAX_RESULT_BYTES, MAX_RESULT_NUMBERS};
use crate::{Failure, Reason, text};

/// The answer to one prompt, or its error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PromptResult {
    /// The prompt's position in the input, counted from 0.
    pub index: u64,
    /// The answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The prompt's vector. The Embedding workload gives this instead of text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub embedding: Vec<f64>,
    /// "stop" if the model or a stop string ended the answer, "length" if a token limit did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finish_reason: Option<FinishReason>,
    /// True if the text was cut short, or the vector was left out, to keep all the results within
    /// 512 KiB.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// The error, if the prompt has no answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    Stop,
    Length,
}

impl PromptResult {
    pub fn answered(index: u64, text: String, finish_reason: FinishReason) -> Self {
        Self {
            index,
            text: Some(text),
            finish_reason: Some(finish_reason),
            ..Self::default()
        }
    }

    pub fn embedded(index: u64, vector: &[f32]) -> Self {
        // Widened bit for bit, 0.1 would be stored as 0.10000000149011612.
        let widen = |number: &f32| number.to_string().parse().unwrap_or(f64::NAN);
        Self {
            index,
            embedding: vector.iter().map(widen).collect(),
            ..Self::default()
        }
    }

    /// Fails if a job's status could not hold this many embeddings, so that none is computed in
    /// vain.
    pub fn check_room(prompts: usize, dimensions: usize) -> Result<(), Failure> {
        let most = MAX_RESULT_NUMBERS / dimensions.max(1);
        if prompts <= most {
            return Ok(());
        }
        let message = format!(
            "a job's status holds at most {most} of this model's embeddings, which have \
             {dimensions} numbers each, and there are {prompts} prompts: put them in a file, and \
             name it in input.uri"
        );
        Err(Failure::new(Reason::InvalidRequest, message))
    }

    pub fn failed(index: u64, error: Failure) -> Self {
        Self {
            index,
            error: Some(error),
            ..Self::default()
        }
    }

    fn texts(&mut self) -> impl Iterator<Item = &mut String> {
        let message = self.error.as_mut().map(|error| &mut error.message);
        self.text.iter_mut().chain(message)
    }
}

/// Brings a task's results within [`limits`](crate::limits). The longest answers are cut first.
pub(crate) fn bound(results: &mut Vec<PromptResult>) {
    results.truncate(MAX_PROMPTS);
    let mut free_bytes = MAX_RESULT_BYTES;
    for result in &mut *results {
        result.index = result.index.min(MAX_COUNT);
        result.error = result.error.take().map(Failure::bounded);
        // Part of a vector is useless, so each is kept whole or left out.
        let numbers = result.embedding.iter().copied();
        let bytes: usize = numbers.clone().map(text::number_bytes).sum();
        if bytes <= free_bytes && numbers.clone().all(f64::is_finite) {
            free_bytes -= bytes;
        } else {
            result.embedding = Vec::new();
            result.truncated = true;
        }
    }
    let texts = results.iter_mut().flat_map(PromptResult::texts);
    let sizes = texts.map(|text| text::json_bytes(text)).collect();
    let cap_bytes = text::fair_cap(sizes, free_bytes);
    for result in results {
        let cuts = (result.texts()).map(|text| text::cut_to_json_bytes(text, cap_bytes));
        result.truncated |= cuts.filter(|&cut| cut).count() > 0;
    }
}
