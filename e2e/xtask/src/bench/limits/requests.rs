//! Lines that are as large as a line may be, or that ask for as much as a line may.

use serde_json::{Value, json};

use super::case::{Case, chat};

/// A little under the limit on a line.
const LINE_BYTES: usize = 8_280_000;

pub(super) fn cases() -> Vec<Case> {
    let cases = prompts().into_iter().chain(fields()).chain(answers());
    cases.map(|(name, body)| (name, vec![body])).collect()
}

/// An ordinary chat with these fields.
fn with<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let mut body = chat("Hello");
    for (name, value) in fields {
        body[name] = value;
    }
    body
}

fn numbered(count: usize) -> Value {
    (0..count).map(|key| (key.to_string(), 1)).collect()
}

fn prompts() -> Vec<(&'static str, Value)> {
    let message = |content: Value| json!({"role": "user", "content": content});
    let parts = vec![json!({"type": "text", "text": "a"}); 199_000];
    vec![
        ("a prompt of 7.9 MiB", chat(&"1,".repeat(LINE_BYTES / 2))),
        (
            "a prompt that quotes special tokens",
            chat(&("<|end|>".repeat(130_000) + &"1,".repeat(3_000_000))),
        ),
        (
            "130,000 messages",
            with([("messages", vec![message("a".into()); 130_000].into())]),
        ),
        (
            "199,000 parts of a message",
            with([("messages", json!([message(parts.into())]))]),
        ),
    ]
}

fn fields() -> Vec<(&'static str, Value)> {
    // These are just within the limits on a line's values, so they are parsed.
    let objects = || json!({"a": vec![json!({"a": "b"}); 199_000], "b": vec!["a"; 600_000]});
    let nested = (0..120).fold(json!(0), |inner, _| json!({"a": inner}));
    vec![
        (
            "7.9 MiB of numbers in metadata",
            with([("metadata", json!({"a": vec![0; LINE_BYTES / 2]}))]),
        ),
        (
            "7.9 MiB of lists in metadata",
            with([("metadata", json!({"a": vec![[0]; LINE_BYTES / 4]}))]),
        ),
        (
            "199,000 objects in metadata",
            with([("metadata", objects())]),
        ),
        (
            "deep objects in metadata",
            with([("metadata", json!({"a": vec![nested; 1650]}))]),
        ),
        (
            "199,000 objects for the template",
            with([("chat_template_kwargs", objects())]),
        ),
        (
            "1,190,000 stop strings",
            with([("stop", vec!["a"; 1_190_000].into())]),
        ),
        ("590,000 biases", with([("logit_bias", numbered(590_000))])),
    ]
}

fn answers() -> Vec<(&'static str, Value)> {
    let mut long = chat(&"1,".repeat(65_000));
    long["n"] = 128.into();
    let scored = with([
        ("n", 128.into()),
        ("max_tokens", 372.into()),
        ("ignore_eos", true.into()),
        ("logprobs", true.into()),
        ("top_logprobs", 20.into()),
    ]);
    vec![
        ("128 choices for a long prompt", long),
        ("a million log-probabilities", scored),
    ]
}
