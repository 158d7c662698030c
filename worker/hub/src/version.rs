//! One unchanging state of a model or an adapter, and its files.

use std::fmt;
use std::path::Path;

use warmset_inference::LoadError;
use warmset_storage::{CancelToken, Location};

use super::cache::{CacheLock, RepositoryCache};
use super::digest::Commit;
use super::error::ModelError;
use super::fetch::{Fetch, OnProgress, Remote};
use super::stored::Stored;

/// What a job names a set of files for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Model,
    Blend,
    Adapter,
    /// A model for a runtime's server, which may be of any kind.
    Whole,
}

impl Part {
    /// What a message calls it.
    pub fn role(self) -> &'static str {
        match self {
            Self::Model | Self::Whole => "the model",
            Self::Adapter => "the adapter",
            Self::Blend => "the model to blend in",
        }
    }

    /// Says of an error that it is about this part, which its user calls `name`.
    pub fn blame(self, name: &impl fmt::Display, cause: ModelError) -> ModelError {
        match (self, cause) {
            (Self::Model | Self::Whole, cause)
            | (_, cause @ ModelError::Load(LoadError::Device(_))) => cause,
            (Self::Blend, cause) => ModelError::OfBlend(name.to_string(), cause.into()),
            (Self::Adapter, cause) => ModelError::OfAdapter(name.to_string(), cause.into()),
        }
    }
}

pub struct Version {
    pub commit: Commit,
    pub(super) origin: Origin,
    pub(super) part: Part,
    /// Its URI or its path.
    pub(super) name: String,
}

pub(super) enum Origin {
    Remote(Remote, RepositoryCache),
    InPlace(Stored),
}

impl Version {
    /// A folder or a GGUF file on this machine, as it is now.
    pub fn of_path(part: Part, path: &Path, cancel: &CancelToken) -> Result<Self, ModelError> {
        let gguf_name = path.file_name().filter(|_| path.is_file());
        let gguf_name = gguf_name.map(|name| name.to_string_lossy());
        let stored = Stored::find(part, Location::local(path, cancel), gguf_name.as_deref())
            .map_err(|error| part.blame(&path.display(), error))?;
        Ok(Self {
            commit: stored.fingerprint(),
            origin: Origin::InPlace(stored),
            part,
            name: path.display().to_string(),
        })
    }

    /// See [`Stored::fingerprint_v1`].
    pub fn commit_v1(&self) -> Commit {
        match &self.origin {
            Origin::InPlace(stored) | Origin::Remote(Remote::Bucket(stored), _) => {
                stored.fingerprint_v1()
            }
            Origin::Remote(Remote::Hub(..), _) => self.commit.clone(),
        }
    }

    pub fn open<'a>(
        &'a self,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Files<'a>, ModelError> {
        let place = match &self.origin {
            Origin::Remote(remote, cache) => {
                let claim = cache
                    .claim()
                    .map_err(|error| self.blame(cache.error(error)))?;
                let fetch = Fetch::new(self.part, remote, cache, &self.commit, cancel, on_progress);
                Place::Cached(fetch.map_err(|error| self.blame(error))?, claim)
            }
            Origin::InPlace(stored) => Place::InPlace(stored),
        };
        Ok(Files {
            version: self,
            place,
        })
    }

    pub fn blame(&self, error: ModelError) -> ModelError {
        self.part.blame(&self.name, error)
    }
}

/// A version's files, wherever they are so far.
pub struct Files<'a> {
    pub version: &'a Version,
    place: Place<'a>,
}

enum Place<'a> {
    Cached(Fetch<'a>, CacheLock),
    InPlace(&'a Stored),
}

impl Files<'_> {
    /// Looks at the files without fetching the weights: with `local` if they are on a file system,
    /// and with `remote` if not.
    pub fn inspect<T>(
        &mut self,
        local: impl FnOnce(&Path) -> Result<T, LoadError>,
        remote: impl FnMut(&Fetch) -> Result<T, ModelError>,
    ) -> Result<T, ModelError> {
        let found = match &mut self.place {
            Place::Cached(fetch, _) => with_second_opinion(fetch, remote),
            Place::InPlace(stored) => stored.read_in_place(|path| Ok(local(path)?)),
        };
        found.map_err(|error| self.version.blame(error))
    }

    /// The size of all that a runtime's server would be given. Nothing is fetched for it.
    pub fn size_bytes(&self) -> Result<u64, ModelError> {
        match &self.place {
            Place::Cached(fetch, _) => fetch.whole_bytes(),
            Place::InPlace(stored) => Ok(stored.size_bytes()),
        }
    }

    /// Brings the weights to this machine.
    pub fn fetch(&self) -> Result<(), ModelError> {
        match &self.place {
            Place::Cached(fetch, _) => (fetch.run().map(drop)).map_err(|e| self.version.blame(e)),
            Place::InPlace(_) => Ok(()),
        }
    }

    /// Gives `read` the files' path on this machine. Errors are the caller's to blame.
    pub fn read<T>(
        &mut self,
        mut read: impl FnMut(&Path) -> Result<T, ModelError>,
    ) -> Result<T, ModelError> {
        match &mut self.place {
            Place::Cached(fetch, _) => with_second_opinion(fetch, |fetch| read(&fetch.run()?)),
            Place::InPlace(stored) => stored.read_in_place(read),
        }
    }

    pub fn into_cache_lock(self) -> Option<CacheLock> {
        match self.place {
            Place::Cached(_, claim) => Some(claim),
            Place::InPlace(_) => None,
        }
    }
}

/// The model is blamed only once the disk and the network have been cleared of suspicion.
fn with_second_opinion<'a, T>(
    fetch: &mut Fetch<'a>,
    mut read: impl FnMut(&Fetch<'a>) -> Result<T, ModelError>,
) -> Result<T, ModelError> {
    match read(fetch) {
        Err(ModelError::Load(LoadError::Corrupt { .. } | LoadError::Io { .. })) => {
            fetch.distrusts_cache = true;
            read(fetch)
        }
        outcome => outcome,
    }
}
