//! One repository's part of the disk cache.
//!
//! ```text
//! <cache>/v1/<org>/<name>/      or <name>+<file>/, for a GGUF file
//!     lock                      held by the one download that is changing this folder
//!     blobs/<checksum>          a whole, verified file, shared by the commits that hold it
//!     partial/<checksum>.data   a download that can be resumed, which may have holes
//!     partial/<checksum>.ranges the ranges that it holds
//!     partial/<checksum>        the start of a file, with no holes. It is read and never written
//!     snapshots/<commit>/<file> a link to a blob; the engine loads this folder
//!     listings/<commit>         the names, sizes and checksums of the commit's files
//!     listings/<commit>.nested  the files in subfolders that the listing looked for, if any
//!     whole-listings/<commit>   the same with every subfolder, for a runtime
//!     refs/<revision>           the last commit of a branch or tag that was fetched whole
//!     adapter-refs/<revision>   the same for an adapter, which the plugin does not list as a model
//!     uri                       for a model from a bucket, which has a repository for each version
//! ```
//!
//! Everything appears by a rename, so readers take no lock. Whatever cannot be read or does not
//! match counts as absent, and is fetched again. The device plugin removes repositories that are
//! not locked as in use, by the rules in [`warmset_wire::cache`].

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;
use warmset_core::{HubModel, ModelUri};
use warmset_storage::CancelToken;
use warmset_wire::cache::{
    BUCKETS_ORG, MODELS_FOLDER, REFERENCES_FOLDER, URI_FILE, reference_name, repository_name,
};

use super::digest::Commit;
use super::error::{ModelError, Result};
use super::listing::{self, Listing, RemoteFile};
use super::part::Part;
use super::partial::{Partial, remove_if_present};

const NESTED_EXTENSION: &str = "nested";
const LOCK_POLL: Duration = Duration::from_millis(100);
/// A verified blob gets this modification time, 2000-01-01. Any later write changes it, so a
/// `stat` shows whether the blob has been touched, with no need to read its gigabytes.
const VERIFIED_TIME: Duration = Duration::from_hours(262_968);

pub struct RepositoryCache {
    /// The folder of the whole cache.
    pub root: PathBuf,
    folder: PathBuf,
    /// The file in `refs` for the name that the model was asked for by.
    reference_name: String,
    pub part: Part,
    /// For a model whose folder does not spell its name.
    uri: Option<String>,
}

/// A shared lock, which keeps a repository in the cache until it is dropped.
pub struct CacheLock(File);

impl CacheLock {
    /// Locks a folder of the cache, which it creates if need be.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        loop {
            fs::create_dir_all(path)?;
            let folder = match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            folder.lock_shared()?;
            let in_place = fs::metadata(path).ok().map(identity);
            if in_place == Some(identity(folder.metadata()?)) {
                let lock = Self(folder);
                lock.renew();
                return Ok(lock);
            }
        }
    }

    /// Makes the repository the most recently used.
    pub fn renew(&self) {
        // A cache that is read-only or another user's can still be loaded from.
        let _ = self.0.set_modified(SystemTime::now());
    }
}

impl RepositoryCache {
    pub fn of_hub(root: &Path, model: &HubModel, part: Part) -> Self {
        Self {
            root: root.to_owned(),
            folder: (root.join(MODELS_FOLDER).join(model.org())).join(repository_name(model)),
            reference_name: reference_name(model.revision()),
            part,
            uri: None,
        }
    }

    /// A folder may be overwritten again and again, and this way its old versions age out.
    pub fn of_bucket(root: &Path, uri: &ModelUri, fingerprint: &Commit, part: Part) -> Self {
        let name = format!("{}-{fingerprint}", uri.key());
        Self {
            root: root.to_owned(),
            folder: root.join(MODELS_FOLDER).join(BUCKETS_ORG).join(name),
            reference_name: fingerprint.to_string(),
            part,
            uri: Some(uri.to_string()),
        }
    }

    pub fn error(&self, cause: io::Error) -> ModelError {
        let folder = self.folder.clone();
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                ModelError::DiskFull { folder, cause }
            }
            _ => ModelError::Cache { folder, cause },
        }
    }

    /// Keeps the plugin from removing the repository. Any number of processes may hold this at once.
    pub fn lock_in_use(&self) -> io::Result<CacheLock> {
        CacheLock::acquire(&self.folder)
    }

    /// Waits for other threads and processes to finish their changes. Dropping the file lets them in again.
    pub fn lock_for_writing(&self, cancel: &CancelToken) -> Result<File> {
        let lock = open_to_append(&self.folder.join("lock")).map_err(|error| self.error(error))?;
        let mut has_waited = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(self.error(error)),
                Err(TryLockError::WouldBlock) if has_waited => cancel.sleep(LOCK_POLL)?,
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another download of this model");
                    has_waited = true;
                }
            }
        }
    }

    pub fn reference(&self) -> Option<Commit> {
        Commit::parse(&fs::read_to_string(self.reference_path()).ok()?)
    }

    pub fn set_reference(&self, commit: &Commit) -> io::Result<()> {
        if self.reference().as_ref() == Some(commit) {
            return Ok(());
        }
        if let Some(uri) = &self.uri {
            replace(&self.folder.join(URI_FILE), uri.as_bytes())?;
        }
        replace(&self.reference_path(), commit.as_str().as_bytes())
    }

    pub fn listing(&self, commit: &Commit) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.listing_path(commit)).ok()?).ok()
    }

    pub fn set_listing(&self, commit: &Commit, listing: &Listing) -> io::Result<()> {
        let path = self.listing_path(commit);
        replace(&path, &serde_json::to_vec(listing)?)?;
        match listing::nested_files(listing.names()).join("\n") {
            names if names.is_empty() => Ok(()),
            names => replace(&path.with_extension(NESTED_EXTENSION), names.as_bytes()),
        }
    }

    /// Whether the cached `listing` was made by looking in every subfolder that the engine reads.
    pub fn has_listed_subfolders(&self, commit: &Commit, listing: &Listing) -> bool {
        let path = self.listing_path(commit).with_extension(NESTED_EXTENSION);
        fs::read_to_string(path).unwrap_or_default()
            == listing::nested_files(listing.names()).join("\n")
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.as_str())
    }

    /// Whether the commit's folder has the file, untouched since it was verified.
    pub fn has(&self, commit: &Commit, file: &RemoteFile) -> bool {
        is_verified(&self.snapshot(commit).join(&file.name), file)
    }

    pub fn has_blob(&self, file: &RemoteFile) -> bool {
        is_verified(&self.blob_path(file), file)
    }

    /// How much of the file is not yet on the disk.
    pub fn missing_bytes(&self, file: &RemoteFile) -> u64 {
        let held_bytes = match self.start_path(file).map(fs::metadata) {
            Some(Ok(found)) => found.len(),
            _ => (self.partial(file).saved(file.size_bytes).iter())
                .map(|range| range.end - range.start)
                .sum(),
        };
        file.size_bytes.saturating_sub(held_bytes)
    }

    pub fn read_blob(&self, file: &RemoteFile, bytes: Range<u64>) -> Option<Vec<u8>> {
        let blob = File::open(self.blob_path(file)).ok()?;
        let mut part = vec![0; usize::try_from(bytes.end - bytes.start).ok()?];
        blob.read_exact_at(&mut part, bytes.start).ok()?;
        self.has_blob(file).then_some(part)
    }

    pub fn partial(&self, file: &RemoteFile) -> Partial {
        Partial::at(&self.partial_path(file))
    }

    /// Makes any start of the file its partial copy, if that will be verified. So a blob that was only
    /// copied or cut short is not fetched all over again.
    pub fn prepare_partial(&self, file: &RemoteFile, will_verify: bool) -> io::Result<()> {
        create_parent(&self.partial_path(file))?;
        if let Some(start) = self.start_path(file).filter(|_| will_verify) {
            self.partial(file).adopt(&start)?;
        }
        remove_if_present(&self.blob_path(file))?;
        remove_if_present(&self.partial_path(file))
    }

    /// Turns a partial file that has been verified into a blob.
    pub fn mark_verified(&self, file: &RemoteFile, data: &File) -> io::Result<()> {
        data.set_modified(SystemTime::UNIX_EPOCH + VERIFIED_TIME)?;
        data.sync_all()?;
        let (blob, partial) = (self.blob_path(file), self.partial(file));
        create_parent(&blob)?;
        fs::rename(partial.path(), blob)?;
        partial.remove_journal()
    }

    pub fn link(&self, commit: &Commit, file: &RemoteFile) -> io::Result<()> {
        let link = self.snapshot(commit).join(&file.name);
        let way_up = "../".repeat(2 + file.name.matches('/').count());
        let target = format!("{way_up}blobs/{}", file.checksum.as_str());
        let staged = tempfile::Builder::new()
            .make_in(create_parent(&link)?, |path| symlink(&target, path))?;
        Ok(staged.persist(&link)?)
    }

    fn reference_path(&self) -> PathBuf {
        let folder = match self.part {
            Part::Adapter => "adapter-refs",
            _ => REFERENCES_FOLDER,
        };
        self.folder.join(folder).join(&self.reference_name)
    }

    fn listing_path(&self, commit: &Commit) -> PathBuf {
        let folder = match self.part {
            Part::Whole => "whole-listings",
            _ => "listings",
        };
        self.folder.join(folder).join(commit.as_str())
    }

    /// A file that may hold the start of `file`: a blob that is in doubt, or a download with no holes.
    fn start_path(&self, file: &RemoteFile) -> Option<PathBuf> {
        let paths = [self.blob_path(file), self.partial_path(file)];
        paths.into_iter().find(|path| path.exists())
    }

    fn blob_path(&self, file: &RemoteFile) -> PathBuf {
        self.folder.join("blobs").join(file.checksum.as_str())
    }

    fn partial_path(&self, file: &RemoteFile) -> PathBuf {
        self.folder.join("partial").join(file.checksum.as_str())
    }
}

fn is_verified(path: &Path, file: &RemoteFile) -> bool {
    fs::metadata(path).is_ok_and(|found| {
        found.len() == file.size_bytes
            && found.modified().ok() == Some(SystemTime::UNIX_EPOCH + VERIFIED_TIME)
    })
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent).map(|()| parent)
}

fn open_to_append(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    // Unlike a plain temporary file, this one is as readable as the rest of the cache.
    let mut staged: NamedTempFile =
        tempfile::Builder::new().make_in(create_parent(path)?, |path| File::create_new(path))?;
    staged.write_all(contents)?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    Ok(())
}
