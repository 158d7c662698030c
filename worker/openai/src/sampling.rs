//! The fields of a body that change the model's logits: OpenAI's, and those that vLLM adds.

use std::collections::BTreeMap;

use serde_json::Value;
use warmset_inference::{LogitsProcessors, Sampling};

use super::fields::{Fields, integer};
use super::rejection::Result;

/// The fields that a model has no default for.
pub fn logits_processors(body: &mut Fields) -> Result<LogitsProcessors> {
    let usual = LogitsProcessors::default();
    let biases = "an object that gives token ids a number from -100 to 100";
    Ok(LogitsProcessors {
        logit_bias: (body.take_as("logit_bias", biases, |value| logit_bias(&value))?)
            .unwrap_or_default(),
        frequency_penalty: (body.number("frequency_penalty", -2.0..=2.0)?)
            .unwrap_or(usual.frequency_penalty),
        presence_penalty: (body.number("presence_penalty", -2.0..=2.0)?)
            .unwrap_or(usual.presence_penalty),
        ..usual
    })
}

/// The fields that a model may have a default for.
pub fn take(body: &mut Fields) -> Result<Sampling> {
    let top_k = "a whole number above 0, or else 0 or -1 for no limit";
    Ok(Sampling {
        temperature: body.number("temperature", 0.0..=2.0)?,
        top_p: body.number("top_p", 0.0..=1.0)?,
        top_k: body.take_as("top_k", top_k, |value| {
            (integer(&value)?.try_into().ok()).filter(|&count| count >= -1)
        })?,
        min_p: body.number("min_p", 0.0..=1.0)?,
        repetition_penalty: body.number("repetition_penalty", 0.01..=2.0)?,
        ..Sampling::default()
    })
}

/// A table of requests gives each line every key that any line has, with nulls for the gaps.
fn logit_bias(value: &Value) -> Option<BTreeMap<u32, f32>> {
    let given = value
        .as_object()?
        .iter()
        .filter(|(_, bias)| !bias.is_null());
    given
        .map(|(token, bias)| {
            let bias: f32 = serde_json::from_value(bias.clone()).ok()?;
            (bias.abs() <= 100.0).then_some((token.parse().ok()?, bias))
        })
        .collect()
}
