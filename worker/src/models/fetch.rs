//! Chooses the files of a commit that the engine needs, and sees that the cache has them.

use std::fs;
use std::path::PathBuf;

use warmset_core::ModelUri;
use warmset_engine::{
    CONFIG_FILE, SINGLE_WEIGHT_FILE, SUPPORT_FILES, TOKENIZER_FILE, WEIGHT_INDEX_FILE,
};

use super::cache::RepositoryCache;
use super::digest::Commit;
use super::download::download;
use super::error::ModelError;
use super::hub::Hub;
use super::listing::{Listing, RemoteFile};
use super::retry::Backoff;
use crate::cancel::CancelToken;

/// The most that is read into memory of a configuration or an index. Real ones stay under 10 MiB.
const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;

/// Is told a file's name, the bytes fetched so far, and its size.
pub type OnProgress<'a> = &'a dyn Fn(&str, u64, u64);

pub struct Fetch<'a> {
    pub hub: &'a Hub,
    pub cache: RepositoryCache,
    pub uri: &'a ModelUri,
    pub commit: &'a Commit,
    pub cancel: &'a CancelToken,
    pub on_progress: OnProgress<'a>,
    /// Hash even the files that look untouched.
    pub distrusts_cache: bool,
}

impl Fetch<'_> {
    /// Returns a folder that the engine can load. If the cache has it, the hub is not asked.
    pub fn run(&self) -> Result<PathBuf, ModelError> {
        let Self {
            hub,
            cache,
            uri,
            commit,
            cancel,
            ..
        } = self;
        if let Some(listing) = cache.listing(commit) {
            self.ensure_all(&listing)?;
        } else {
            let listing = Backoff::new(cancel).run(|| hub.list(uri, commit))?;
            self.ensure_all(&listing)?;
            cache
                .set_listing(commit, &listing)
                .map_err(|error| cache.error(error))?;
        }
        Ok(cache.snapshot(commit))
    }

    /// The small files come first, so that a model that cannot run costs no download of weights.
    fn ensure_all(&self, listing: &Listing) -> Result<(), ModelError> {
        if !listing.contains(CONFIG_FILE) {
            return Err(ModelError::UnsupportedFormat(CONFIG_FILE));
        }
        warmset_engine::check_config(&self.read(&listing.file(CONFIG_FILE)?)?)?;

        let weights = if listing.contains(SINGLE_WEIGHT_FILE) {
            vec![SINGLE_WEIGHT_FILE.to_owned()]
        } else if listing.contains(WEIGHT_INDEX_FILE) {
            warmset_engine::weight_files(&self.read(&listing.file(WEIGHT_INDEX_FILE)?)?)?
        } else {
            return Err(ModelError::UnsupportedFormat(SINGLE_WEIGHT_FILE));
        };
        if !listing.contains(TOKENIZER_FILE) {
            return Err(ModelError::UnsupportedFormat(TOKENIZER_FILE));
        }
        let support = SUPPORT_FILES
            .iter()
            .copied()
            .filter(|name| listing.contains(name));
        let names = support.chain(weights.iter().map(String::as_str));
        let files: Vec<_> = names
            .map(|name| listing.file(name))
            .collect::<Result<_, _>>()?;
        files.iter().try_for_each(|file| self.ensure(file))
    }

    fn read(&self, file: &RemoteFile) -> Result<Vec<u8>, ModelError> {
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
        if !self.distrusts_cache && self.cache.has(self.commit, file) {
            return Ok(());
        }
        let _lock = self.cache.lock(self.cancel)?;
        if self.distrusts_cache || !self.cache.has_blob(file) {
            download(self, file)?;
        }
        self.cache
            .link(self.commit, file)
            .map_err(|error| self.cache.error(error))
    }
}
