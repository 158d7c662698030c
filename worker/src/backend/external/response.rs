//! Gives a server's response the shape that the built-in engine's has.
//!
//! A field that only the server has is dropped if it is empty, and kept if it says something.

use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use warmset_batch::{Attachment, Tally};

use super::request::{Api, Body, Request, Wants};
use crate::backend::interface::Answer;

/// What vLLM adds to a response of the Responses API, in which OpenAI's own fields may be null.
const RESPONSE_EXTRAS: [&str; 4] = [
    "kv_transfer_params",
    "ec_transfer_params",
    "input_messages",
    "output_messages",
];

pub struct Response {
    api: Api,
    body: Body,
    /// Its images in order, or its video. They have been taken out of the body.
    files: Vec<Attachment>,
}

/// Puts a model's reasoning and its answer back into the one text that the model wrote.
#[derive(Default)]
pub struct Transcript {
    is_reasoning: bool,
}

impl Transcript {
    /// The text that a message, or the next part of one, adds.
    pub fn add(&mut self, message: &Value) -> String {
        let mut added = String::new();
        let parts = [
            (true, "<think>", reasoning_of(message)),
            (false, "</think>", &message["content"]),
        ];
        for (is_reasoning, tag, text) in parts {
            if let Some(text) = text.as_str().filter(|text| !text.is_empty()) {
                if std::mem::replace(&mut self.is_reasoning, is_reasoning) != is_reasoning {
                    added += tag;
                }
                added += text;
            }
        }
        added
    }
}

impl Response {
    pub fn with_files(api: Api, body: Body, files: Vec<Attachment>) -> Self {
        Self { api, body, files }
    }

    pub fn new(request: &Request, mut body: Body) -> Self {
        let (api, wants) = (request.api, request.wants);
        if api == Api::Responses {
            body.retain(|name, it| !(it.is_null() && RESPONSE_EXTRAS.contains(&&**name)));
        } else {
            body.retain(|_, value| !value.is_null());
            let usage = body.entry("usage").or_insert(json!({}));
            shape_usage(api, wants, usage);
        }
        match api {
            Api::Chat | Api::Completions => {
                for (index, choice) in objects_in(&mut body, "choices").enumerate() {
                    choice.entry("index").or_insert(json!(index));
                    shape_choice(api, wants, choice);
                }
                let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                body.entry("created").or_insert(json!(now));
            }
            Api::Embeddings => body.retain(|name, _| name != "id" && name != "created"),
            Api::Rerank => objects_in(&mut body, "results").for_each(shape_result),
            Api::Responses | Api::Images | Api::Videos => {}
        }
        Self::with_files(api, body, Vec::new())
    }

    pub fn into_answer(self) -> Answer {
        let (api, mut body, files) = (self.api, self.body, self.files);
        let counts = match api {
            Api::Responses => ["input_tokens", "output_tokens"],
            _ => ["prompt_tokens", "completion_tokens"],
        };
        let [read, written] = counts.map(|name| body.get("usage")?.get(name)?.as_u64());
        // These counts are parsed again when the line is read back, so only numbers may stay.
        match body.get_mut("usage") {
            Some(Value::Object(usage)) => usage.retain(|name, it| {
                it.is_u64() || !matches!(name.as_str(), "prompt_tokens" | "completion_tokens")
            }),
            _ => drop(body.shift_remove("usage")),
        }
        let (id_prefix, object) = match api {
            Api::Chat => (Some("chatcmpl-"), Some("chat.completion")),
            Api::Completions => (Some("cmpl-"), Some("text_completion")),
            Api::Responses => (Some("resp_"), Some("response")),
            Api::Embeddings => (None, Some("list")),
            Api::Rerank => (Some("rerank-"), None),
            Api::Images | Api::Videos => (None, None),
        };
        body.extend(object.map(|object| ("object".to_owned(), json!(object))));
        let file_bytes: usize = files.iter().map(|file| file.bytes.len()).sum();
        Answer {
            tally: Tally::answer(read.unwrap_or(0), written.unwrap_or(0)),
            bytes: serde_json::to_vec(&body).map_or(0, |bytes| bytes.len()) + file_bytes,
            render: Box::new(move |recipient, model, urls| {
                body.extend(id_prefix.map(|it| ("id".to_owned(), json!(recipient.id(it)))));
                body.insert("model".into(), json!(model.name));
                body.insert("system_fingerprint".into(), json!(model.revision));
                for (index, url) in urls.iter().enumerate() {
                    // Images are listed in `data`. A video is the whole response.
                    let image = body.get_mut("data").and_then(|data| data.get_mut(index));
                    match image.and_then(Value::as_object_mut) {
                        Some(image) => image.insert("url".into(), json!(url)),
                        None => body.insert("url".into(), json!(url)),
                    };
                }
                recipient.relay(&body)
            }),
            files,
        }
    }
}

fn objects_in<'a>(body: &'a mut Body, name: &str) -> impl Iterator<Item = &'a mut Body> + use<'a> {
    let items = body.get_mut(name).and_then(Value::as_array_mut);
    items.into_iter().flatten().filter_map(Value::as_object_mut)
}

fn shape_usage(api: Api, wants: Wants, usage: &mut Value) {
    let count = |name: &str| usage[name].as_u64();
    let generates = matches!(api, Api::Chat | Api::Completions);
    // Some servers give only a total for a request that generates nothing.
    let read = count("prompt_tokens").or(count("total_tokens").filter(|_| !generates));
    // vLLM counts a token that it generates and leaves out.
    let written = count("completion_tokens").filter(|_| generates && !wants.no_tokens);
    let (read, written) = (read.unwrap_or(0), written.unwrap_or(0));
    let Value::Object(usage) = usage else { return };
    usage.retain(|name, value| !value.is_null() && name != "completion_tokens");
    usage.insert("prompt_tokens".into(), json!(read));
    usage.extend(generates.then(|| ("completion_tokens".to_owned(), json!(written))));
    usage.insert("total_tokens".into(), json!(read.saturating_add(written)));
}

fn shape_choice(api: Api, wants: Wants, choice: &mut Body) {
    choice.retain(|name, value| match name.as_str() {
        "logprobs" | "finish_reason" => true,
        "stop_reason" => false,
        "prompt_logprobs" => wants.prompt_logprobs,
        _ => !value.is_null(),
    });
    let logprobs = choice.entry("logprobs").or_insert(Value::Null);
    if let (Api::Chat, Value::Object(logprobs)) = (api, logprobs) {
        logprobs.entry("refusal").or_insert(Value::Null);
    }
    let has_stopped = choice.get("finish_reason").is_some_and(|it| it == "stop");
    if let Some(message) = choice.get_mut("message").filter(|it| it.is_object()) {
        shape_message(wants, has_stopped, message);
    }
}

fn shape_message(wants: Wants, has_stopped: bool, message: &mut Value) {
    let has_calls = (message["tool_calls"].as_array()).is_some_and(|calls| !calls.is_empty());
    message["reasoning"] = reasoning_of(message).clone();
    if has_calls && message["content"] == "" {
        message["content"] = Value::Null;
    } else if !has_calls && message["content"].is_null() {
        // A parser takes all of the text for reasoning if the model answers without any.
        let answer = has_stopped.then(|| message["reasoning"].take());
        message["content"] = answer.filter(Value::is_string).unwrap_or(json!(""));
    }
    if wants.reasoning_in_text {
        message["content"] = Transcript::default().add(message).into();
    }
    let Value::Object(message) = message else {
        return;
    };
    message.retain(|name, it| name == "content" || !(it.is_null() || *it == json!([])));
    message.entry("role").or_insert(json!("assistant"));
    message.entry("content").or_insert(Value::Null);
    message.entry("refusal").or_insert(Value::Null);
}

/// SGLang and llama.cpp use the second name.
fn reasoning_of(message: &Value) -> &Value {
    let own = message.get("reasoning");
    own.unwrap_or(&message["reasoning_content"])
}

/// vLLM repeats a document's images, which would fill the output.
fn shape_result(result: &mut Body) {
    if let Some(Value::Object(document)) = result.get_mut("document") {
        document.shift_remove("multi_modal");
    }
}

#[cfg(test)]
mod tests;
