//! Output lines.

use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use warmset_engine::{Completion, FinishReason};

use super::{Endpoint, Rejection, logprobs};

/// How replies name the model that made them.
pub struct ModelName {
    pub name: String,
    /// The hub commit, given as `system_fingerprint`.
    pub commit: Option<String>,
}

/// The form of reply that a request asked for.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub(super) endpoint: Endpoint,
    pub(super) has_logprobs: bool,
}

impl Shape {
    fn choice(self, index: usize, completion: &Completion) -> Value {
        let text = &completion.text;
        let steps = self.has_logprobs.then_some(&completion.logprobs[..]);
        let mut choice = match self.endpoint {
            Endpoint::Chat => {
                let message = json!({"role": "assistant", "content": text, "refusal": null});
                json!({"index": index, "message": message, "logprobs": steps.map(logprobs::chat)})
            }
            Endpoint::Completions => {
                json!({"index": index, "text": text, "logprobs": steps.map(logprobs::completions)})
            }
        };
        choice["finish_reason"] = match completion.finish_reason {
            FinishReason::Stop => "stop".into(),
            FinishReason::Length => "length".into(),
        };
        choice
    }
}

/// The input line that an output line belongs to.
pub struct Recipient {
    /// Tells this batch's ids from another's.
    pub batch: Arc<str>,
    /// Among the file's requests, from 0.
    pub position: u64,
    /// `None` if the input can no longer be read.
    pub line_number: Option<u64>,
    pub custom_id: Option<String>,
}

impl Recipient {
    pub fn answer(&self, shape: Shape, model: &ModelName, completion: &Completion) -> String {
        let (id_prefix, object) = match shape.endpoint {
            Endpoint::Chat => ("chatcmpl-", "chat.completion"),
            Endpoint::Completions => ("cmpl-", "text_completion"),
        };
        let choices = completion.choices().enumerate();
        let choices = choices.map(|(index, choice)| shape.choice(index, choice));
        let (prompt_tokens, tokens) = (completion.prompt_tokens, completion.completion_tokens());
        let body = json!({
            "id": self.id(id_prefix),
            "object": object,
            "created": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            "model": model.name,
            "system_fingerprint": model.commit,
            "choices": choices.collect::<Value>(),
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": prompt_tokens + tokens,
            },
        });
        self.line(self.response(200, body), Value::Null)
    }

    /// The rejection in words, with the line that it concerns.
    pub fn explain(&self, rejection: &Rejection) -> String {
        let (Rejection::Line { message, .. } | Rejection::Body { message, .. }) = rejection;
        match self.line_number {
            Some(number) => format!("line {number}: {message}"),
            None => format!("request {}: {message}", self.position + 1),
        }
    }

    pub fn reject(&self, rejection: &Rejection) -> String {
        let message = self.explain(rejection);
        match rejection {
            Rejection::Line { code, .. } => {
                self.line(Value::Null, json!({"code": code, "message": message}))
            }
            Rejection::Body { code, param, .. } => {
                let kind = "invalid_request_error";
                let error = json!({"message": message, "type": kind, "param": param, "code": code});
                self.line(self.response(400, json!({"error": error})), Value::Null)
            }
        }
    }

    /// The `id` of the output line, which is its first field.
    pub fn line_id(&self) -> String {
        self.id("batch_req_")
    }

    fn response(&self, status_code: u16, body: Value) -> Value {
        let mut response = json!({"status_code": status_code, "request_id": self.id("req_")});
        response["body"] = body;
        response
    }

    fn line(&self, response: Value, error: Value) -> String {
        let mut line = json!({"id": self.line_id(), "custom_id": self.custom_id});
        line["response"] = response;
        line["error"] = error;
        line.to_string()
    }

    /// Unique, and the same whichever attempt makes the line.
    fn id(&self, prefix: &str) -> String {
        let digest = Sha256::new_with_prefix(self.position.to_le_bytes())
            .chain_update(self.batch.as_bytes())
            .chain_update([0])
            .chain_update(self.custom_id.as_deref().unwrap_or_default())
            .finalize();
        format!("{prefix}{}", hex::encode(&digest[..16]))
    }
}
