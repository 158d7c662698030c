//! The built-in engine accepts several spellings of one request. A server is sent the one that every
//! server accepts, so that a line means the same to both.

use serde_json::{Value, json};
use warmset_core::Runtime;

use super::{Api, Body};

/// Runs before any default is added, because these fields stand for others.
pub fn rename(api: Api, body: &mut Body) {
    let aliases: &[&str] = match api {
        Api::Completions => &["max_completion_tokens"],
        Api::Responses => &["max_tokens", "max_completion_tokens"],
        _ => &[],
    };
    for limit in aliases
        .iter()
        .filter_map(|&it| body.shift_remove(it))
        .collect::<Vec<_>>()
    {
        if api == Api::Completions || !body.contains_key(api.limit_field()) {
            body.insert(api.limit_field().into(), limit);
        }
    }
    if matches!(api, Api::Embeddings | Api::Rerank) && body.get("truncate") == Some(&json!(true)) {
        body.entry("truncate_prompt_tokens").or_insert(json!(-1));
    }
}

pub fn simplify(api: Api, body: &mut Body, runtime: &Runtime) {
    // A table of requests gives each line every key that any line has, with blanks for the gaps.
    for name in ["chat_template_kwargs", "logit_bias"] {
        if let Some(Value::Object(fields)) = body.get_mut(name) {
            fields.retain(|_, value| !value.is_null());
        }
    }
    if let Some(Value::Array(stops)) = body.get_mut("stop") {
        stops.retain(|stop| stop != "");
    }
    let has_tools = body.get("tools").is_some_and(|tools| *tools != json!([]));
    body.retain(|name, value| match name.as_str() {
        "stop" => *value != "",
        "tools" => has_tools,
        "tool_choice" => has_tools || !(*value == "auto" || *value == "none"),
        "logprobs" => *value != false,
        _ => true,
    });
    if api == Api::Completions && body.get("logprobs") == Some(&json!(true)) {
        body.insert("logprobs".into(), json!(0));
    }
    if let Some(seed) = body.get("seed").and_then(Value::as_u64) {
        body.insert("seed".into(), json!(seed.cast_signed()));
    }
    let schema = (body.get_mut("response_format")).and_then(|it| it.get_mut("json_schema"));
    if let Some(Value::Object(schema)) = schema {
        schema.entry("name").or_insert(json!("response"));
    }
    // vLLM refuses these two ways to ask for the likeliest token.
    let number = |name: &str| body.get(name).and_then(Value::as_f64);
    let is_greedy = number("top_p") == Some(0.0)
        || (number("temperature") == Some(0.0) && number("n") > Some(1.0));
    if is_greedy && runtime.supports("top_k") {
        let same = [("temperature", 1), ("top_p", 1), ("top_k", 1)];
        body.extend(same.map(|(name, value)| (name.to_owned(), json!(value))));
    }
}
