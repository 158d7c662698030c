//! Brings one file from the hub into the cache.

use std::fs::File;
use std::io::{self, Read, Write};

use reqwest::StatusCode;

use super::digest::Hasher;
use super::error::ModelError;
use super::fetch::Fetch;
use super::hub::root_cause;
use super::listing::RemoteFile;
use super::retry::Backoff;

const BLOCK_BYTES: usize = 256 << 10;

/// Makes `file` a verified blob, from whatever part of it is on disk. The caller holds the lock.
pub fn download(fetch: &Fetch, file: &RemoteFile) -> Result<(), ModelError> {
    let cache = &fetch.cache;
    let mut download = Download {
        fetch,
        file,
        partial: cache
            .open_partial(file)
            .map_err(|error| cache.error(error))?,
        hasher: file.checksum.hasher(file.size_bytes),
        held_bytes: 0,
        block: vec![0; BLOCK_BYTES],
    };
    download.take_stock()?;

    let mut backoff = Backoff::new(fetch.cancel);
    let mut furthest_bytes = download.held_bytes;
    while !download.is_verified() {
        if let Err(error) = download.attempt() {
            if download.held_bytes > furthest_bytes {
                furthest_bytes = download.held_bytes;
                backoff.reset();
            }
            backoff.pause_after(error)?;
        }
    }
    cache
        .seal(file, &download.partial)
        .map_err(|error| cache.error(error))
}

struct Download<'a> {
    fetch: &'a Fetch<'a>,
    file: &'a RemoteFile,
    partial: File,
    /// Has seen exactly the `held_bytes` that `partial` holds.
    hasher: Hasher,
    held_bytes: u64,
    block: Vec<u8>,
}

impl Download<'_> {
    fn take_stock(&mut self) -> Result<(), ModelError> {
        loop {
            self.fetch.cancel.check()?;
            match self.hasher.read_from(&self.partial, &mut self.block) {
                Ok(0) => return Ok(()),
                Ok(count) => self.held_bytes += count as u64,
                Err(error) => return Err(self.fetch.cache.error(error)),
            }
        }
    }

    fn is_verified(&self) -> bool {
        self.held_bytes == self.file.size_bytes && self.hasher.checksum() == self.file.checksum
    }

    fn attempt(&mut self) -> Result<(), ModelError> {
        let Fetch {
            hub,
            cache,
            uri,
            commit,
            cancel,
            on_progress,
            ..
        } = self.fetch;
        let RemoteFile {
            name, size_bytes, ..
        } = self.file;
        if self.held_bytes >= *size_bytes {
            self.start_over()?;
        }
        self.check_room().map_err(|error| cache.error(error))?;
        let reply = hub.open(uri, commit, name, self.held_bytes)?;
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            self.start_over()?;
        }

        let mut body = reply.take(size_bytes - self.held_bytes);
        while self.held_bytes < *size_bytes {
            cancel.check()?;
            on_progress(name, self.held_bytes, *size_bytes);
            let broke_off = |why: &str| hub.unavailable(&format!("broke off in {name} ({why})"));
            let count = match self.hasher.read_from(&mut body, &mut self.block) {
                Ok(0) => return Err(broke_off("the reply ended early")),
                Ok(count) => count,
                Err(error) => return Err(broke_off(&root_cause(&error))),
            };
            self.partial
                .write_all(&self.block[..count])
                .map_err(|error| cache.error(error))?;
            self.held_bytes += count as u64;
        }
        if self.is_verified() {
            return Ok(());
        }
        Err(hub.unavailable(&format!("sent a {name} that does not match its checksum")))
    }

    fn start_over(&mut self) -> Result<(), ModelError> {
        self.hasher = self.file.checksum.hasher(self.file.size_bytes);
        self.held_bytes = 0;
        self.partial
            .set_len(0)
            .map_err(|error| self.fetch.cache.error(error))
    }

    /// Filling a node's disk would get its other pods evicted, so a file that cannot fit is not begun.
    fn check_room(&self) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(&self.partial)?;
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        let needed_bytes = self.file.size_bytes - self.held_bytes;
        // Some network file systems report no size at all.
        if disk.f_blocks == 0 || needed_bytes <= free_bytes {
            return Ok(());
        }
        let terms = format!(
            "{} needs {needed_bytes} more bytes and {free_bytes} are free",
            self.file.name
        );
        Err(io::Error::new(io::ErrorKind::StorageFull, terms))
    }
}
