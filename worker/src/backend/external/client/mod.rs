//! An HTTP client for a server on loopback. It checks every response before it uses it.

mod control;
mod events;
mod media;
mod response;

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use serde_json::json;
use tokio::time::timeout;
use warmset_core::Runtime;

pub use self::events::NewText;
pub use self::response::SendError;
use self::response::{MAX_BODY_BYTES, list_in, read_object, send};
use super::request::{Api, Request};
use super::response::Response;

/// How long a connection is kept for the next request. Servers keep theirs for longer.
const MAX_IDLE: Duration = Duration::from_millis(250);
const READINESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Client {
    /// Opens a connection for each request.
    http: reqwest::Client,
    /// Cheaper, but the server may close a connection just as it is reused.
    pooled: reqwest::Client,
    origin: Arc<str>,
    readiness_url: Arc<str>,
    hang_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeResult {
    /// The probe went through the server's queue.
    Answered,
    /// The server works, but the probe did not go through its queue.
    Responded,
    Failed,
}

impl Client {
    pub fn new(port: u16, runtime: &Runtime) -> reqwest::Result<Self> {
        warmset_storage::tls::install_provider();
        // The image may have no TLS roots, and none are needed.
        let builder = || reqwest::Client::builder().tls_certs_only([]);
        let builder = || builder().no_proxy().redirect(Policy::none());
        let origin = format!("http://127.0.0.1:{port}");
        Ok(Self {
            http: builder().pool_max_idle_per_host(0).build()?,
            pooled: builder().pool_idle_timeout(MAX_IDLE).build()?,
            readiness_url: format!("{origin}{}", runtime.readiness_path()).into(),
            origin: origin.into(),
            hang_timeout: Duration::from_secs(runtime.hang_seconds().into()),
        })
    }

    pub async fn check_ready(&self) -> Result<(), SendError> {
        let request = self.http.get(&*self.readiness_url);
        send(request.timeout(self.hang_timeout)).await.map(drop)
    }

    pub async fn wait_until_ready(self) {
        let retries = ConstantBuilder::new().with_delay(READINESS_INTERVAL);
        let check = || self.check_ready();
        check.retry(retries.without_max_times()).await.ok();
    }

    /// Sends the simplest request, and waits for as long as the server's queue takes.
    pub async fn probe(&self, api: Api) -> ProbeResult {
        let Some(request) = Request::probe(api) else {
            let is_ready = self.check_ready().await;
            return is_ready.map_or(ProbeResult::Failed, |()| ProbeResult::Responded);
        };
        match self.send(&request, false, &NewText::default()).await {
            Ok(_) => ProbeResult::Answered,
            Err(SendError::Rejected(_) | SendError::Busy(_)) => ProbeResult::Responded,
            Err(SendError::Failed { .. }) => ProbeResult::Failed,
        }
    }

    /// Whether a server that has no other request can answer at all.
    pub async fn passes_probe(&self, api: Api) -> bool {
        let result = timeout(self.hang_timeout, self.probe(api)).await;
        result.is_ok_and(|result| result != ProbeResult::Failed)
    }

    pub async fn send(
        &self,
        request: &Request,
        may_reuse_connection: bool,
        new_text: &NewText,
    ) -> Result<Response, SendError> {
        let outcome = self.post(request, may_reuse_connection, new_text).await;
        if matches!(&outcome, Err(SendError::Rejected(it)) if it.is_too_long())
            && let Some(request) = request.without_default_limit()
        {
            return self.post(&request, false, new_text).await;
        }
        outcome
    }

    async fn post(
        &self,
        request: &Request,
        may_reuse_connection: bool,
        new_text: &NewText,
    ) -> Result<Response, SendError> {
        let http = if may_reuse_connection {
            &self.pooled
        } else {
            &self.http
        };
        let url = format!("{}{}", self.origin, request.api.path());
        let body = request.streaming_body.as_ref().unwrap_or(&request.body);
        let post = http.post(&url).header(CONTENT_TYPE, "application/json");
        let response = send(post.body(body.clone())).await?;
        let mut body = match request.api {
            Api::Images => return media::images(response).await,
            Api::Videos => {
                return media::video(response, &self.http, &url, self.hang_timeout).await;
            }
            _ if request.streaming_body.is_some() && events::is_stream(&response) => {
                events::collect(response, request.wants, new_text).await?
            }
            _ => read_object(response, MAX_BODY_BYTES).await?,
        };
        match request.api {
            Api::Embeddings => drop(list_in(&mut body, "data")?),
            Api::Rerank => drop(list_in(&mut body, "results")?),
            // It is empty if the model ends its turn at once.
            Api::Responses if body.get("output") == Some(&json!([])) => {}
            Api::Responses => drop(list_in(&mut body, "output")?),
            _ => drop(list_in(&mut body, "choices")?),
        }
        Ok(Response::new(request, body))
    }
}
