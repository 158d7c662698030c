//! Repositories of a real hub, fetched once and then served from disk.
//!
//! A revision keeps the commit that it had when first asked for, so a warm cache needs no network.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use reqwest::blocking::Client;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::snapshot::{Entry, Snapshot};

/// A mirror may fetch a whole file itself before it sends the first byte.
const STALL_TIMEOUT: Duration = Duration::from_mins(5);

/// Keeps listings of whole trees apart from those of the top alone, which a cache may still hold.
const TREE: &str = "tree";

pub struct Relay {
    client: Client,
    upstream: String,
    cache: PathBuf,
}

impl Relay {
    pub fn new(upstream: &str, cache: PathBuf) -> Result<Self> {
        // An error means only that this process has chosen its provider already.
        #[expect(
            deprecated,
            reason = "ring is the one provider that the workspace builds"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        fs::create_dir_all(&cache)?;
        let upstream = upstream.trim_end_matches('/').to_owned();
        Ok(Self {
            client: Client::builder().timeout(STALL_TIMEOUT).build()?,
            upstream,
            cache,
        })
    }

    /// `None` if the upstream hub does not show this repository or revision.
    pub fn snapshot(&self, repository: &str, revision: &str) -> Result<Option<Snapshot>> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        if let Ok(cached) = fs::read(self.cached(&[TREE, repository, revision])) {
            return Ok(Some(serde_json::from_slice(&cached)?));
        }
        let api = format!("{}/api/models/{repository}", self.upstream);
        let reply = self
            .client
            .get(format!("{api}/revision/{revision}"))
            .send()?;
        if reply.status().is_client_error() && reply.status() != StatusCode::TOO_MANY_REQUESTS {
            return Ok(None);
        }
        let commit = reply.error_for_status()?.json::<Revision>()?.sha;
        // The first page is enough: it lists more files than any test model has.
        let tree = format!("{api}/tree/{commit}?recursive=true");
        let listing = self.client.get(tree).send()?;
        let snapshot = Snapshot {
            commit,
            entries: listing.error_for_status()?.json()?,
        };
        for name in [&snapshot.commit, revision] {
            let file = NamedTempFile::new_in(&self.cache)?;
            serde_json::to_writer(&file, &snapshot)?;
            file.persist(self.cached(&[TREE, repository, name]))?;
        }
        Ok(Some(snapshot))
    }

    pub fn open(&self, repository: &str, commit: &str, entry: &Entry) -> Result<Box<dyn Read>> {
        let destination = self.cached(&[repository, commit, &entry.path]);
        if let Ok(file) = File::open(&destination) {
            return Ok(Box::new(file));
        }
        let url = format!(
            "{}/{repository}/resolve/{commit}/{}",
            self.upstream, entry.path
        );
        Ok(Box::new(Recording {
            source: self.client.get(url).send()?.error_for_status()?,
            copy: Some(NamedTempFile::new_in(&self.cache)?),
            missing_bytes: entry.size,
            destination,
        }))
    }

    /// Names come from requests, so only their digest is used as a path.
    fn cached(&self, key: &[&str]) -> PathBuf {
        self.cache.join(hex::encode(Sha256::digest(key.join("\n"))))
    }
}

/// Passes a download on as it arrives, and keeps it once it is whole.
struct Recording<R> {
    source: R,
    copy: Option<NamedTempFile>,
    missing_bytes: u64,
    destination: PathBuf,
}

impl<R: Read> Read for Recording<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.missing_bytes = self.missing_bytes.saturating_sub(count as u64);
        if let Some(copy) = &mut self.copy {
            copy.write_all(&buffer[..count])?;
        }
        if let Some(copy) = self.copy.take_if(|_| self.missing_bytes == 0) {
            copy.persist(&self.destination)?;
        }
        Ok(count)
    }
}
