//! From a model's URI to a loaded engine, by way of the hub and a disk cache.
//!
//! A revision is first pinned to its commit, and all that follows names the commit, so a push to
//! the repository in mid-download cannot mix two models.

mod cache;
mod digest;
mod download;
mod error;
mod fetch;
mod hub;
mod listing;
mod retry;

use std::path::{Path, PathBuf};
use std::time::Duration;

use warmset_core::{Footprint, ModelUri};
use warmset_engine::{Device, Engine, LoadError};

pub use self::cache::Claim;
use self::cache::RepositoryCache;
pub use self::digest::Commit;
pub use self::error::ModelError;
use self::fetch::{Fetch, OnProgress};
use self::hub::Hub;
use self::retry::Backoff;
use crate::cancel::CancelToken;

/// How long the hub has to answer when a cached commit could be used instead.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(3);

pub struct ModelStore {
    hub: Hub,
    cache_dir: PathBuf,
}

impl ModelStore {
    pub fn from_env(cache_dir: PathBuf) -> anyhow::Result<Self> {
        Ok(Self {
            hub: Hub::from_env()?,
            cache_dir,
        })
    }

    /// The commit that `uri` stands for: the hub's answer, or the cached one if the hub gives none.
    /// A refusal is an answer, so a model that was withdrawn does not live on in the cache.
    pub fn resolve(&self, uri: &ModelUri, cancel: &CancelToken) -> Result<Commit, ModelError> {
        if let Some(commit) = Commit::parse(uri.revision()) {
            return Ok(commit);
        }
        let Some(cached) = RepositoryCache::new(&self.cache_dir, uri).reference(uri.revision())
        else {
            return Backoff::new(cancel).run(|| self.hub.resolve(uri, None));
        };
        match self.hub.resolve(uri, Some(PATIENCE_WHEN_CACHED)) {
            Err(ModelError::HubUnavailable { cause, .. }) => {
                tracing::warn!("{cause}; using the cached commit {cached} of {uri}");
                Ok(cached)
            }
            answer => answer,
        }
    }

    /// Puts what the engine needs of `commit` in the cache.
    pub fn fetch<'a>(
        &'a self,
        uri: &'a ModelUri,
        commit: &'a Commit,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<FetchedModel<'a>, ModelError> {
        let cache = RepositoryCache::new(&self.cache_dir, uri);
        let claim = cache.claim().map_err(|error| cache.error(error))?;
        let fetch = Fetch {
            hub: &self.hub,
            cache,
            uri,
            commit,
            cancel,
            on_progress,
            distrusts_cache: false,
        };
        let folder = fetch.run()?;
        let cache = &fetch.cache;
        cache
            .set_reference(uri.revision(), commit)
            .map_err(|error| cache.error(error))?;
        Ok(FetchedModel {
            fetch,
            folder,
            claim,
        })
    }
}

/// A model that is on disk, with an architecture that the engine runs.
pub struct FetchedModel<'a> {
    fetch: Fetch<'a>,
    folder: PathBuf,
    claim: Claim,
}

impl FetchedModel<'_> {
    pub fn footprint(&mut self, device: &Device) -> Result<Footprint, ModelError> {
        let terms = self.read(|folder| warmset_engine::footprint(device, folder))?;
        Ok(Footprint {
            weight_bytes: terms.weight_bytes,
            workspace_bytes: terms.workspace_bytes,
            kv_bytes_per_token: terms.kv_bytes_per_token,
            max_context_length: terms.max_context_length,
            ..Footprint::default()
        })
    }

    pub fn load(&mut self, device: &Device) -> Result<Engine, ModelError> {
        self.read(|folder| Engine::load(device, folder))
    }

    pub fn into_claim(self) -> Claim {
        self.claim
    }

    fn read<T>(&mut self, read: impl Fn(&Path) -> Result<T, LoadError>) -> Result<T, ModelError> {
        match read(&self.folder) {
            // The model is blamed only once the disk has been cleared of suspicion.
            Err(LoadError::Corrupt { .. } | LoadError::Io { .. }) => {
                self.fetch.distrusts_cache = true;
                Ok(read(&self.fetch.run()?)?)
            }
            outcome => Ok(outcome?),
        }
    }
}
