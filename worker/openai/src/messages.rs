//! The `messages` of a chat request.

use serde_json::Value;
use warmset_inference::Message;

use super::fields::Fields;
use super::rejection::{Rejection, Result};
use super::unsupported;

/// `system` goes before a conversation that has no system message of its own.
pub fn take(body: &mut Fields, system: Option<&str>) -> Result<Vec<Message>> {
    let mut messages = conversation(body)?;
    if let Some(system) = system
        && messages.iter().all(|message| message.role != "system")
    {
        messages.insert(0, Message::new("system", system));
    }
    Ok(messages)
}

fn conversation(body: &mut Fields) -> Result<Vec<Message>> {
    match body.require("messages")? {
        Value::Array(messages) if !messages.is_empty() => (messages.into_iter().enumerate())
            .map(|(index, value)| message(Fields::of(format!("messages[{index}]"), value)?))
            .collect(),
        _ => Err(body.invalid("messages", "a list of at least one message")),
    }
}

fn message(mut fields: Fields) -> Result<Message> {
    let role = match fields.require("role")?.as_str() {
        // Chat templates know only the older name.
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        Some("tool" | "function") => {
            let complaint = &unsupported::no_tools();
            let role = fields.path("role");
            return Err(Rejection::param("unsupported_parameter", role, complaint));
        }
        _ => {
            return Err(fields.invalid(
                "role",
                "\"system\", \"developer\", \"user\" or \"assistant\"",
            ));
        }
    };
    // The rest is looked at first: a call to a tool has no content, and that is not its fault.
    let mut content = fields.require("content");
    if content.is_err()
        && let Some(refusal) = fields.take("refusal")
    {
        content = Ok(refusal);
    }
    let name = fields.take_as("name", "a string", |name| serde_json::from_value(name).ok())?;
    unsupported::refuse_rest(&fields, unsupported::in_message)?;
    let content = match content? {
        Value::String(text) => text,
        Value::Array(parts) => {
            let texts = parts.into_iter().enumerate().map(|(index, part)| {
                text_part(Fields::of(fields.path(&format!("content[{index}]")), part)?)
            });
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        _ => return Err(fields.invalid("content", "a string or a list of text parts")),
    };
    Ok(Message {
        name,
        ..Message::new(role, content)
    })
}

fn text_part(mut part: Fields) -> Result<String> {
    if part.require("type")? != "text" {
        let expected = format!(
            "\"text\" on the built-in engine; for images, audio and video, {}",
            unsupported::USE_RUNTIME
        );
        return Err(part.invalid("type", &expected));
    }
    match part.require("text")? {
        Value::String(text) => Ok(text),
        _ => Err(part.invalid("text", "a string")),
    }
}
