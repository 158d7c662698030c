//! Chooses the files of a version that the engine needs, and sees that the cache has them.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use warmset_inference::files::{self, CONFIG_FILE, SINGLE_WEIGHT_FILE, WEIGHT_INDEX_FILE};
use warmset_storage::CancelToken;

use super::cache::RepositoryCache;
use super::digest::Commit;
use super::download::{Download, OnProgress};
use super::error::{ModelError, Result};
use super::listing::{self, Listing, RemoteFile};
use super::part::Part;
use super::repository::Repository;
use super::retry::retry;
use super::stored::{ADAPTER_FILES, MAX_DESCRIPTION_BYTES, Stored};
use super::{space, whole};

pub enum Remote {
    Hub(Repository),
    Bucket(Stored),
}

/// The files of one version on the hub or in a bucket. Each is fetched when it is first needed.
pub struct Fetch<'a> {
    remote: &'a Remote,
    listing: Listing,
    is_listing_cached: bool,
    cache: &'a RepositoryCache,
    commit: &'a Commit,
    cancel: &'a CancelToken,
    on_progress: OnProgress<'a>,
    /// Verify even the files that look untouched.
    pub(crate) verifies_cache: bool,
}

impl<'a> Fetch<'a> {
    /// If the cache has the whole commit, the hub is never asked.
    pub(crate) fn new(
        remote: &'a Remote,
        cache: &'a RepositoryCache,
        commit: &'a Commit,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Self> {
        let is_whole = cache.part == Part::Whole;
        let (listing, is_listing_cached) = match (cache.listing(commit), remote) {
            (Some(cached), Remote::Hub(repository))
                if !is_whole && !cache.has_listed_subfolders(commit, &cached) =>
            {
                let model = &repository.model;
                let fuller = repository.list(commit, false).inspect_err(|error| {
                    tracing::warn!("{error}; using the cached list of {model}'s files");
                });
                fuller.map_or((cached, true), |fuller| (fuller, false))
            }
            (Some(cached), _) => (cached, true),
            (None, Remote::Bucket(stored)) => (stored.listing(), false),
            (None, Remote::Hub(repository)) => {
                (retry(cancel, || repository.list(commit, is_whole))?, false)
            }
        };
        Ok(Self {
            remote,
            listing,
            is_listing_cached,
            cache,
            commit,
            cancel,
            on_progress,
            verifies_cache: false,
        })
    }

    /// An adapter's config and its weights.
    pub fn adapter_files(&self) -> Result<[RemoteFile; 2]> {
        let find = |name| (self.listing.optional(name)?).ok_or(ModelError::NoAdapterFile(name));
        let [config, weights] = ADAPTER_FILES.map(find);
        Ok([config?, weights?])
    }

    /// Returns a folder or a file that the engine can load.
    pub(crate) fn run(&self) -> Result<PathBuf> {
        let Self { cache, commit, .. } = self;
        let mut path = cache.snapshot(commit);
        if cache.part == Part::Adapter {
            (self.adapter_files()?.iter()).try_for_each(|file| self.ensure(file))?;
            self.ensure_optional(files::ADAPTER_SUPPORT_FILES)?;
        } else if let Some(file) = self.gguf()? {
            self.ensure(&file)?;
            path.push(file.name);
        } else if cache.part == Part::Whole {
            self.ensure_all(&self.whole_files()?)?;
        } else {
            self.config()?;
            self.ensure_optional(files::SUPPORT_FILES)?;
            self.ensure_all(&self.weight_files()?)?;
        }
        if !self.is_listing_cached {
            (cache.set_listing(commit, &self.listing)).map_err(|error| cache.error(error))?;
        }
        (cache.set_reference(commit)).map_err(|error| cache.error(error))?;
        Ok(path)
    }

    pub(crate) fn whole_bytes(&self) -> Result<u64> {
        let files = match self.gguf()? {
            Some(file) => vec![file],
            None => self.whole_files()?,
        };
        Ok((files.iter()).fold(0, |sum, file| file.size_bytes.saturating_add(sum)))
    }

    fn whole_files(&self) -> Result<Vec<RemoteFile>> {
        match &whole::select(self.listing.names())[..] {
            [] => Err(ModelError::NoWeights),
            names => names.iter().map(|name| self.listing.file(name)).collect(),
        }
    }

    /// Waits for space for all of `files` first, so that nothing is evicted for a model that cannot fit.
    fn ensure_all(&self, files: &[RemoteFile]) -> Result<()> {
        let absent = files
            .iter()
            .filter(|file| !self.cache.has(self.commit, file));
        let sizes = absent.map(|file| self.cache.missing_bytes(file));
        let needed_bytes = sizes.fold(0, u64::saturating_add);
        space::wait_for(self.cache, "the model", needed_bytes, self.cancel)?;
        files.iter().try_for_each(|file| self.ensure(file))
    }

    /// Fetches those of the files `names` that this version has.
    fn ensure_optional(&self, names: &[&str]) -> Result<()> {
        let mut listed = names
            .iter()
            .filter_map(|name| self.listing.optional(name).transpose());
        listed.try_for_each(|file| self.ensure(&file?))
    }

    /// The one file that is the whole model, if its URI names one.
    pub fn gguf(&self) -> Result<Option<RemoteFile>> {
        let wanted = match self.remote {
            Remote::Hub(repository) => repository.model.file(),
            Remote::Bucket(stored) => stored.gguf_name(),
        };
        let Some(name) = wanted else {
            return listing::refuse_only_gguf(self.listing.names()).map(|()| None);
        };
        let missing = || ModelError::NoSuchGguf(listing::gguf_names(self.listing.names()));
        self.listing.optional(name)?.ok_or_else(missing).map(Some)
    }

    pub fn required(&self, name: &'static str) -> Result<RemoteFile> {
        (self.listing.optional(name)?).ok_or(ModelError::UnsupportedFormat(name))
    }

    pub fn config(&self) -> Result<Vec<u8>> {
        listing::refuse_only_adapter(self.listing.names())?;
        self.read(&self.required(CONFIG_FILE)?)
    }

    pub fn weight_files(&self) -> Result<Vec<RemoteFile>> {
        if self.listing.optional(SINGLE_WEIGHT_FILE)?.is_none()
            && let Some(index) = self.read_optional(WEIGHT_INDEX_FILE)?
        {
            let names = files::weight_files(&index)?;
            return names.iter().map(|name| self.listing.file(name)).collect();
        }
        Ok(vec![self.required(SINGLE_WEIGHT_FILE)?])
    }

    /// Some bytes of a file, without fetching the rest of it.
    pub fn part(&self, file: &RemoteFile, bytes: Range<u64>) -> Result<Vec<u8>> {
        self.cancel.check()?;
        let cached = (!self.verifies_cache).then(|| self.cache.read_blob(file, bytes.clone()));
        match (cached.flatten(), self.remote) {
            (Some(part), _) => Ok(part),
            (None, Remote::Bucket(stored)) => {
                stored.check_has(file)?;
                stored.read(&file.name, bytes)
            }
            (None, Remote::Hub(repository)) => retry(self.cancel, || {
                repository.read(self.commit, &file.name, &bytes)
            }),
        }
    }

    /// The contents of a small file that the model need not have.
    pub fn read_optional(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let file = self.listing.optional(name)?;
        file.map(|file| self.read(&file)).transpose()
    }

    pub fn read(&self, file: &RemoteFile) -> Result<Vec<u8>> {
        if file.size_bytes > MAX_DESCRIPTION_BYTES {
            return Err(ModelError::Oversized {
                name: file.name.clone(),
                max_bytes: MAX_DESCRIPTION_BYTES,
            });
        }
        self.ensure(file)?;
        fs::read(self.cache.snapshot(self.commit).join(&file.name))
            .map_err(|error| self.cache.error(error))
    }

    fn ensure(&self, file: &RemoteFile) -> Result<()> {
        let Self { cache, commit, .. } = *self;
        let on_disk = |error| cache.error(error);
        if !self.verifies_cache && cache.has(commit, file) {
            return Ok(());
        }
        let _lock = cache.lock_for_writing(self.cancel)?;
        if self.verifies_cache || !cache.has_blob(file) {
            if let Remote::Bucket(stored) = self.remote {
                stored.check_has(file)?;
            }
            let download = Download {
                cache,
                file,
                partial: &cache.open_partial(file).map_err(on_disk)?,
                cancel: self.cancel,
                on_progress: self.on_progress,
            };
            match self.remote {
                Remote::Hub(repository) => download.resume_from_hub(repository, commit)?,
                Remote::Bucket(stored) => download.copy_from_bucket(stored)?,
            }
            (cache.mark_verified(file, download.partial)).map_err(on_disk)?;
        }
        cache.link(commit, file).map_err(on_disk)
    }
}
