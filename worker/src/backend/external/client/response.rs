//! Reads a server's response within a size limit, and classifies its errors.

use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};
use warmset_openai::Rejection;

use crate::backend::external::request::Body;

/// The limit on a response that holds no image or video.
pub const MAX_BODY_BYTES: usize = 64 << 20;
/// How much of an error's text is kept.
const MAX_ERROR_BYTES: usize = 4096;
/// How vLLM and SGLang say that a request does not fit the context.
const TOO_LONG: [&str; 4] = [
    "maximum context length",
    "maximum model length",
    "model's context length",
    "max_model_len",
];
/// The codes by which they say no more than that the request is bad.
const BAD_REQUEST: [&str; 3] = ["BadRequestError", "BadRequest", "Bad Request"];

/// Why a request has no answer.
pub enum SendError {
    /// The request is at fault, and is not sent again.
    Rejected(Rejection),
    /// The server may say how long to wait.
    Busy(Option<Duration>),
    /// Either the request or the server may be at fault.
    Failed {
        /// Continues a sentence that starts with "the server". It quotes nothing.
        what: String,
        /// The server's own error, which may quote the request.
        relayed: Option<Rejection>,
    },
}

impl SendError {
    pub fn failed(what: impl Into<String>) -> Self {
        let (what, relayed) = (what.into(), None);
        Self::Failed { what, relayed }
    }

    pub fn too_large(max_bytes: usize) -> Self {
        let mebibytes = max_bytes >> 20;
        Self::failed(format!("sent more than the limit of {mebibytes} MiB"))
    }
}

impl From<reqwest::Error> for SendError {
    fn from(_: reqwest::Error) -> Self {
        Self::failed("broke off the connection")
    }
}

/// Returns the response if its status is a success.
pub async fn send(request: RequestBuilder) -> Result<Response, SendError> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    } else if let StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE = status {
        let wait = response.headers().get(RETRY_AFTER);
        let wait = wait.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        return Err(SendError::Busy(wait.map(Duration::from_secs)));
    }
    let bytes = read(response, MAX_BODY_BYTES).await?;
    let body = serde_json::from_slice(&bytes);
    let body = body.unwrap_or_else(|_| json!(String::from_utf8_lossy(&bytes)));
    Err(if status.is_client_error() {
        SendError::Rejected(relay(status, &body))
    } else {
        let (what, relayed) = (format!("answered {status}"), Some(relay(status, &body)));
        SendError::Failed { what, relayed }
    })
}

/// Servers put an error's fields under `error`, or at the top level, or send only text.
fn relay(status: StatusCode, body: &Value) -> Rejection {
    let error = body.get("error").unwrap_or(body);
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_ERROR_BYTES)].to_owned();
    let field = |name: &str| error[name].as_str().map(cut);
    let message = field("message").or_else(|| error.as_str().map(cut));
    let message = message.unwrap_or_else(|| cut(&error.to_string()));
    // Where the built-in engine has a code for the same fault, that code is used.
    let code = match field("code").or_else(|| field("type")) {
        Some(code) if BAD_REQUEST.contains(&code.as_str()) => {
            let is_too_long = TOO_LONG.iter().any(|words| message.contains(words));
            let code = is_too_long.then_some("context_length_exceeded");
            Some(code.unwrap_or("invalid_value").to_owned())
        }
        code => code,
    };
    let param = field("param").map(|it| it.trim_start_matches("body.").to_owned());
    if status == StatusCode::NOT_FOUND && error["detail"] == "Not Found" {
        let words = "it has no such 'url' for this model; check that the model is of the kind \
                     that the request needs";
        return Rejection::relayed(status.as_u16(), Some("invalid_url".into()), None, words);
    }
    Rejection::relayed(status.as_u16(), code, param, &message)
}

/// Finds an error that came with a status of success.
pub fn check_no_error(body: &Value) -> Result<(), SendError> {
    if body["error"].is_null() {
        return Ok(());
    }
    Err(SendError::Failed {
        what: "reported an error".to_owned(),
        relayed: Some(relay(StatusCode::INTERNAL_SERVER_ERROR, body)),
    })
}

pub async fn read(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, SendError> {
    let mut bytes = Vec::new();
    while let Some(block) = response.chunk().await? {
        if bytes.len() + block.len() > max_bytes {
            return Err(SendError::too_large(max_bytes));
        }
        bytes.extend(block);
    }
    Ok(bytes)
}

pub async fn read_object(response: Response, max_bytes: usize) -> Result<Body, SendError> {
    let body = serde_json::from_slice(&read(response, max_bytes).await?).unwrap_or_default();
    check_no_error(&body)?;
    match body {
        Value::Object(body) => Ok(body),
        _ => Err(SendError::failed("answered with what is not a JSON object")),
    }
}

pub fn list_in<'a>(body: &'a mut Body, name: &str) -> Result<&'a mut [Value], SendError> {
    match body.get_mut(name) {
        Some(Value::Array(items)) if !items.is_empty() && items.iter().all(Value::is_object) => {
            Ok(items)
        }
        _ => Err(SendError::failed(format!("answered with no '{name}'"))),
    }
}
