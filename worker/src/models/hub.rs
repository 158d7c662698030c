//! A client of the Hugging Face hub. Each method makes one attempt.

use std::cell::OnceCell;
use std::env;
use std::error::Error;
use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderValue, LINK, RANGE};
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use warmset_core::ModelUri;

use super::digest::Commit;
use super::error::ModelError;
use super::listing::Listing;
use super::retry::requested_wait;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 64 << 20;
/// The hub lists 1,000 files a page, and allows 10,000 in a folder.
const MAX_PAGES: usize = 100;

pub struct Hub {
    endpoint: Url,
    authorization: Option<HeaderValue>,
    stall_timeout: Duration,
    /// Built on first use: it reads the system's certificates, which a cached commit never needs.
    client: OnceCell<Client>,
}

impl Hub {
    /// Reads the variables that the hub's own clients read.
    pub fn from_env() -> anyhow::Result<Self> {
        let setting = |name| {
            let value = env::var(name).ok()?;
            Some(value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let endpoint = Url::parse(
            setting("HF_ENDPOINT")
                .as_deref()
                .unwrap_or(DEFAULT_ENDPOINT),
        )
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .with_context(|| format!("HF_ENDPOINT must be a URL such as {DEFAULT_ENDPOINT}"))?;
        let mut authorization = setting("HF_TOKEN")
            .map(|token| HeaderValue::try_from(format!("Bearer {token}")))
            .transpose()
            .context("HF_TOKEN holds a character that no token has; copy it again")?;
        if let Some(secret) = &mut authorization {
            secret.set_sensitive(true);
        }
        let stall_timeout = match setting("HF_HUB_DOWNLOAD_TIMEOUT") {
            None => DEFAULT_STALL_TIMEOUT,
            Some(seconds) => (seconds.parse::<u32>().ok().filter(|&seconds| seconds > 0))
                .map(|seconds| Duration::from_secs(seconds.into()))
                .context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds, above 0")?,
        };
        Ok(Self {
            endpoint,
            authorization,
            stall_timeout,
            client: OnceCell::new(),
        })
    }

    /// The commit that the URI's revision points to now.
    pub fn resolve(&self, uri: &ModelUri, timeout: Option<Duration>) -> Result<Commit, ModelError> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let url = self.url(&[
            "api",
            "models",
            uri.org(),
            uri.name(),
            "revision",
            uri.revision(),
        ]);
        let request = self
            .get(url)?
            .timeout(timeout.unwrap_or(self.stall_timeout));
        let revision: Revision = self.parse(self.send(request, uri)?)?;
        Commit::parse(&revision.sha).ok_or_else(|| self.unavailable("named no commit"))
    }

    pub fn list(&self, uri: &ModelUri, commit: &Commit) -> Result<Listing, ModelError> {
        let mut url = self.url(&[
            "api",
            "models",
            uri.org(),
            uri.name(),
            "tree",
            commit.as_str(),
        ]);
        let mut listing = Listing::default();
        for _ in 0..MAX_PAGES {
            let reply = self.send(self.get(url.clone())?, uri)?;
            let next = next_page(&reply);
            listing.extend(self.parse(reply)?);
            match next {
                // Only the cursor is taken, so that a link cannot lead the token to another host.
                Some(next) => url.set_query(next.query()),
                None => return Ok(listing),
            }
        }
        Err(self.unavailable(&format!("listed more than {MAX_PAGES} pages of files")))
    }

    /// Asks for a file from `first_byte` on. The hub may send all of it instead, with status 200.
    /// A redirect to another origin, as to the hub's CDN, is followed without the token.
    pub fn open(
        &self,
        uri: &ModelUri,
        commit: &Commit,
        name: &str,
        first_byte: u64,
    ) -> Result<Response, ModelError> {
        let mut request =
            self.get(self.url(&[uri.org(), uri.name(), "resolve", commit.as_str(), name]))?;
        if first_byte > 0 {
            request = request.header(RANGE, format!("bytes={first_byte}-"));
        }
        self.send(request, uri)
    }

    /// A failure that may pass. `what` continues "the hub at HOST ...".
    pub fn unavailable(&self, what: &str) -> ModelError {
        self.unavailable_for(what, None)
    }

    fn unavailable_for(&self, what: &str, retry_after: Option<Duration>) -> ModelError {
        // The origin leaves out any password in the endpoint.
        let cause = format!(
            "the hub at {} {what}",
            self.endpoint.origin().ascii_serialization()
        );
        ModelError::HubUnavailable { cause, retry_after }
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    fn get(&self, url: Url) -> Result<RequestBuilder, ModelError> {
        let client = if let Some(client) = self.client.get() {
            client
        } else {
            let client = self
                .build_client()
                .map_err(|error| self.unreachable(&error))?;
            self.client.get_or_init(|| client)
        };
        Ok(match &self.authorization {
            Some(secret) => client.get(url).header(AUTHORIZATION, secret),
            None => client.get(url),
        })
    }

    fn build_client(&self) -> reqwest::Result<Client> {
        // An error means only that this process has chosen its provider already.
        #[expect(
            deprecated,
            reason = "ring is the one provider that the workspace builds"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = || {
            Client::builder()
                .user_agent(concat!("warmset/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                // The blocking client applies this to each read, not to the whole body.
                .timeout(self.stall_timeout)
        };
        builder()
            .build()
            .or_else(|error| match self.endpoint.scheme() {
                // A system with no root certificates can still use a mirror that has no TLS.
                "http" => builder().tls_certs_only([]).build(),
                _ => Err(error),
            })
    }

    fn send(&self, request: RequestBuilder, uri: &ModelUri) -> Result<Response, ModelError> {
        let reply = request.send().map_err(|error| self.unreachable(&error))?;
        if reply.status().is_success() {
            Ok(reply)
        } else {
            Err(self.refusal(&reply, uri))
        }
    }

    fn unreachable(&self, error: &reqwest::Error) -> ModelError {
        self.unavailable(&format!("cannot be reached ({})", root_cause(error)))
    }

    fn refusal(&self, reply: &Response, uri: &ModelUri) -> ModelError {
        let header = |name| {
            reply
                .headers()
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        let status = reply.status();
        let is_from_hub = reply.url().origin() == self.endpoint.origin();
        match (status, header("x-error-code")) {
            (_, Some("GatedRepo")) => ModelError::Gated,
            (_, Some("RevisionNotFound")) => {
                ModelError::RevisionNotFound(uri.revision().to_owned())
            }
            (StatusCode::UNAUTHORIZED, _)
                if header("x-error-message")
                    == Some("Invalid credentials in Authorization header") =>
            {
                ModelError::BadToken
            }
            // The hub answers 401 both for a repository that is private and for one that is not there.
            (StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND, _) if is_from_hub => {
                ModelError::NotFound
            }
            (StatusCode::FORBIDDEN, _) if is_from_hub => ModelError::Forbidden,
            _ => {
                let wait = requested_wait(reply.headers(), SystemTime::now());
                let asked =
                    wait.map(|wait| format!(", and asks for a wait of {} s", wait.as_secs()));
                self.unavailable_for(
                    &format!("answered {status}{}", asked.unwrap_or_default()),
                    wait,
                )
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self, reply: Response) -> Result<T, ModelError> {
        let mut body = Vec::new();
        (reply.take(MAX_REPLY_BYTES).read_to_end(&mut body))
            .map_err(|error| self.unavailable(&format!("broke off ({})", root_cause(&error))))?;
        serde_json::from_slice(&body)
            .map_err(|_| self.unavailable("did not answer in the hub's API"))
    }
}

/// The innermost error is the telling one, and unlike the outer ones it quotes no signed URL.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn next_page(reply: &Response) -> Option<Url> {
    let links = reply.headers().get(LINK)?.to_str().ok()?;
    let next = links
        .split(',')
        .find(|link| link.contains("rel=\"next\""))?;
    let (target, _) = next.trim().strip_prefix('<')?.split_once('>')?;
    reply.url().join(target).ok()
}
