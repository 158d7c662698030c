//! The hub's API for one model. Each method makes one attempt.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::RANGE;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use warmset_core::HubModel;

use super::client::{Hub, header};
use super::digest::Commit;
use super::error::{ModelError, Result};
use super::listing::{self, Listing};

/// The hub allows 10,000 files in a folder, which take far fewer pages than this.
const MAX_PAGES: usize = 1000;

pub struct Repository {
    pub hub: Arc<Hub>,
    pub model: HubModel,
}

impl Repository {
    /// The commit that the URI's revision points to at the moment.
    pub fn resolve(&self, timeout: Option<Duration>) -> Result<Commit> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let Self { hub, model } = self;
        let url = self.api_url(&["revision", model.revision()]);
        let timeout = timeout.unwrap_or(hub.stall_timeout);
        let revision: Revision = hub.parse(hub.get(url, model, |get| get.timeout(timeout))?)?;
        Commit::parse(&revision.sha).ok_or_else(|| hub.unavailable("named no commit"))
    }

    /// The files at the top, and those of every subfolder or only of those that the engine reads.
    pub fn list(&self, commit: &Commit, is_recursive: bool) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut top = self.api_url(&["tree", commit.as_str()]);
        if is_recursive {
            top.set_query(Some("recursive=true"));
            return self.list_pages(top, &mut listing).map(|()| listing);
        }
        self.list_pages(top, &mut listing)?;
        let nested = listing::nested_files(listing.names());
        for (folder, _) in nested.iter().filter_map(|name| name.split_once('/')) {
            let url = self.api_url(&["tree", commit.as_str(), folder]);
            match self.list_pages(url, &mut listing) {
                Ok(()) | Err(ModelError::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(listing)
    }

    fn list_pages(&self, mut url: Url, listing: &mut Listing) -> Result<()> {
        let Self { hub, model } = self;
        for _ in 0..MAX_PAGES {
            let reply = hub.get(url.clone(), model, |get| get)?;
            let next = next_page(&reply);
            listing.extend(hub.parse(reply)?);
            match next {
                // Only the cursor is taken, because a mirror may pass on links to the hub behind it.
                Some(next) => url.set_query(next.query()),
                None => return Ok(()),
            }
        }
        Err(hub.unavailable(&format!("listed more than {MAX_PAGES} pages of files")))
    }

    /// Asks for a file from byte `start` on, up to `end` if that is given. The hub may send all of it
    /// instead, with status 200.
    pub fn open(
        &self,
        commit: &Commit,
        name: &str,
        start: u64,
        end: Option<u64>,
    ) -> Result<Response> {
        let Self { hub, model } = self;
        let last_byte = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = format!("bytes={start}-{last_byte}");
        let folder = [model.org(), model.name(), "resolve", commit.as_str()];
        let url = hub.url(folder.into_iter().chain(name.split('/')));
        hub.get(url, model, |get| get.header(RANGE, &range))
    }

    /// A part of a file. If the hub sends all of it instead, the connection is closed after that part.
    pub fn read(&self, commit: &Commit, name: &str, bytes: &Range<u64>) -> Result<Vec<u8>> {
        let &Range { start, end } = bytes;
        let mut reply = self.open(commit, name, start, Some(end))?;
        let unwanted_bytes = match reply.status() {
            StatusCode::PARTIAL_CONTENT => 0,
            _ => start,
        };
        let mut part = vec![0; usize::try_from(end - start).expect("a header fits in memory")];
        io::copy(&mut reply.by_ref().take(unwanted_bytes), &mut io::sink())
            .and_then(|_| reply.read_exact(&mut part))
            .map_err(|error| self.hub.broke_off(name, &error))?;
        Ok(part)
    }

    fn api_url(&self, path: &[&str]) -> Url {
        let start = ["api", "models", self.model.org(), self.model.name()];
        self.hub.url(start.iter().chain(path).copied())
    }
}

fn next_page(reply: &Response) -> Option<Url> {
    let links = header(reply, "link")?;
    let next = links
        .split(',')
        .find(|link| link.contains("rel=\"next\""))?;
    let (target, _) = next.trim().strip_prefix('<')?.split_once('>')?;
    reply.url().join(target).ok()
}
