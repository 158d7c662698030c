//! One unchanging state of a model or an adapter, and its files.

use std::path::Path;

use warmset_inference::LoadError;
use warmset_storage::{CancelToken, Location};

use super::cache::{CacheLock, RepositoryCache};
use super::digest::Commit;
use super::download::OnProgress;
use super::error::{ModelError, Result};
use super::fetch::Fetch;
use super::part::Part;
use super::remote::Remote;
use super::stored::Stored;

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
    pub fn of_path(part: Part, path: &Path, cancel: &CancelToken) -> Result<Self> {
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
            Origin::Remote(Remote::Hub(_), _) => self.commit.clone(),
        }
    }

    pub fn open<'a>(
        &'a self,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Files<'a>> {
        let place = match &self.origin {
            Origin::Remote(remote, cache) => {
                let lock = cache
                    .lock_in_use()
                    .map_err(|e| self.blame(cache.error(e)))?;
                let fetch = Fetch::new(remote, cache, &self.commit, cancel, on_progress);
                Place::Cached(fetch.map_err(|error| self.blame(error))?, lock)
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
        remote: impl FnMut(&Fetch) -> Result<T>,
    ) -> Result<T> {
        let found = match &mut self.place {
            Place::Cached(fetch, _) => verifying_on_failure(fetch, remote),
            Place::InPlace(stored) => stored.read_in_place(|path| Ok(local(path)?)),
        };
        found.map_err(|error| self.version.blame(error))
    }

    /// The size of all that a runtime's server would be given. Nothing is fetched for it.
    pub fn size_bytes(&self) -> Result<u64> {
        match &self.place {
            Place::Cached(fetch, _) => fetch.whole_bytes(),
            Place::InPlace(stored) => Ok(stored.size_bytes()),
        }
    }

    /// Brings the weights to this machine.
    pub fn fetch(&self) -> Result<()> {
        match &self.place {
            Place::Cached(fetch, _) => (fetch.run().map(drop)).map_err(|e| self.version.blame(e)),
            Place::InPlace(_) => Ok(()),
        }
    }

    /// Gives `read` the files' path on this machine. The caller passes any error to [`Version::blame`].
    pub fn read<T>(&mut self, mut read: impl FnMut(&Path) -> Result<T>) -> Result<T> {
        match &mut self.place {
            Place::Cached(fetch, _) => verifying_on_failure(fetch, |fetch| read(&fetch.run()?)),
            Place::InPlace(stored) => stored.read_in_place(read),
        }
    }

    pub fn into_cache_lock(self) -> Option<CacheLock> {
        match self.place {
            Place::Cached(_, lock) => Some(lock),
            Place::InPlace(_) => None,
        }
    }
}

/// If the files look damaged, verifies the cached copies and reads again, so that a bad disk or a bad
/// download is not reported as a bad model.
fn verifying_on_failure<'a, T>(
    fetch: &mut Fetch<'a>,
    mut read: impl FnMut(&Fetch<'a>) -> Result<T>,
) -> Result<T> {
    match read(fetch) {
        Err(ModelError::Load(LoadError::Corrupt { .. } | LoadError::Io { .. })) => {
            fetch.verifies_cache = true;
            read(fetch)
        }
        outcome => outcome,
    }
}
