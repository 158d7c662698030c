//! What a line asks for that only an external runtime has.

use serde_json::{Map, Value};

const MEDIA_PARTS: [&str; 4] = ["image_url", "input_audio", "audio_url", "video_url"];

/// The feature's name. It never quotes the line. `endpoint` is the `url` without its version.
pub fn feature(endpoint: &str, body: &Map<String, Value>) -> Option<&'static str> {
    match endpoint {
        "responses" => return Some("/v1/responses"),
        "rerank" => return Some("/v1/rerank"),
        "chat/completions" => {}
        _ => return None,
    }
    let messages = items(body.get("messages"));
    let is_about_tools =
        |message: &Value| message["role"] == "tool" || !items(message.get("tool_calls")).is_empty();
    let mut parts = messages.iter().flat_map(|it| items(it.get("content")));
    if !items(body.get("tools")).is_empty() || messages.iter().any(is_about_tools) {
        Some("tools")
    } else if parts.any(|part| MEDIA_PARTS.iter().any(|kind| part["type"] == *kind)) {
        Some("images, audio or video")
    } else {
        None
    }
}

fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::Envelope;

    #[test]
    fn only_what_a_runtime_could_answer_needs_one() {
        let chat = "/v1/chat/completions";
        let with_part = |kind| json!({"messages": [{"content": [{"type": kind}]}]});
        for (url, body, feature) in [
            (chat, json!({"tools": [{}]}), Some("tools")),
            (chat, json!({"messages": [{"role": "tool"}]}), Some("tools")),
            (chat, with_part("image_url"), Some("images, audio or video")),
            ("/responses", json!({}), Some("/v1/responses")),
            ("/v1/rerank", json!({}), Some("/v1/rerank")),
            (chat, with_part("text"), None),
            (
                chat,
                json!({"tools": [], "messages": [7, {"tool_calls": null}]}),
                None,
            ),
            (
                chat,
                json!({"messages": [{"content": "tools image_url"}]}),
                None,
            ),
            ("/v1/moderations", json!({"tools": [{}]}), None),
            ("/v1/rerank", json!(null), None),
        ] {
            let envelope = Envelope::of(json!({"url": url, "body": body})).unwrap();
            assert_eq!(envelope.runtime_feature(), feature, "{url} {body}");
        }
    }
}
