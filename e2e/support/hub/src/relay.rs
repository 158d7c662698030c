//! Repositories of a real hub, fetched once and then served from disk.
//!
//! A revision keeps the commit that it had when first asked for, so a warm cache needs no network.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use reqwest::blocking::Client;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::recording::Recording;
use crate::snapshot::{Entry, Snapshot};

/// A mirror may fetch a whole file itself before it sends the first byte.
const STALL_TIMEOUT: Duration = Duration::from_mins(5);

/// Keeps listings of whole trees apart from those of the top alone, which a cache may still hold.
const TREE: &str = "tree";

pub struct Relay {
    client: Client,
    upstream: String,
    cache: PathBuf,
    /// By their paths in the cache.
    recordings: Mutex<HashMap<PathBuf, Arc<Recording>>>,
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
            recordings: Mutex::default(),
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

    /// A file from byte `start` on. The first request for any range of it has all of it fetched.
    pub fn open(
        &self,
        repository: &str,
        commit: &str,
        entry: &Entry,
        start: u64,
    ) -> Result<Box<dyn Read>> {
        let destination = self.cached(&[repository, commit, &entry.path]);
        if let Ok(mut file) = File::open(&destination) {
            file.seek(SeekFrom::Start(start))?;
            return Ok(Box::new(file));
        }
        let mut recordings = (self.recordings.lock()).unwrap_or_else(PoisonError::into_inner);
        recordings.retain(|_, recording| !recording.has_ended());
        if !recordings.contains_key(&destination) {
            let url = format!(
                "{}/{repository}/resolve/{commit}/{}",
                self.upstream, entry.path
            );
            let source = self.client.get(url).send()?.error_for_status()?;
            let draft = NamedTempFile::new_in(&self.cache)?;
            let recording = Recording::start(source, draft, entry.size, destination.clone())?;
            recordings.insert(destination.clone(), recording);
        }
        Ok(Box::new(recordings[&destination].read_from(start)))
    }

    /// Names come from requests, so only their digest is used as a path.
    fn cached(&self, key: &[&str]) -> PathBuf {
        self.cache.join(hex::encode(Sha256::digest(key.join("\n"))))
    }
}
