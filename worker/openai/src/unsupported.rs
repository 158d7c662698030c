//! Fields that the engine does not act on. One passes only if it would not change the answer.

use serde_json::{Value, json};

use super::fields::Fields;
use super::rejection::{Rejection, Result, UNKNOWN_FIELD};

const MAX_QUOTED_NAME_BYTES: usize = 64;

pub const USE_RUNTIME: &str = "use an external runtime, as with runtime: vllm in a job";

pub fn no_tools() -> String {
    format!(
        "asks for tool calling, which the built-in engine does not support; ask for JSON with \
         'response_format', or {USE_RUNTIME}"
    )
}

/// What a field may hold and still have no effect.
pub enum Inert {
    Always,
    When(Vec<Value>),
    Never,
}

pub fn in_body(name: &str) -> Inert {
    Inert::When(match name {
        // The command's model wins over `model`. The others concern OpenAI's billing, records and speed.
        "model"
        | "user"
        | "metadata"
        | "store"
        | "service_tier"
        | "safety_identifier"
        | "prompt_cache_key"
        | "prompt_cache_options"
        | "prompt_cache_retention"
        | "stream_options"
        | "prediction"
        | "parallel_tool_calls" => {
            return Inert::Always;
        }
        "min_tokens" => vec![json!(0)],
        "stream"
        | "echo"
        | "continue_final_message"
        | "include_stop_str_in_output"
        | "use_beam_search" => vec![json!(false)],
        "add_generation_prompt" | "skip_special_tokens" => vec![json!(true)],
        "extra_body" => vec![json!({})],
        "tools" | "functions" | "stop_token_ids" => vec![json!([])],
        "tool_choice" | "function_call" => vec![json!("none"), json!("auto")],
        "modalities" => vec![json!(["text"])],
        "suffix" => vec![json!("")],
        _ => return Inert::Never,
    })
}

pub fn in_embedding(name: &str) -> Inert {
    match name {
        "model" | "user" => Inert::Always,
        _ => Inert::Never,
    }
}

/// The model sees none of these, and a schema is enforced whether or not it is `strict`.
pub fn beside_schema(name: &str) -> Inert {
    match name {
        "name" | "description" | "strict" => Inert::Always,
        _ => Inert::Never,
    }
}

/// An earlier reply that is pasted back as a message brings these along.
pub fn in_message(name: &str) -> Inert {
    match name {
        "annotations" | "parsed" | "cache_control" => Inert::Always,
        "refusal" => Inert::When(vec![json!("")]),
        "tool_calls" => Inert::When(vec![json!([])]),
        _ => Inert::Never,
    }
}

pub fn refuse_rest(fields: &Fields, rule: fn(&str) -> Inert) -> Result<()> {
    for (name, value) in fields.rest() {
        let complaint = match rule(name) {
            Inert::Always => continue,
            Inert::When(neutral) if neutral.iter().any(|neutral| is_same(neutral, value)) => {
                continue;
            }
            Inert::When(_) if is_about_tools(name) => no_tools(),
            Inert::When(_) if name == "extra_body" => {
                "is an argument of the `openai` package; move its fields into 'body'".to_owned()
            }
            Inert::When(neutral) => format!("is supported only as {}; remove it", neutral[0]),
            Inert::Never => UNKNOWN_FIELD.to_owned(),
        };
        let name = &name[..name.floor_char_boundary(MAX_QUOTED_NAME_BYTES)];
        return Err(Rejection::param(
            "unsupported_parameter",
            fields.path(name),
            &complaint,
        ));
    }
    Ok(())
}

fn is_about_tools(name: &str) -> bool {
    name.starts_with("tool") || name.starts_with("function")
}

/// To `serde_json`, `1` and `1.0` differ.
fn is_same(left: &Value, right: &Value) -> bool {
    left == right || (left.is_number() && left.as_f64() == right.as_f64())
}
