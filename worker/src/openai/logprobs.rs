//! Log-probabilities, which each endpoint gives in a shape of its own.

use serde_json::{Map, Value, json};
use warmset_engine::{Candidate, TokenLogprobs};

/// JSON has no infinity, so this stands for a token that is all but impossible, as at OpenAI.
const LOWEST_LOGPROB: f32 = -9999.0;

pub fn chat(steps: &[TokenLogprobs]) -> Value {
    let describe = |token: &Candidate| {
        // The text of a token that is part of a character does not tell its bytes.
        let is_whole = !token.text.contains(char::REPLACEMENT_CHARACTER);
        let bytes = is_whole.then_some(token.text.as_bytes());
        json!({"token": token.text, "logprob": logprob(token), "bytes": bytes})
    };
    let content = steps.iter().map(|step| {
        let mut entry = describe(&step.chosen);
        entry["top_logprobs"] = step.top.iter().map(describe).collect();
        entry
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}

pub fn completions(steps: &[TokenLogprobs]) -> Value {
    let chosen = || steps.iter().map(|step| &step.chosen);
    let offsets = chosen().scan(0, |next, token| {
        Some(std::mem::replace(next, *next + token.text.chars().count()))
    });
    let alternatives = steps.iter().map(|step| {
        let mut by_text = Map::new();
        for token in step.top.iter().chain([&step.chosen]) {
            // Parts of a character all print alike. The likeliest keeps the name.
            by_text.entry(&token.text).or_insert(logprob(token).into());
        }
        by_text
    });
    json!({
        "tokens": chosen().map(|token| token.text.as_str()).collect::<Value>(),
        "token_logprobs": chosen().map(logprob).collect::<Value>(),
        "top_logprobs": alternatives.collect::<Value>(),
        "text_offset": offsets.collect::<Value>(),
    })
}

fn logprob(token: &Candidate) -> f32 {
    token.logprob.max(LOWEST_LOGPROB)
}
