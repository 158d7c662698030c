//! The user's storage: claims, S3 buckets and local paths, behind one blocking interface.
//!
//! Wherever a file lies, it appears whole or not at all, it is durable once its write has returned,
//! and a read gives the version that was asked for or fails.

mod cancel;
mod disk;
mod error;
mod s3;
mod stream;
pub mod tls;

use std::env;
use std::fmt;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use warmset_core::{IfExists, PVC_MOUNT_DIR, Scheme, StorageUri};

pub use self::cancel::{CancelToken, Cancelled};
pub use self::error::{Access, Fault, StorageError};
pub use self::stream::{Reader, Writer};

/// How many levels of subfolders are listed. Links may lead in a circle.
const MAX_DEPTH: usize = 3;

/// Finds the files that URIs name. It keeps one client for each bucket.
pub struct Storage {
    claims_dir: PathBuf,
    buckets: s3::Buckets,
}

/// A file or a folder, which need not exist.
#[derive(Clone)]
pub struct Location {
    /// As its user would write it.
    shown: String,
    place: Place,
    cancel: CancelToken,
}

#[derive(Clone)]
enum Place {
    Disk(disk::Place),
    S3(s3::Place),
}

/// One version of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub size_bytes: u64,
    /// Changes when the file does: an `ETag`, or a size and a time of modification.
    pub version: String,
}

/// A file in a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub stat: Stat,
}

impl Storage {
    /// For a worker pod. Its node's cloud role is not its tenant's, unless an admin says so.
    pub fn from_env() -> Self {
        Self::new(env::var_os("WARMSET_ALLOW_NODE_ROLE").is_some_and(|value| value == "true"))
    }

    /// For a command, which may use the role of its user's machine.
    pub fn standalone() -> Self {
        Self::new(true)
    }

    fn new(may_use_machine_role: bool) -> Self {
        let claims_dir =
            env::var_os("WARMSET_PVC_MOUNT_DIR").unwrap_or_else(|| PVC_MOUNT_DIR.into());
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self {
            claims_dir: claims_dir.into(),
            buckets: s3::Buckets::new(env::vars_os().filter_map(text), may_use_machine_role),
        }
    }

    /// Everything done to the location, and to those made from it, checks `cancel` at each
    /// block, and while it waits for a server.
    pub fn locate(&self, uri: &StorageUri, cancel: &CancelToken) -> Result<Location, StorageError> {
        let place = match uri.scheme() {
            Scheme::Pvc => disk::Place::in_claim(&self.claims_dir.join(uri.store()), uri.path())
                .map(Place::Disk),
            Scheme::S3 => self.buckets.place(uri.store(), uri.path()).map(Place::S3),
        };
        let shown = uri.to_string();
        Ok(Location {
            place: place.map_err(|fault| StorageError::new(Access::Use, &shown, fault))?,
            shown,
            cancel: cancel.clone(),
        })
    }
}

impl Location {
    /// A path on this machine, which may lead anywhere.
    pub fn local(path: &Path, cancel: &CancelToken) -> Self {
        Self {
            shown: path.display().to_string(),
            place: Place::Disk(disk::Place::anywhere(path)),
            cancel: cancel.clone(),
        }
    }

    /// `name` is a relative path within this folder.
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self {
            shown: format!("{}/{name}", self.shown.trim_end_matches('/')),
            place: match &self.place {
                Place::Disk(place) => Place::Disk(place.join(name)),
                Place::S3(place) => Place::S3(place.join(name)),
            },
            cancel: self.cancel.clone(),
        }
    }

    /// The folder that holds this, which is not the top of its store.
    #[must_use]
    pub fn parent(&self) -> Self {
        let (shown, _) = (self.shown.trim_end_matches('/').rsplit_once('/')).unwrap_or_default();
        Self {
            shown: format!("{shown}/"),
            place: match &self.place {
                Place::Disk(place) => Place::Disk(place.parent()),
                Place::S3(place) => Place::S3(place.parent()),
            },
            cancel: self.cancel.clone(),
        }
    }

    /// The same location under another token.
    #[must_use]
    pub fn with_token(&self, cancel: &CancelToken) -> Self {
        Self {
            cancel: cancel.clone(),
            ..self.clone()
        }
    }

    /// The real path of what is on a file system, or `None` for what is in a bucket. A link in a
    /// folder may lead out of the claim, so ask for each file that will be opened.
    pub fn local_path(&self) -> Result<Option<PathBuf>, StorageError> {
        self.apply(
            Access::Read,
            |disk| disk.resolve().map(Some),
            |_, _| Ok(None),
        )
    }

    /// The last part of its path.
    pub fn file_name(&self) -> &str {
        self.shown.rsplit('/').next().unwrap_or_default()
    }

    /// The same for every name of one file or folder on this machine, through links of any kind.
    /// It is `None` for what is missing from a file system.
    pub fn identity(&self) -> Option<String> {
        match &self.place {
            Place::Disk(place) => {
                (place.inode()).map(|(device, inode)| format!("{device}:{inode}"))
            }
            Place::S3(place) => Some(place.address()),
        }
    }

    /// Whether `file` is in this folder or below it, by its path or through a link.
    pub fn holds(&self, file: &Self) -> bool {
        match (&self.place, &file.place) {
            (Place::Disk(folder), Place::Disk(file)) => folder.holds(file, MAX_DEPTH),
            (Place::S3(folder), Place::S3(file)) => {
                let prefix = format!("{}/", folder.address().trim_end_matches('/'));
                file.address().starts_with(&prefix)
            }
            _ => false,
        }
    }

    pub fn stat(&self) -> Result<Stat, StorageError> {
        self.apply(Access::Read, disk::Place::stat, s3::Place::stat)
    }

    /// As [`Self::stat`], for a file that need not exist.
    pub fn try_stat(&self) -> Result<Option<Stat>, StorageError> {
        match self.stat() {
            Err(error) if error.fault == Fault::NotFound => Ok(None),
            stat => stat.map(Some),
        }
    }

    /// The files directly in this folder, by name. A folder that does not exist has none.
    pub fn list(&self) -> Result<Vec<Entry>, StorageError> {
        let mut entries = self.apply(Access::List, disk::Place::list, s3::Place::list)?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// As [`Self::list`], with the files of subfolders under their relative paths.
    pub fn list_deeply(&self) -> Result<Vec<Entry>, StorageError> {
        let on_disk = |disk: &disk::Place| disk.list_deeply(MAX_DEPTH);
        let mut entries = self.apply(Access::List, on_disk, s3::Place::list_deeply)?;
        entries.retain(|entry| entry.name.matches('/').count() <= MAX_DEPTH);
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Reads the version that `stat` describes, and fails with [`Fault::Changed`] on any other.
    pub fn read(&self, stat: &Stat) -> Reader {
        self.read_range(stat, 0..stat.size_bytes)
    }

    /// As [`Self::read`]. The range is cut to the file's size.
    pub fn read_range(&self, stat: &Stat, bytes: Range<u64>) -> Reader {
        Reader::new(self.clone(), stat.clone(), bytes)
    }

    /// At most so many bytes from the start of this file, if it exists.
    pub fn read_start(&self, most_bytes: u64) -> Result<Option<Vec<u8>>, StorageError> {
        while let Some(stat) = self.try_stat()? {
            let mut bytes = Vec::new();
            let read = self
                .read_range(&stat, 0..most_bytes)
                .read_to_end(&mut bytes);
            match read.map_err(|error| self.io_error(Access::Read, error)) {
                Err(error) if error.fault == Fault::Changed && self.try_stat()? != Some(stat) => {}
                read => return read.map(|_| Some(bytes)),
            }
        }
        Ok(None)
    }

    /// Begins this file, and makes its folder. On a file system the bytes gather in the folder
    /// `staging`, which must be on the same one.
    pub fn write(&self, staging: &Self, if_exists: IfExists) -> Result<Writer, StorageError> {
        Writer::new(self.clone(), staging, if_exists)
    }

    /// [`Self::write`] in one call.
    pub fn put(
        &self,
        staging: &Self,
        if_exists: IfExists,
        bytes: &[u8],
    ) -> Result<(), StorageError> {
        let mut writer = self.write(staging, if_exists)?;
        (writer.write_all(bytes)).map_err(|error| self.io_error(Access::Write, error))?;
        writer.finish()
    }

    /// Removes this file, if it exists.
    pub fn remove(&self) -> Result<(), StorageError> {
        self.apply(Access::Remove, disk::Place::remove, s3::Place::remove)
    }

    /// Removes this folder and all that it holds, if it exists.
    pub fn remove_folder(&self) -> Result<(), StorageError> {
        let on_disk = |disk: &disk::Place| disk.remove_folder(&self.cancel);
        self.apply(Access::Remove, on_disk, s3::Place::remove_folder)
    }

    /// Removes this folder if it holds nothing and that can be done. A bucket has no empty folders.
    pub fn remove_if_empty(&self) {
        if let Place::Disk(place) = &self.place {
            place.remove_if_empty();
        }
    }

    /// The error of a [`Reader`] or a [`Writer`] as it was before it passed through [`std::io`].
    /// Any other is taken to be this location's.
    pub fn io_error(&self, access: Access, error: std::io::Error) -> StorageError {
        (error.downcast()).unwrap_or_else(|error| self.error(access, error.into()))
    }

    fn error(&self, access: Access, fault: Fault) -> StorageError {
        StorageError::new(access, &self.shown, fault)
    }

    fn apply<T>(
        &self,
        access: Access,
        on_disk: impl FnOnce(&disk::Place) -> Result<T, Fault>,
        in_s3: impl FnOnce(&s3::Place, &CancelToken) -> Result<T, Fault>,
    ) -> Result<T, StorageError> {
        let outcome = self
            .cancel
            .check()
            .map_err(Fault::from)
            .and_then(|()| match &self.place {
                Place::Disk(place) => on_disk(place),
                Place::S3(place) => in_s3(place, &self.cancel),
            });
        outcome.map_err(|fault| self.error(access, fault))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}
