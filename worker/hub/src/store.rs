//! Pins a URI to one version of a model.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warmset_core::{ModelUri, is_gguf};
use warmset_storage::{CancelToken, Storage};

use super::cache::RepositoryCache;
use super::client::Hub;
use super::digest::Commit;
use super::error::{ModelError, Result};
use super::part::Part;
use super::remote::Remote;
use super::repository::Repository;
use super::retry::retry;
use super::stored::Stored;
use super::version::{Origin, Version};

/// How long the hub has to answer when a cached commit could be used instead.
const TIMEOUT_WHEN_CACHED: Duration = Duration::from_secs(3);

pub struct ModelStore {
    hub: Arc<Hub>,
    storage: Storage,
    cache_dir: PathBuf,
}

impl ModelStore {
    pub fn new(cache_dir: PathBuf, storage: Storage) -> anyhow::Result<Self> {
        Ok(Self {
            hub: Arc::new(Hub::from_env()?),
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
    ) -> Result<Version> {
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
    ) -> Result<(Commit, Origin)> {
        let path = match uri {
            ModelUri::Stored(path) => path,
            ModelUri::Hub(model) => {
                let cache = RepositoryCache::of_hub(&self.cache_dir, model, part);
                let repository = Repository::new(Arc::clone(&self.hub), model.clone());
                let commit = match wanted {
                    Some(commit) => commit.clone(),
                    None => resolve(&repository, &cache, cancel)?,
                };
                return Ok((commit, Origin::Remote(Remote::Hub(repository), cache)));
            }
        };
        let gguf_name = is_gguf(path.path()).then(|| path.file_name());
        let stored = Stored::find(part, self.storage.locate(path, cancel)?, gguf_name)?;
        let now = stored.fingerprint();
        let commit = wanted.unwrap_or(&now).clone();
        let cache = RepositoryCache::of_bucket(&self.cache_dir, uri, &commit, part);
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
}

/// The hub's answer, or the cached one if the hub gives none. A refusal is an answer, so a model that
/// was withdrawn does not live on in the cache.
fn resolve(
    repository: &Repository,
    cache: &RepositoryCache,
    cancel: &CancelToken,
) -> Result<Commit> {
    let model = &repository.model;
    if let Some(commit) = Commit::parse(model.revision()) {
        return Ok(commit);
    }
    let Some(cached) = cache.reference() else {
        return retry(cancel, || repository.resolve(None, cancel));
    };
    match repository.resolve(Some(TIMEOUT_WHEN_CACHED), cancel) {
        Err(ModelError::HubUnavailable { cause, .. }) => {
            tracing::warn!("{cause}; using the cached commit {cached} of {model}");
            Ok(cached)
        }
        answer => answer,
    }
}
