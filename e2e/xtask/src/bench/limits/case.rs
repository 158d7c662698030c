//! What the limits benchmark runs.

use serde_json::{Value, json};

/// A name, and the bodies of a batch's lines.
pub type Case = (&'static str, Vec<Value>);

pub fn chat(prompt: &str) -> Value {
    json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": 16, "seed": 1})
}
