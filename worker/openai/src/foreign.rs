//! Lines that were written for another service, and would be misread here.

use serde_json::{Map, Value};

use super::rejection::{Rejection, Result};

/// Refuses a line that has no `body` because it is in another provider's batch format.
pub fn check_format(line: &Map<String, Value>) -> Result<()> {
    let has = |key| line.get(key).is_some_and(Value::is_object);
    let format = if has("body") {
        return Ok(());
    } else if has("params") {
        "Anthropic's Message Batches format"
    } else if has("modelInput") {
        "Amazon Bedrock's batch format"
    } else if has("request") {
        "the batch format of Vertex AI and Gemini"
    } else {
        return Ok(());
    };
    let message = format!(
        "this is {format}; convert it to OpenAI's, in which a line has 'custom_id', 'url' and 'body'"
    );
    Err(Rejection::line("unsupported_format", message))
}

/// Refuses token ids that were made for one of OpenAI's models, since they mean other words to any
/// model that runs here.
pub fn check_token_ids(body: &Map<String, Value>) -> Result<()> {
    let model = body.get("model").and_then(Value::as_str);
    if !model.is_some_and(is_openai_model) {
        return Ok(());
    }
    let has_ids = |name: &&str| body.get(*name).is_some_and(has_numbers);
    let Some(name) = ["logit_bias", "prompt", "input", "stop_token_ids"]
        .into_iter()
        .find(has_ids)
    else {
        return Ok(());
    };
    let complaint = "has token ids, and 'model' names an OpenAI model, whose ids mean other words to \
                     this model; use this model's ids and remove 'model', or leave the ids out";
    Err(Rejection::param("invalid_value", name.into(), complaint))
}

fn has_numbers(value: &Value) -> bool {
    match value {
        Value::Number(_) => true,
        Value::Array(items) => items.iter().any(has_numbers),
        Value::Object(biases) => biases.values().any(Value::is_number),
        _ => false,
    }
}

/// Open models such as `gpt2`, `gpt-oss` and `gpt-neox` come with their own tokenizers.
fn is_openai_model(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    // Routers and fine-tunes put a prefix before the name.
    let prefixes = ["openai/", "azure/", "ft:"];
    let name = (prefixes.iter()).fold(name.as_str(), |name, it| name.trim_start_matches(it));
    let mut words = name.split(['-', ':']);
    match (words.next().unwrap_or_default(), words.next()) {
        ("gpt", Some(version)) => version.starts_with(|first| matches!(first, '3'..='9')),
        ("text", Some("embedding" | "davinci" | "curie" | "babbage" | "ada"))
        | ("chatgpt" | "codex" | "davinci" | "babbage" | "o1" | "o3" | "o4", _) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn refused_param(body: Value) -> Option<String> {
        match check_token_ids(&from_value(body).unwrap()) {
            Err(Rejection::Body { param, .. }) => param,
            _ => None,
        }
    }

    #[test]
    fn only_openais_own_models_have_foreign_ids() {
        let foreign = "gpt-4o-mini GPT-5.1 gpt-35-turbo o3 o4-mini text-embedding-3-small davinci-002 \
                       ft:gpt-4o:org::id openai/gpt-4.1 chatgpt-4o-latest";
        let open = "gpt2 openai/gpt-oss-20b gpt-neox-20b olmo o1labs/model Qwen/Qwen3-8B";
        for (names, expected) in [(foreign, true), (open, false)] {
            for name in names.split_whitespace() {
                assert_eq!(is_openai_model(name), expected, "{name}");
            }
        }
    }

    #[test]
    fn ids_are_refused_in_any_field_and_text_is_not() {
        for (name, ids, harmless) in [
            ("logit_bias", json!({"7": 1}), json!({"7": null})),
            ("prompt", json!([7]), json!("7")),
            ("input", json!(["a", [7]]), json!(["a"])),
        ] {
            let refused = refused_param(json!({"model": "gpt-4o", name: ids}));
            assert_eq!(refused.as_deref(), Some(name));
            assert_eq!(refused_param(json!({"model": "mine", name: ids})), None);
            assert_eq!(refused_param(json!({"model": "o3", name: harmless})), None);
        }
    }
}
