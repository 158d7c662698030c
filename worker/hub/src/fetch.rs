//! Chooses the files of a version that the engine needs, and sees that the cache has them.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use warmset_core::HubModel;
use warmset_inference::files::{
    ADAPTER_SUPPORT_FILES, CONFIG_FILE, SINGLE_WEIGHT_FILE, SUPPORT_FILES, WEIGHT_INDEX_FILE,
};
use warmset_storage::CancelToken;

use super::cache::RepositoryCache;
use super::digest::Commit;
use super::download::download;
use super::error::ModelError;
use super::hub::Hub;
use super::listing::{self, Listing, RemoteFile};
use super::retry::Backoff;
use super::stored::{ADAPTER_FILES, Stored};
use super::version::Part;
use super::whole;

/// The most that is read into memory of a configuration or an index. Real ones stay under 10 MiB.
pub const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;

/// Is told a file's name, the bytes fetched so far, and its size.
pub type OnProgress<'a> = &'a dyn Fn(&str, u64, u64);

pub enum Remote {
    Hub(Rc<Hub>, HubModel),
    Bucket(Stored),
}

pub struct Fetch<'a> {
    purpose: Part,
    remote: &'a Remote,
    listing: Listing,
    is_listing_cached: bool,
    pub(crate) cache: &'a RepositoryCache,
    pub(crate) commit: &'a Commit,
    pub(crate) cancel: &'a CancelToken,
    pub(crate) on_progress: OnProgress<'a>,
    /// Verify even the files that look untouched.
    pub(crate) distrusts_cache: bool,
}

impl<'a> Fetch<'a> {
    /// If the cache has the whole commit, the hub is not asked, now or later.
    pub(crate) fn new(
        purpose: Part,
        remote: &'a Remote,
        cache: &'a RepositoryCache,
        commit: &'a Commit,
        cancel: &'a CancelToken,
        on_progress: OnProgress<'a>,
    ) -> Result<Self, ModelError> {
        let mut cached = cache.listing(commit);
        let mut is_listing_cached = cached.is_some();
        if let (Some(listing), Remote::Hub(hub, model)) = (&mut cached, remote)
            && purpose != Part::Whole
            && !cache.has_listed_subfolders(commit, listing)
        {
            match hub.list(model, commit) {
                Ok(fuller) => (*listing, is_listing_cached) = (fuller, false),
                Err(error) => tracing::warn!("{error}; using the cached list of {model}'s files"),
            }
        }
        Ok(Self {
            is_listing_cached,
            listing: match (cached, remote) {
                (Some(listing), _) => listing,
                (None, Remote::Bucket(stored)) => stored.listing(),
                (None, Remote::Hub(hub, model)) if purpose == Part::Whole => {
                    Backoff::new(cancel).run(|| hub.list_whole(model, commit))?
                }
                (None, Remote::Hub(hub, model)) => {
                    Backoff::new(cancel).run(|| hub.list(model, commit))?
                }
            },
            purpose,
            remote,
            cache,
            commit,
            cancel,
            on_progress,
            distrusts_cache: false,
        })
    }

    pub fn adapter_files(&self) -> Result<[RemoteFile; 2], ModelError> {
        let [config, weights] = ADAPTER_FILES.map(|name| {
            if !self.listing.contains(name) {
                return Err(ModelError::NoAdapterFile(name));
            }
            self.listing.file(name)
        });
        Ok([config?, weights?])
    }

    /// Returns a folder or a file that the engine can load.
    pub(crate) fn run(&self) -> Result<PathBuf, ModelError> {
        let Self { cache, commit, .. } = self;
        let mut path = cache.snapshot(commit);
        if self.purpose == Part::Adapter {
            (self.adapter_files()?.iter()).try_for_each(|file| self.ensure(file))?;
            self.ensure_listed(ADAPTER_SUPPORT_FILES)?;
        } else if let Some(file) = self.gguf()? {
            self.ensure(&file)?;
            path.push(file.name);
        } else if self.purpose == Part::Whole {
            self.ensure_all(&self.whole_files()?)?;
        } else {
            self.ensure_folder()?;
        }
        if !self.is_listing_cached {
            (cache.set_listing(commit, &self.listing)).map_err(|error| cache.error(error))?;
        }
        (cache.set_reference(commit)).map_err(|error| cache.error(error))?;
        Ok(path)
    }

    pub(crate) fn whole_bytes(&self) -> Result<u64, ModelError> {
        let files = match self.gguf()? {
            Some(file) => vec![file],
            None => self.whole_files()?,
        };
        Ok((files.iter()).fold(0, |sum, file| file.size_bytes.saturating_add(sum)))
    }

    fn whole_files(&self) -> Result<Vec<RemoteFile>, ModelError> {
        match &whole::select(self.listing.names())[..] {
            [] => Err(ModelError::NoWeights),
            names => names.iter().map(|name| self.listing.file(name)).collect(),
        }
    }

    fn ensure_folder(&self) -> Result<(), ModelError> {
        self.config()?;
        self.ensure_listed(SUPPORT_FILES)?;
        self.ensure_all(&self.weight_files()?)
    }

    /// Makes room for all of `files` first, so that nothing is evicted for a model that cannot fit.
    fn ensure_all(&self, files: &[RemoteFile]) -> Result<(), ModelError> {
        let absent = files
            .iter()
            .filter(|file| !self.cache.has(self.commit, file));
        let sizes = absent.map(|file| self.cache.missing_bytes(file));
        self.make_room("the model", sizes.fold(0, u64::saturating_add))?;
        files.iter().try_for_each(|file| self.ensure(file))
    }

    /// Fetches those of the optional files `names` that this version has.
    fn ensure_listed(&self, names: &[&str]) -> Result<(), ModelError> {
        let mut listed = names.iter().filter(|name| self.listing.contains(name));
        listed.try_for_each(|name| self.ensure(&self.listing.file(name)?))
    }

    /// The one file that is the whole model, if its URI names one.
    pub fn gguf(&self) -> Result<Option<RemoteFile>, ModelError> {
        let names = self.listing.names();
        let wanted = match self.remote {
            Remote::Hub(_, model) => model.file(),
            Remote::Bucket(stored) => stored.gguf_name(),
        };
        match wanted {
            Some(name) if self.listing.contains(name) => self.listing.file(name).map(Some),
            Some(_) => Err(ModelError::NoSuchGguf(listing::gguf_names(names))),
            None => listing::refuse_only_gguf(names).map(|()| None),
        }
    }

    pub fn required(&self, name: &'static str) -> Result<RemoteFile, ModelError> {
        if !self.listing.contains(name) {
            return Err(ModelError::UnsupportedFormat(name));
        }
        self.listing.file(name)
    }

    pub fn config(&self) -> Result<Vec<u8>, ModelError> {
        listing::refuse_only_adapter(self.listing.names())?;
        self.read(&self.required(CONFIG_FILE)?)
    }

    pub fn weight_files(&self) -> Result<Vec<RemoteFile>, ModelError> {
        let listing = &self.listing;
        if listing.contains(SINGLE_WEIGHT_FILE) || !listing.contains(WEIGHT_INDEX_FILE) {
            return Ok(vec![self.required(SINGLE_WEIGHT_FILE)?]);
        }
        let names =
            warmset_inference::files::weight_files(&self.read(&listing.file(WEIGHT_INDEX_FILE)?)?)?;
        names.iter().map(|name| listing.file(name)).collect()
    }

    /// Some bytes of a file, which is not fetched for them.
    pub fn part(&self, file: &RemoteFile, bytes: Range<u64>) -> Result<Vec<u8>, ModelError> {
        self.cancel.check()?;
        let cached = (!self.distrusts_cache).then(|| self.cache.read_blob(file, bytes.clone()));
        match (cached.flatten(), self.remote) {
            (Some(part), _) => Ok(part),
            (None, Remote::Bucket(stored)) => {
                stored.check_has(file)?;
                stored.read(&file.name, bytes)
            }
            (None, Remote::Hub(hub, model)) => Backoff::new(self.cancel)
                .run(|| hub.read(model, self.commit, &file.name, bytes.clone())),
        }
    }

    /// The contents of a small file that the model need not have.
    pub fn read_optional(&self, name: &str) -> Result<Option<Vec<u8>>, ModelError> {
        let read = || self.read(&self.listing.file(name)?);
        self.listing.contains(name).then(read).transpose()
    }

    pub fn read(&self, file: &RemoteFile) -> Result<Vec<u8>, ModelError> {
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

    fn ensure(&self, file: &RemoteFile) -> Result<(), ModelError> {
        let cache = self.cache;
        let on_disk = |error| cache.error(error);
        if !self.distrusts_cache && cache.has(self.commit, file) {
            return Ok(());
        }
        let _lock = cache.lock(self.cancel)?;
        if self.distrusts_cache || !cache.has_blob(file) {
            if let Remote::Bucket(stored) = self.remote {
                stored.check_has(file)?;
            }
            let partial = cache.open_partial(file).map_err(on_disk)?;
            match self.remote {
                Remote::Hub(hub, model) => download(self, hub, model, file, &partial)?,
                Remote::Bucket(stored) => stored.copy(self, file, &partial)?,
            }
            cache.seal(file, &partial).map_err(on_disk)?;
        }
        cache.link(self.commit, file).map_err(on_disk)
    }
}
