//! What every kind of storage implements.

use std::iter;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use warmset_core::IfExists;

use crate::cancel::CancelToken;
use crate::error::Result;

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

/// The start of a range of a file, as it arrives.
pub type Blocks = Box<dyn Iterator<Item = Bytes>>;

/// A file system or a bucket. Methods that may take long check `cancel` as they go.
pub trait Backend: Send + Sync {
    fn stat(&self, file: &Path, cancel: &CancelToken) -> Result<Stat>;

    /// The files in `folder` and in `depth` levels of subfolders. A missing folder has none.
    fn list(&self, folder: &Path, depth: usize, cancel: &CancelToken) -> Result<Vec<Entry>>;

    /// One block from the start of `bytes`, or [`crate::Fault::Changed`] unless the file is as `stat` says.
    fn read(
        &self,
        file: &Path,
        stat: &Stat,
        bytes: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Bytes>;

    /// As [`Self::read`], with as many blocks as one request gives. There is at least one.
    fn stream(
        &self,
        file: &Path,
        stat: &Stat,
        bytes: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Blocks> {
        Ok(Box::new(iter::once(self.read(file, stat, bytes, cancel)?)))
    }

    /// `staging` is the folder for the unfinished file, if that folder is on a file system.
    fn create(self: Arc<Self>, file: &Path, staging: Option<PathBuf>) -> Result<Box<dyn Draft>>;

    /// Neither this nor [`Self::remove_folder`] fails for what is missing already.
    fn remove(&self, file: &Path, cancel: &CancelToken) -> Result<()>;

    fn remove_folder(&self, folder: &Path, cancel: &CancelToken) -> Result<()>;

    /// The same for every name of one file or folder, and different for every other.
    fn identity(&self, path: &Path) -> Option<String>;

    /// Only a file system has empty folders.
    fn remove_if_empty(&self, _folder: &Path) {}

    /// The path with every link followed, on a file system.
    fn local_path(&self, _path: &Path) -> Result<Option<PathBuf>> {
        Ok(None)
    }
}

/// A file that is being written. Dropping it leaves nothing behind.
pub trait Draft: Send {
    fn append(&mut self, bytes: &[u8], cancel: &CancelToken) -> Result<()>;

    /// Makes the file appear, whole and durable.
    fn finish(self: Box<Self>, if_exists: IfExists, cancel: &CancelToken) -> Result<()>;
}
