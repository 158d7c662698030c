//! What a server would ignore, or must not be asked to do.

use serde_json::{Value, json};
use warmset_openai::Rejection;

use super::{Api, Body};
use crate::backend::external::launch::Launch;

/// The fields of the Responses API that need a server to remember an earlier request.
const STATEFUL_FIELDS: [&str; 3] = ["previous_response_id", "conversation", "background"];
/// A server would run any other kind of tool itself, or drop it.
const CALLERS_TOOLS: [&str; 3] = ["function", "custom", "namespace"];

pub fn check(api: Api, body: &Body, launch: &Launch) -> Result<(), Rejection> {
    let refuse = |name: &str, why| Err(Rejection::param("unsupported_parameter", name.into(), why));
    let is_set = |name: &&str| body.get(*name).is_some_and(|it| !is_neutral(name, it));
    let unsupported = &launch.runtime.unsupported_fields;
    if let Some(name) = unsupported.iter().map(String::as_str).find(is_set) {
        let why = "would be ignored by this runtime's server; remove it, or use another runtime";
        return refuse(name, why);
    }
    let tools = body.get("tools").and_then(Value::as_array);
    if api == Api::Responses {
        if let Some(name) = STATEFUL_FIELDS.into_iter().find(is_set) {
            let why = "needs stored responses, and a batch stores none; remove it, and put the \
                       whole conversation in 'input'";
            return refuse(name, why);
        }
        let is_callers = |tool: &Value| CALLERS_TOOLS.iter().any(|&kind| tool["type"] == kind);
        if tools.is_some_and(|tools| !tools.iter().all(is_callers)) {
            let why = "has a tool that the server would have to run; use only function tools";
            return refuse("tools", why);
        }
    }
    Ok(())
}

/// Whether the field asks for what a server does without it.
fn is_neutral(name: &str, value: &Value) -> bool {
    match name {
        "best_of" | "n" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "min_tokens" => value.as_u64() == Some(0),
        "function_call" => value == "none" || value == "auto",
        _ => [json!(false), json!(""), json!([]), json!({})].contains(value),
    }
}
