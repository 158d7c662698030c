//! Fetches files from the hosts that an admin allows.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode, Url};
use warmset_storage::{CancelToken, tls};

use super::{Error, NOT_ALLOWED};
use crate::backend::external::executor::block_on;

const TIMEOUT: Duration = Duration::from_mins(1);
const MAX_REDIRECTS: usize = 5;
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_times(3);

pub struct Web {
    hosts: Arc<[String]>,
    /// Built on first use, because that reads the system's root certificates.
    client: OnceLock<Option<Client>>,
}

impl Web {
    pub fn new(hosts: &[String]) -> Self {
        Self {
            hosts: hosts.into(),
            client: OnceLock::new(),
        }
    }

    pub fn get(&self, url: &str, max_bytes: u64, cancel: &CancelToken) -> Result<Vec<u8>, Error> {
        let url = (Url::parse(url).ok()).filter(|url| is_allowed(&self.hosts, url));
        let url = url.ok_or_else(|| Error::Refused(NOT_ALLOWED.into()))?;
        let client = self.client.get_or_init(|| self.build_client().ok());
        let client = client.as_ref().ok_or_else(|| {
            let why = "cannot be fetched, as the worker has no root certificates; set the chart's \
                       caBundle";
            Error::Refused(why.into())
        })?;
        let download = || download(client, url.clone(), max_bytes);
        let download = download.retry(RETRIES).when(is_temporary);
        match block_on(download, || cancel.check()) {
            Err(cancelled) => Err(Error::Interrupted(cancelled.into())),
            Ok(Ok(bytes)) => bytes.ok_or_else(Error::too_large),
            Ok(Err(error)) => Err(Error::Refused(explain(&error))),
        }
    }

    fn build_client(&self) -> reqwest::Result<Client> {
        tls::install_provider();
        let hosts = Arc::clone(&self.hosts);
        let redirects = Policy::custom(move |attempt| {
            if attempt.previous().len() <= MAX_REDIRECTS && is_allowed(&hosts, attempt.url()) {
                attempt.follow()
            } else {
                attempt.error("refused")
            }
        });
        let builder = Client::builder().user_agent(concat!("warmset/", env!("CARGO_PKG_VERSION")));
        builder.redirect(redirects).timeout(TIMEOUT).build()
    }
}

/// The URL that is judged is the one that is fetched, so no second parser can read it otherwise.
fn is_allowed(hosts: &[String], url: &Url) -> bool {
    let is_listed = |host: &str| hosts.iter().any(|it| it.eq_ignore_ascii_case(host));
    matches!(url.scheme(), "http" | "https")
        && url.username().is_empty()
        && url.password().is_none()
        && url.host_str().is_some_and(is_listed)
}

/// `None` if the file has more than `max_bytes`.
async fn download(client: &Client, url: Url, max_bytes: u64) -> reqwest::Result<Option<Vec<u8>>> {
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut bytes = Vec::new();
    while let Some(block) = response.chunk().await? {
        if (bytes.len() + block.len()) as u64 > max_bytes {
            return Ok(None);
        }
        bytes.extend(block);
    }
    Ok(Some(bytes))
}

fn is_temporary(error: &reqwest::Error) -> bool {
    let is_busy = |it: StatusCode| it.is_server_error() || it == StatusCode::TOO_MANY_REQUESTS;
    !error.is_redirect() && error.status().is_none_or(is_busy)
}

/// The error's own words would quote the URL.
fn explain(error: &reqwest::Error) -> String {
    let cause = match error.status() {
        Some(status) => format!("its host answers {status}; check the URL"),
        None if error.is_redirect() => format!(
            "it is redirected more than {MAX_REDIRECTS} times, or to a host that is not in the \
             runtime's mediaHosts; use the final URL"
        ),
        None if tls::is_untrusted(error) => {
            "its host is not trusted; name its authority in the chart's caBundle".to_owned()
        }
        None => "its host does not answer; check the URL and the network".to_owned(),
    };
    format!("cannot be fetched: {cause}")
}
