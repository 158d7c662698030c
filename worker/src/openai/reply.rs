//! Output lines.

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

/// The input line that an output line belongs to.
pub struct Recipient {
    /// Among the file's requests, from 0.
    pub position: u64,
    pub line_number: u64,
    pub custom_id: Option<String>,
}

impl Recipient {
    pub fn answer(&self, shape: Shape, model: &ModelName, completion: &Completion) -> String {
        let Completion {
            text,
            prompt_tokens,
            tokens,
            ..
        } = completion;
        let steps = shape.has_logprobs.then_some(&completion.logprobs[..]);
        let (id_prefix, object, mut choice) = match shape.endpoint {
            Endpoint::Chat => {
                let message = json!({"role": "assistant", "content": text, "refusal": null});
                let choice =
                    json!({"index": 0, "message": message, "logprobs": steps.map(logprobs::chat)});
                ("chatcmpl-", "chat.completion", choice)
            }
            Endpoint::Completions => {
                let choice =
                    json!({"index": 0, "text": text, "logprobs": steps.map(logprobs::completions)});
                ("cmpl-", "text_completion", choice)
            }
        };
        choice["finish_reason"] = match completion.finish_reason {
            FinishReason::Stop => "stop".into(),
            FinishReason::Length => "length".into(),
        };
        let body = json!({
            "id": self.id(id_prefix),
            "object": object,
            "created": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            "model": model.name,
            "system_fingerprint": model.commit,
            "choices": [choice],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": tokens.len(),
                "total_tokens": prompt_tokens + tokens.len(),
            },
        });
        self.line(self.response(200, body), Value::Null)
    }

    /// The rejection in words, with the line that it concerns.
    pub fn explain(&self, rejection: &Rejection) -> String {
        let (Rejection::Line { message, .. } | Rejection::Body { message, .. }) = rejection;
        format!("line {}: {message}", self.line_number)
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

    fn response(&self, status_code: u16, body: Value) -> Value {
        let mut response = json!({"status_code": status_code, "request_id": self.id("req_")});
        response["body"] = body;
        response
    }

    fn line(&self, response: Value, error: Value) -> String {
        let mut line = json!({"id": self.id("batch_req_"), "custom_id": self.custom_id});
        line["response"] = response;
        line["error"] = error;
        line.to_string()
    }

    /// Unique in the file, and the same each time that the file is run.
    fn id(&self, prefix: &str) -> String {
        let digest = Sha256::new_with_prefix(self.position.to_le_bytes())
            .chain_update(self.custom_id.as_deref().unwrap_or_default())
            .finalize();
        format!("{prefix}{}", hex::encode(&digest[..16]))
    }
}
