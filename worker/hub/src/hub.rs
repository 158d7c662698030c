//! A client of the Hugging Face hub. Each method makes one attempt.

use std::cell::OnceCell;
use std::env;
use std::error::Error;
use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderValue, RANGE};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use warmset_core::HubModel;

use super::digest::Commit;
use super::error::ModelError;
use super::listing::{self, Listing};
use super::retry::requested_wait;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const MAX_REPLY_BYTES: u64 = 64 << 20;
/// The hub allows 10,000 files in a folder, which take far fewer pages than this.
const MAX_PAGES: usize = 1000;

pub struct Hub {
    endpoint: Url,
    /// Checked on use, so that a bad one does not stop a model from elsewhere.
    token: Option<String>,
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
        let stall_timeout = match setting("HF_HUB_DOWNLOAD_TIMEOUT") {
            None => DEFAULT_STALL_TIMEOUT,
            Some(seconds) => (seconds.parse::<u32>().ok().filter(|&seconds| seconds > 0))
                .map(|seconds| Duration::from_secs(seconds.into()))
                .context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds, above 0")?,
        };
        Ok(Self {
            endpoint,
            token: setting("HF_TOKEN"),
            stall_timeout,
            client: OnceCell::new(),
        })
    }

    #[cfg(test)]
    pub fn at(endpoint: &str) -> Self {
        Self {
            endpoint: endpoint.parse().unwrap(),
            token: None,
            stall_timeout: DEFAULT_STALL_TIMEOUT,
            client: OnceCell::new(),
        }
    }

    /// The commit that the URI's revision points to now.
    pub fn resolve(&self, uri: &HubModel, timeout: Option<Duration>) -> Result<Commit, ModelError> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let url = self.api_url(uri, "revision", &[uri.revision()]);
        let timeout = timeout.unwrap_or(self.stall_timeout);
        let revision: Revision = self.parse(self.get(url, uri, |get| get.timeout(timeout))?)?;
        Commit::parse(&revision.sha).ok_or_else(|| self.unavailable("named no commit"))
    }

    pub fn list(&self, uri: &HubModel, commit: &Commit) -> Result<Listing, ModelError> {
        let mut listing = Listing::default();
        let tree = |path: &[&str]| self.api_url(uri, "tree", path);
        self.list_pages(uri, tree(&[commit.as_str()]), &mut listing)?;
        let nested: Vec<_> = listing::nested_files(listing.names()).collect();
        for (folder, _) in nested.into_iter().filter_map(|name| name.split_once('/')) {
            match self.list_pages(uri, tree(&[commit.as_str(), folder]), &mut listing) {
                Ok(()) | Err(ModelError::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(listing)
    }

    /// Every file of the commit, in any folder.
    pub fn list_whole(&self, uri: &HubModel, commit: &Commit) -> Result<Listing, ModelError> {
        let (mut url, mut listing) = (
            self.api_url(uri, "tree", &[commit.as_str()]),
            Listing::default(),
        );
        url.set_query(Some("recursive=true"));
        self.list_pages(uri, url, &mut listing).map(|()| listing)
    }

    fn list_pages(
        &self,
        uri: &HubModel,
        mut url: Url,
        listing: &mut Listing,
    ) -> Result<(), ModelError> {
        for _ in 0..MAX_PAGES {
            let reply = self.get(url.clone(), uri, |get| get)?;
            let next = next_page(&reply);
            listing.extend(self.parse(reply)?);
            match next {
                // Only the cursor is taken, because a mirror may pass on links to the hub behind it.
                Some(next) => url.set_query(next.query()),
                None => return Ok(()),
            }
        }
        Err(self.unavailable(&format!("listed more than {MAX_PAGES} pages of files")))
    }

    /// Asks for a file from `first_byte` on, up to `end` if that is given. The hub may send all
    /// of it instead, with status 200.
    pub fn open(
        &self,
        uri: &HubModel,
        commit: &Commit,
        name: &str,
        first_byte: u64,
        end: Option<u64>,
    ) -> Result<Response, ModelError> {
        let last_byte = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = format!("bytes={first_byte}-{last_byte}");
        let url = self.file_url(uri, commit, name);
        self.get(url, uri, |get| get.header(RANGE, &range))
    }

    /// A part of a file. If the hub sends all of it instead, it is hung up on after that part.
    pub fn read(
        &self,
        uri: &HubModel,
        commit: &Commit,
        name: &str,
        Range { start, end }: Range<u64>,
    ) -> Result<Vec<u8>, ModelError> {
        let mut reply = self.open(uri, commit, name, start, Some(end))?;
        let unwanted_bytes = match reply.status() {
            StatusCode::PARTIAL_CONTENT => 0,
            _ => start,
        };
        let mut part = vec![0; usize::try_from(end - start).expect("a header fits in memory")];
        io::copy(&mut reply.by_ref().take(unwanted_bytes), &mut io::sink())
            .and_then(|_| reply.read_exact(&mut part))
            .map_err(|error| {
                self.unavailable(&format!("broke off in {name} ({})", root_cause(&error)))
            })?;
        Ok(part)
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

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    fn file_url(&self, uri: &HubModel, commit: &Commit, name: &str) -> Url {
        let folder = [uri.org(), uri.name(), "resolve", commit.as_str()];
        self.url(folder.into_iter().chain(name.split('/')))
    }

    fn api_url(&self, uri: &HubModel, resource: &str, path: &[&str]) -> Url {
        let start = ["api", "models", uri.org(), uri.name(), resource];
        self.url(start.iter().chain(path).copied())
    }

    /// Follows redirects itself, so that only the endpoint sees the token. reqwest drops it on the
    /// way to a CDN, but sends it again if the CDN redirects to itself.
    fn get(
        &self,
        mut url: Url,
        uri: &HubModel,
        refine: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, ModelError> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = refine(self.client()?.get(url.clone()));
            if let Some(token) = self.token.as_ref().filter(|_| self.owns(&url)) {
                let mut secret = HeaderValue::try_from(format!("Bearer {token}"))
                    .map_err(|_| ModelError::MalformedToken)?;
                secret.set_sensitive(true);
                request = request.header(AUTHORIZATION, secret);
            }
            let reply = request.send().map_err(|error| self.unreachable(&error))?;
            match header(&reply, "location").and_then(|next| url.join(next).ok()) {
                _ if reply.status().is_success() => return Ok(reply),
                Some(next) if reply.status().is_redirection() => url = next,
                _ => return Err(self.refusal(&reply, uri)),
            }
        }
        Err(self.unavailable(&format!("redirected more than {MAX_REDIRECTS} times")))
    }

    fn owns(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    fn client(&self) -> Result<&Client, ModelError> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = self
            .build_client()
            .map_err(|error| self.unreachable(&error))?;
        Ok(self.client.get_or_init(|| client))
    }

    fn build_client(&self) -> reqwest::Result<Client> {
        // An error means only that this process has chosen its provider already.
        warmset_storage::tls::install_provider();
        let builder = || {
            Client::builder()
                .user_agent(concat!("warmset/", env!("CARGO_PKG_VERSION")))
                .redirect(Policy::none())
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

    fn unreachable(&self, error: &reqwest::Error) -> ModelError {
        let cause = root_cause(error);
        self.unavailable(&if warmset_storage::tls::is_untrusted(error) {
            format!(
                "is not trusted ({cause}); name its authority in SSL_CERT_FILE or the chart's caBundle"
            )
        } else {
            format!("cannot be reached ({cause})")
        })
    }

    fn refusal(&self, reply: &Response, uri: &HubModel) -> ModelError {
        let status = reply.status();
        let is_from_hub = self.owns(reply.url());
        match (status, header(reply, "x-error-code")) {
            (_, Some("GatedRepo")) => ModelError::Gated,
            (_, Some("RevisionNotFound")) => {
                ModelError::RevisionNotFound(uri.revision().to_owned())
            }
            (StatusCode::UNAUTHORIZED, _)
                if header(reply, "x-error-message")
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

fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn next_page(reply: &Response) -> Option<Url> {
    let links = header(reply, "link")?;
    let next = links
        .split(',')
        .find(|link| link.contains("rel=\"next\""))?;
    let (target, _) = next.trim().strip_prefix('<')?.split_once('>')?;
    reply.url().join(target).ok()
}
