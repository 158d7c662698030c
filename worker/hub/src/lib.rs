//! From a model's URI to a loaded engine.
//!
//! ```text
//! URI ─pin─▶ Version ─┬─ with any to blend in ─open─▶ Model: outline (headers only), fetch, load
//!                     └─ an adapter's ──────measure─▶ Adapter: fetch, load
//! ```
//!
//! A model is first pinned: to its commit on the hub, or to a fingerprint of its files. All that
//! follows names that version, so a change in mid-download cannot mix two models. Files from the hub
//! or a bucket pass through a disk cache, and those on a claim are read where they lie.

mod cache;
mod digest;
mod download;
mod error;
mod fetch;
mod hub;
mod listing;
mod retry;
mod space;
mod stored;
mod version;
mod whole;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use warmset_core::{HubModel, ModelUri, is_gguf};
use warmset_storage::{CancelToken, Storage};

use self::cache::RepositoryCache;
use self::fetch::Remote;
use self::hub::Hub;
use self::retry::Backoff;
use self::stored::Stored;
use self::version::Origin;

pub use self::cache::CacheLock;
pub use self::digest::Commit;
pub use self::error::ModelError;
pub use self::fetch::{Fetch, OnProgress};
pub use self::listing::RemoteFile;
pub use self::version::{Files, Part, Version};

/// How long the hub has to answer when a cached commit could be used instead.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(3);

pub struct ModelStore {
    hub: Rc<Hub>,
    storage: Storage,
    cache_dir: PathBuf,
}

impl ModelStore {
    pub fn new(cache_dir: PathBuf, storage: Storage) -> anyhow::Result<Self> {
        Ok(Self {
            hub: Rc::new(Hub::from_env()?),
            storage,
            cache_dir,
        })
    }

    /// The version that `uri` stands for now, or else the one `wanted` and no other.
    pub fn pin(
        &self,
        part: Part,
        uri: &ModelUri,
        wanted: Option<&Commit>,
        cancel: &CancelToken,
    ) -> Result<Version, ModelError> {
        let found = self.find(part, uri, wanted, cancel);
        let (commit, origin) = found.map_err(|error| part.blame(uri, error))?;
        Ok(Version {
            commit,
            origin,
            part,
            name: uri.to_string(),
        })
    }

    fn find(
        &self,
        part: Part,
        uri: &ModelUri,
        wanted: Option<&Commit>,
        cancel: &CancelToken,
    ) -> Result<(Commit, Origin), ModelError> {
        let path = match uri {
            ModelUri::Stored(path) => path,
            ModelUri::Hub(model) => {
                let cache = RepositoryCache::of_hub(&self.cache_dir, model).used_as(part);
                let commit = match wanted {
                    Some(commit) => commit.clone(),
                    None => self.resolve(model, &cache, cancel)?,
                };
                let remote = Remote::Hub(Rc::clone(&self.hub), model.clone());
                return Ok((commit, Origin::Remote(remote, cache)));
            }
        };
        let gguf_name = is_gguf(path.path()).then(|| path.file_name());
        let stored = Stored::find(part, self.storage.locate(path, cancel)?, gguf_name)?;
        let now = stored.fingerprint();
        let commit = wanted.unwrap_or(&now).clone();
        let cache = RepositoryCache::of_bucket(&self.cache_dir, uri, &commit).used_as(part);
        let is_current = commit == now || commit == stored.fingerprint_v1();
        match path.pvc() {
            Some(_) if is_current => Ok((commit, Origin::InPlace(stored))),
            // A version that was fetched whole outlives its place in the bucket.
            None if is_current || cache.listing(&commit).is_some() => {
                Ok((commit, Origin::Remote(Remote::Bucket(stored), cache)))
            }
            _ => Err(ModelError::Changed),
        }
    }

    /// The hub's answer, or the cached one if the hub gives none. A refusal is an answer, so a model
    /// that was withdrawn does not live on in the cache.
    fn resolve(
        &self,
        model: &HubModel,
        cache: &RepositoryCache,
        cancel: &CancelToken,
    ) -> Result<Commit, ModelError> {
        if let Some(commit) = Commit::parse(model.revision()) {
            return Ok(commit);
        }
        let Some(cached) = cache.reference() else {
            return Backoff::new(cancel).run(|| self.hub.resolve(model, None));
        };
        match self.hub.resolve(model, Some(PATIENCE_WHEN_CACHED)) {
            Err(ModelError::HubUnavailable { cause, .. }) => {
                tracing::warn!("{cause}; using the cached commit {cached} of {model}");
                Ok(cached)
            }
            answer => answer,
        }
    }
}
