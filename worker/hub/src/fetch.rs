//! Chooses the files of a version that the engine needs, and sees that the cache has them.

use std::collections::HashSet;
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
use super::remote::Remote;
use super::retry::retry;
use super::stored::{ADAPTER_FILES, MAX_DESCRIPTION_BYTES};
use super::whole;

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
                let fuller = repository.list(commit, false, cancel).inspect_err(|error| {
                    tracing::warn!("{error}; using the cached list of {model}'s files");
                });
                fuller.map_or((cached, true), |fuller| (fuller, false))
            }
            (Some(cached), _) => (cached, true),
            (None, Remote::Bucket(stored)) => (stored.listing(), false),
            (None, Remote::Hub(repository)) => (
                retry(cancel, || repository.list(commit, is_whole, cancel))?,
                false,
            ),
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
        let files = if cache.part == Part::Adapter {
            self.with_optional(self.adapter_files()?.into(), files::ADAPTER_SUPPORT_FILES)?
        } else if let Some(parts) = self.gguf()? {
            path.push(&parts[0].name);
            parts
        } else if cache.part == Part::Whole {
            self.whole_files()?
        } else {
            self.config()?;
            self.with_optional(self.weight_files()?, files::SUPPORT_FILES)?
        };
        self.ensure(&files)?;
        if !self.is_listing_cached {
            (cache.set_listing(commit, &self.listing)).map_err(|error| cache.error(error))?;
        }
        (cache.set_reference(commit)).map_err(|error| cache.error(error))?;
        Ok(path)
    }

    pub(crate) fn whole_bytes(&self) -> Result<u64> {
        let files = match self.gguf()? {
            Some(parts) => parts,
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

    /// Adds those of the files `names` that this version has.
    fn with_optional(&self, mut files: Vec<RemoteFile>, names: &[&str]) -> Result<Vec<RemoteFile>> {
        for name in names {
            files.extend(self.listing.optional(name)?);
        }
        Ok(files)
    }

    /// The GGUF file that the URI names, if it names one, and then the other parts of a split one.
    pub fn gguf(&self) -> Result<Option<Vec<RemoteFile>>> {
        let wanted = match self.remote {
            Remote::Hub(repository) => repository.model.file(),
            Remote::Bucket(stored) => stored.gguf_name(),
        };
        let Some(name) = wanted else {
            return listing::refuse_only_gguf(self.listing.names()).map(|()| None);
        };
        let find = |part: &String| {
            self.listing.optional(part)?.ok_or_else(|| {
                if part == name {
                    ModelError::NoSuchGguf(listing::gguf_names(self.listing.names()))
                } else {
                    ModelError::MissingPart(part.clone())
                }
            })
        };
        let parts = listing::gguf_parts_from_first(name)?;
        parts.iter().map(find).collect::<Result<_>>().map(Some)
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
                repository.read(self.commit, &file.name, &bytes, self.cancel)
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
        self.ensure(std::slice::from_ref(file))?;
        fs::read(self.cache.snapshot(self.commit).join(&file.name))
            .map_err(|error| self.cache.error(error))
    }

    fn ensure(&self, files: &[RemoteFile]) -> Result<()> {
        let Self { cache, commit, .. } = *self;
        let is_absent = |file: &&RemoteFile| self.verifies_cache || !cache.has(commit, file);
        if !files.iter().any(|file| is_absent(&file)) {
            return Ok(());
        }
        // A download that held this lock has left either blobs or saved ranges.
        let _lock = cache.lock_for_writing(self.cancel)?;
        let absent: Vec<_> = files.iter().filter(is_absent).collect();

        // Files with the same contents share a blob.
        let (mut wanted, mut checksums) = (absent.clone(), HashSet::new());
        wanted.retain(|file| {
            (self.verifies_cache || !cache.has_blob(file))
                && checksums.insert(file.checksum.as_str())
        });
        // Another task can then read the model's description without waiting for its weights.
        wanted.sort_by_key(|file| file.size_bytes);
        if let Remote::Bucket(stored) = self.remote {
            wanted.iter().try_for_each(|file| stored.check_has(file))?;
        }
        Download::resume(self.remote, cache, commit, &wanted, self.cancel)?
            .run(self.on_progress)?;
        let mut unlinked = absent.iter().filter(|file| !cache.has(commit, file));
        unlinked.try_for_each(|file| cache.link(commit, file).map_err(|e| cache.error(e)))
    }
}
