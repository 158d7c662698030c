//! Tool calls from a model that has no tool parser of its own.

use serde_json::{Value, json};
use warmset_core::Placeholder;
use warmset_openai::Rejection;

use super::Body;
use crate::backend::external::launch::Launch;

/// Such a model cannot choose whether to call a tool. A forced call works if the server's grammar
/// guides all of it: the model would not keep to the schema, or stop after one call, by itself.
pub fn adapt(body: &mut Body, launch: &Launch) -> Result<(), Rejection> {
    if !launch.runtime.takes(Placeholder::ToolParser) || launch.parsers.tools.is_some() {
        return Ok(());
    }
    let choice = body.get("tool_choice").map_or(Some("auto"), Value::as_str);
    let is_auto = choice == Some("auto");
    let is_wanted = choice != Some("none");
    let Some(Value::Array(tools)) = body.get_mut("tools").filter(|_| is_wanted) else {
        return Ok(());
    };
    if is_auto {
        let why = "leaves the choice of a tool to a model that has no tool parser; name one in the \
                   job's model.parsers.tools, or set 'tool_choice' to \"required\" or to a function";
        return Err(Rejection::param(
            "unsupported_parameter",
            "tools".into(),
            why,
        ));
    }
    for tool in tools.iter_mut().filter(|tool| tool["type"] == "function") {
        // A chat wraps the function, and the Responses API does not.
        let is_wrapped = tool["function"].is_object();
        let function = if is_wrapped {
            &mut tool["function"]
        } else {
            tool
        };
        if function["strict"].is_null() {
            function["strict"] = json!(true);
        }
    }
    body.entry("parallel_tool_calls").or_insert(json!(false));
    Ok(())
}
