//! Gives a server's error replies a type. The library keeps its own type private.

use std::error::Error;
use std::iter;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use reqwest::Method;

/// A reply may quote the request, with its key id and its session token. So only its status and its
/// one-word code are kept.
#[derive(Debug, thiserror::Error)]
#[error("{status}{}{code}", if code.is_empty() { "" } else { " " })]
pub struct ErrorReply {
    pub status: u16,
    pub code: String,
}

impl ErrorReply {
    pub fn new(status: u16, body: &str) -> Self {
        let code = (body.split_once("<Code>")).and_then(|(_, rest)| rest.split_once('<'));
        let is_word =
            |code: &&str| code.len() <= 48 && code.bytes().all(|b| b.is_ascii_alphabetic());
        let code = code.map(|(code, _)| code).filter(is_word);
        Self {
            status,
            code: code.unwrap_or_default().to_owned(),
        }
    }
}

/// Makes clients that fail with an [`ErrorReply`] among their error's causes.
#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Service(client)))
    }
}

#[derive(Debug)]
struct Service(HttpClient);

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // A bulk delete and the end of a multipart upload can fail with status 200.
        let is_post = request.method() == Method::POST;
        let reply = self.0.execute(request).await?;
        let status = reply.status();
        if status.is_success() && !is_post {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        let body = body.bytes().await?;
        let text = String::from_utf8_lossy(&body).into_owned();
        if status.is_success() && !text.contains("<Error>") {
            return Ok(HttpResponse::from_parts(head, body.into()));
        }
        let reply = ErrorReply::new(status.as_u16(), &text);
        Err(HttpError::new(HttpErrorKind::Unknown, reply))
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The root cause of a request that got no whole reply.
pub fn broken_connection(error: &object_store::Error) -> Option<String> {
    let http = causes(error).find(|cause| cause.is::<HttpError>())?;
    causes(http).last().map(ToString::to_string)
}

pub fn reply(error: &object_store::Error) -> Option<&ErrorReply> {
    causes(error).find_map(|cause| cause.downcast_ref())
}
