//! Output lines.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use warmset_inference::{Completion, Embeddings, FinishReason, Reply};

use super::embeddings::{self, Encoding};
use super::logprobs::{self, Logprobs};
use super::{Endpoint, Rejection};

/// How replies name the model that made them.
#[derive(Default)]
pub struct ModelName {
    pub name: String,
    /// Given as `system_fingerprint`.
    pub revision: String,
}

/// The form of reply that a request asked for.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Choices {
        endpoint: Endpoint,
        has_logprobs: bool,
    },
    Embeddings(Encoding),
}

#[derive(Serialize)]
struct Line<'a, B> {
    id: String,
    custom_id: Option<&'a str>,
    response: Option<Response<B>>,
    error: Value,
}

#[derive(Serialize)]
struct Response<B> {
    status_code: u16,
    request_id: String,
    body: B,
}

#[derive(Serialize)]
struct Answer<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'a str,
    choices: Vec<Choice<'a>>,
    usage: Value,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Message(Value),
    Text(Cow<'a, str>),
}

#[derive(Serialize)]
struct Vectors<'a> {
    object: &'static str,
    model: &'a str,
    system_fingerprint: &'a str,
    data: Vec<embeddings::Item<'a>>,
    usage: Value,
}

fn choices(first: &Completion, endpoint: Endpoint, has_logprobs: bool) -> Vec<Choice<'_>> {
    let choices = first.choices().enumerate().map(|(index, choice)| {
        let text = &choice.text;
        let (content, logprobs) = match endpoint {
            Endpoint::Chat => (
                Content::Message(json!({"role": "assistant", "content": text, "refusal": null})),
                has_logprobs.then(|| logprobs::chat(&choice.logprobs)),
            ),
            Endpoint::Completions => (
                Content::Text(match &first.echo {
                    Some(echo) => format!("{}{text}", echo.text).into(),
                    None => text.into(),
                }),
                has_logprobs.then(|| logprobs::completions(first, choice)),
            ),
        };
        Choice {
            index,
            content,
            logprobs,
            finish_reason: match choice.finish_reason {
                FinishReason::Stop => "stop",
                FinishReason::Length => "length",
            },
        }
    });
    choices.collect()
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
    /// `reply` must be to the request that asked for `shape`.
    ///
    /// # Panics
    ///
    /// If it is of the other kind.
    pub fn answer(&self, shape: Shape, model: &ModelName, reply: &Reply) -> String {
        match (shape, reply) {
            (
                Shape::Choices {
                    endpoint,
                    has_logprobs,
                },
                Reply::Completion(completion),
            ) => self.completion(endpoint, has_logprobs, model, completion),
            (Shape::Embeddings(encoding), Reply::Embeddings(embeddings)) => {
                self.embeddings(encoding, model, embeddings)
            }
            _ => unreachable!("a reply is of its request's kind"),
        }
    }

    fn embeddings(&self, encoding: Encoding, model: &ModelName, reply: &Embeddings) -> String {
        let tokens = reply.prompt_tokens;
        let body = Vectors {
            object: "list",
            model: &model.name,
            system_fingerprint: &model.revision,
            data: embeddings::items(&reply.vectors, encoding),
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        };
        self.line(Some((200, body)), Value::Null)
    }

    fn completion(
        &self,
        endpoint: Endpoint,
        has_logprobs: bool,
        model: &ModelName,
        completion: &Completion,
    ) -> String {
        let (id_prefix, object) = match endpoint {
            Endpoint::Chat => ("chatcmpl-", "chat.completion"),
            Endpoint::Completions => ("cmpl-", "text_completion"),
        };
        let (prompt_tokens, tokens) = (completion.prompt_tokens, completion.completion_tokens());
        let body = Answer {
            id: self.id(id_prefix),
            object,
            created: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs(),
            model: &model.name,
            system_fingerprint: &model.revision,
            choices: choices(completion, endpoint, has_logprobs),
            usage: json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": prompt_tokens + tokens,
            }),
        };
        self.line(Some((200, body)), Value::Null)
    }

    /// The rejection in words, with the line that it concerns.
    pub fn explain(&self, rejection: &Rejection) -> String {
        let message = rejection.message();
        match self.line_number {
            Some(number) => format!("line {number}: {message}"),
            None => format!("request {}: {message}", self.position + 1),
        }
    }

    pub fn reject(&self, rejection: &Rejection) -> String {
        let message = self.explain(rejection);
        match rejection {
            Rejection::Line { code, .. } => {
                self.line::<()>(None, json!({"code": code, "message": message}))
            }
            Rejection::Body { code, param, .. } => {
                self.refuse(400, Some(code), param.as_deref(), &message)
            }
            Rejection::Relayed {
                status,
                code,
                param,
                ..
            } => self.refuse(*status, code.as_deref(), param.as_deref(), &message),
        }
    }

    /// A line whose body a runtime's server has made.
    pub fn relay(&self, body: &impl Serialize) -> String {
        self.line(Some((200, body)), Value::Null)
    }

    fn refuse(
        &self,
        status: u16,
        code: Option<&str>,
        param: Option<&str>,
        message: &str,
    ) -> String {
        let kind = if status < 500 {
            "invalid_request_error"
        } else {
            "server_error"
        };
        let error = json!({"message": message, "type": kind, "param": param, "code": code});
        self.line(Some((status, json!({"error": error}))), Value::Null)
    }

    /// The `id` of the output line, which is its first field.
    pub fn line_id(&self) -> String {
        self.id("batch_req_")
    }

    /// `reply` is a status and a body.
    fn line<B: Serialize>(&self, reply: Option<(u16, B)>, error: Value) -> String {
        let line = Line {
            id: self.line_id(),
            custom_id: self.custom_id.as_deref(),
            response: reply.map(|(status_code, body)| Response {
                status_code,
                request_id: self.id("req_"),
                body,
            }),
            error,
        };
        serde_json::to_string(&line).expect("every key is a string")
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
