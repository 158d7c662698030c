//! Speaks `OpenAI`'s protocol to a server on loopback, and believes nothing that it has not checked.

mod media;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::Launch;
use super::call::{Answer, Api, Call, Draft, Refusal};

/// The most bytes in a reply that holds no file, and in one that does.
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_MEDIA_BYTES: usize = 512 << 20;
/// How much of an error's text is kept.
const MAX_ERROR_BYTES: usize = 4096;
/// How long a connection is kept for the next request. Servers keep theirs for longer.
const MAX_IDLE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Client {
    /// Makes a connection for each request.
    http: reqwest::Client,
    pool: reqwest::Client,
    settings: Arc<Settings>,
}

#[derive(Clone, Copy)]
pub enum Connection {
    /// Cheaper, but the server may close it just as it is used. So a failure proves nothing.
    Reused,
    Own,
}

/// What came of a probe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Soundness {
    /// The probe went through the server's queue.
    Answers,
    Responds,
    Fails,
}

struct Settings {
    origin: String,
    readiness_path: String,
    patience: Duration,
}

/// Why a request has no answer yet.
pub enum RangeRetries {
    /// It will have none.
    Refused(Refusal),
    /// The server may say how long to wait.
    Busy(Option<Duration>),
    /// The fault may be the request's or the server's.
    Failed {
        /// It reads on from "the server", and quotes nothing.
        what: String,
        said: Option<Refusal>,
    },
}

impl RangeRetries {
    fn failed(what: impl Into<String>) -> Self {
        let (what, said) = (what.into(), None);
        Self::Failed { what, said }
    }
}

impl From<reqwest::Error> for RangeRetries {
    fn from(_: reqwest::Error) -> Self {
        Self::failed("broke off the connection")
    }
}

impl Client {
    pub fn new(port: u16, launch: &Launch) -> reqwest::Result<Self> {
        warmset_storage::tls::install_provider();
        let builder = || {
            reqwest::Client::builder()
                // The image may have no TLS roots, and none are needed.
                .tls_certs_only([])
                .no_proxy()
                .redirect(Policy::none())
        };
        let settings = Arc::new(Settings {
            origin: format!("http://127.0.0.1:{port}"),
            readiness_path: launch.runtime.readiness_path().to_owned(),
            patience: Duration::from_secs(launch.runtime.hang_seconds().into()),
        });
        Ok(Self {
            http: builder().pool_max_idle_per_host(0).build()?,
            pool: builder().pool_idle_timeout(MAX_IDLE).build()?,
            settings,
        })
    }

    pub async fn is_ready(&self) -> bool {
        let request = self.http.get(self.url(&self.settings.readiness_path));
        let reply = request.timeout(self.settings.patience).send().await;
        reply.is_ok_and(|reply| reply.status().is_success())
    }

    /// Sends the simplest request, and waits for as long as the server's queue takes.
    pub async fn probe(&self, api: Api) -> Soundness {
        let Some(call) = Draft::simplest(api) else {
            return if self.is_ready().await {
                Soundness::Responds
            } else {
                Soundness::Fails
            };
        };
        match self.send(&call, Connection::Own).await {
            Ok(_) => Soundness::Answers,
            Err(RangeRetries::Refused(_) | RangeRetries::Busy(_)) => Soundness::Responds,
            Err(RangeRetries::Failed { .. }) => Soundness::Fails,
        }
    }

    /// Whether a server that has no other request can answer at all.
    pub async fn is_sound(&self, api: Api) -> bool {
        let soundness = timeout(self.settings.patience, self.probe(api)).await;
        soundness.is_ok_and(|soundness| soundness != Soundness::Fails)
    }

    pub async fn send(&self, call: &Call, connection: Connection) -> Result<Answer, RangeRetries> {
        let body = (call.streamed.as_ref()).map_or(&call.body, |(body, _)| body);
        let http = match connection {
            Connection::Reused => &self.pool,
            Connection::Own => &self.http,
        };
        let request = http.post(self.url(call.api.path())).body(body.clone());
        let reply = accepted(request.header(CONTENT_TYPE, "application/json")).await?;
        let mut body = match (call.api, &call.streamed) {
            (Api::Images, _) => return media::images(reply).await,
            (Api::Videos, _) => return media::video(self, reply).await,
            (_, Some((_, on_text))) if stream::is_one(&reply) => {
                stream::gather(reply, on_text).await?
            }
            _ => object(reply, MAX_REPLY_BYTES).await?,
        };
        let answers = match call.api {
            Api::Embeddings => "data",
            _ => "choices",
        };
        list_in(&mut body, answers)?;
        let files = Vec::new();
        Ok(Answer { body, files })
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.settings.origin)
    }
}

/// The reply, if its status says that all went well.
async fn accepted(request: RequestBuilder) -> Result<Response, RangeRetries> {
    let reply = request.send().await?;
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let wait = reply.headers().get(RETRY_AFTER);
    let wait = wait.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    if [
        StatusCode::TOO_MANY_REQUESTS,
        StatusCode::SERVICE_UNAVAILABLE,
    ]
    .contains(&status)
    {
        return Err(RangeRetries::Busy(wait.map(Duration::from_secs)));
    }
    let bytes = read(reply, MAX_REPLY_BYTES).await?;
    let body = serde_json::from_slice(&bytes);
    let body = body.unwrap_or_else(|_| json!(String::from_utf8_lossy(&bytes)));
    let said = said(status, &body);
    Err(if status.is_client_error() {
        RangeRetries::Refused(said)
    } else {
        let (what, said) = (format!("answered {status}"), Some(said));
        RangeRetries::Failed { what, said }
    })
}

/// Servers put an error's fields under `error`, or at the top, or give only a text.
fn said(status: StatusCode, body: &Value) -> Refusal {
    let error = body.get("error").unwrap_or(body);
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_ERROR_BYTES)].to_owned();
    let field = |name: &str| error[name].as_str().map(cut);
    Refusal::Said {
        status: status.as_u16(),
        code: field("code").or_else(|| field("type")),
        param: field("param"),
        message: (field("message").or_else(|| error.as_str().map(cut)))
            .unwrap_or_else(|| cut(&error.to_string())),
    }
}

/// An error that came under a status of success.
fn failure_in(body: &Value) -> RangeRetries {
    RangeRetries::Failed {
        what: "reported an error".to_owned(),
        said: Some(said(StatusCode::INTERNAL_SERVER_ERROR, body)),
    }
}

async fn read(mut reply: Response, max_bytes: usize) -> Result<Vec<u8>, RangeRetries> {
    let mut bytes = Vec::new();
    while let Some(block) = reply.chunk().await? {
        if bytes.len() + block.len() > max_bytes {
            return Err(too_long(max_bytes));
        }
        bytes.extend(block);
    }
    Ok(bytes)
}

fn too_long(max_bytes: usize) -> RangeRetries {
    RangeRetries::failed(format!(
        "sent more than the limit of {} MiB",
        max_bytes >> 20
    ))
}

async fn object(reply: Response, max_bytes: usize) -> Result<Map<String, Value>, RangeRetries> {
    match serde_json::from_slice(&read(reply, max_bytes).await?) {
        Ok(body @ Value::Object(_)) if !body["error"].is_null() => Err(failure_in(&body)),
        Ok(Value::Object(body)) => Ok(body),
        _ => Err(RangeRetries::failed(
            "answered with what is not a JSON object",
        )),
    }
}

fn list_in<'a>(
    body: &'a mut Map<String, Value>,
    name: &str,
) -> Result<&'a mut [Value], RangeRetries> {
    match body.get_mut(name) {
        Some(Value::Array(items)) if !items.is_empty() && items.iter().all(Value::is_object) => {
            Ok(items)
        }
        _ => Err(RangeRetries::failed(format!("answered with no '{name}'"))),
    }
}
