//! Brings one file from the hub or a bucket into the cache.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use reqwest::StatusCode;
use sha2::digest::DynDigest;
use warmset_storage::CancelToken;

use super::cache::RepositoryCache;
use super::digest::Commit;
use super::error::{ModelError, Result};
use super::listing::RemoteFile;
use super::repository::Repository;
use super::retry::{FIRST_PAUSE, retry};
use super::space;
use super::stored::Stored;

const BLOCK_BYTES: usize = 256 << 10;
/// Other processes write to the disk too, so free space is checked again after each such amount.
const SPACE_CHECK_BYTES: u64 = 64 << 20;
/// The hub's CDN refuses to send much more than 50 GB in one reply. The unit test cannot wait for
/// a file of that size.
const MAX_RANGE_BYTES: u64 = if cfg!(test) { 1000 } else { 8 << 30 };

/// Is told a file's name, the bytes fetched so far, and its size.
pub type OnProgress<'a> = &'a dyn Fn(&str, u64, u64);

pub struct Download<'a> {
    pub cache: &'a RepositoryCache,
    pub file: &'a RemoteFile,
    /// The cache's partial copy of the file.
    pub partial: &'a File,
    pub cancel: &'a CancelToken,
    pub on_progress: OnProgress<'a>,
}

/// How much of a file from the hub is on the disk, and the hash of exactly that.
struct Held {
    bytes: u64,
    hasher: Box<dyn DynDigest>,
}

impl Download<'_> {
    /// Copies the whole file, since a part left by an earlier try cannot be verified.
    pub fn copy_from_bucket(&self, stored: &Stored) -> Result<()> {
        let name = &self.file.name;
        self.partial.set_len(0).map_err(|e| self.cache.error(e))?;
        self.wait_for_space(0)?;
        self.append(
            stored.reader(name)?,
            0,
            |_| {},
            |error| stored.read_error(name, error),
        )
    }

    /// Completes and verifies whatever part of the file is there.
    pub fn resume_from_hub(&self, repository: &Repository, commit: &Commit) -> Result<()> {
        let mut held = self.nothing_held();
        let earlier = BufReader::with_capacity(BLOCK_BYTES, self.partial);
        self.for_each_block(
            earlier,
            |error| self.cache.error(error),
            |block| {
                held.add(block);
                Ok(())
            },
        )?;
        let (mut furthest_bytes, mut is_done) = (held.bytes, self.is_verified(&mut held));
        while !is_done {
            is_done = retry(self.cancel, || {
                match self.fetch_rest(repository, commit, &mut held) {
                    // A download that got further than before starts its count of failures again.
                    Err(ModelError::HubUnavailable {
                        cause,
                        retry_after: None,
                    }) if held.bytes > furthest_bytes => {
                        tracing::warn!("{cause}; trying again in {FIRST_PAUSE:.1?}");
                        self.cancel.sleep(FIRST_PAUSE)?;
                        Ok(false)
                    }
                    outcome => outcome.map(|()| true),
                }
            })?;
            furthest_bytes = held.bytes;
        }
        Ok(())
    }

    /// Makes one attempt to complete and verify the file.
    fn fetch_rest(&self, repository: &Repository, commit: &Commit, held: &mut Held) -> Result<()> {
        let (hub, name, size_bytes) = (&repository.hub, &self.file.name, self.file.size_bytes);
        if held.bytes >= size_bytes {
            *held = self.start_over()?;
        }
        self.wait_for_space(held.bytes)?;
        while held.bytes < size_bytes {
            let mut end = Some(held.bytes + MAX_RANGE_BYTES).filter(|&end| end < size_bytes);
            let reply = repository.open(commit, name, held.bytes, end)?;
            if reply.status() != StatusCode::PARTIAL_CONTENT {
                (*held, end) = (self.start_over()?, None);
            }
            let (start, end) = (held.bytes, end.unwrap_or(size_bytes));
            let body = BufReader::with_capacity(BLOCK_BYTES, reply.take(end - start));
            let broke_off = |error| hub.broke_off(name, &error);
            self.append(body, start, |block| held.add(block), broke_off)?;
            if held.bytes < end {
                return Err(broke_off(io::Error::other("the reply ended early")));
            }
        }
        let mismatch =
            || hub.unavailable(&format!("sent a {name} that does not match its checksum"));
        self.is_verified(held).then_some(()).ok_or_else(mismatch)
    }

    /// Writes `source` after the `held_bytes` that the partial copy has.
    fn append(
        &self,
        source: impl BufRead,
        mut held_bytes: u64,
        mut on_written: impl FnMut(&[u8]),
        read_error: impl Fn(io::Error) -> ModelError,
    ) -> Result<()> {
        let mut partial = self.partial;
        let report = |bytes| (self.on_progress)(&self.file.name, bytes, self.file.size_bytes);
        report(held_bytes);
        self.for_each_block(source, read_error, |block| {
            if held_bytes % SPACE_CHECK_BYTES + block.len() as u64 >= SPACE_CHECK_BYTES {
                self.wait_for_space(held_bytes)?;
            }
            partial.write_all(block).map_err(|e| self.cache.error(e))?;
            held_bytes += block.len() as u64;
            on_written(block);
            report(held_bytes);
            Ok(())
        })
    }

    fn for_each_block(
        &self,
        mut source: impl BufRead,
        read_error: impl Fn(io::Error) -> ModelError,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while let block @ [_, ..] = source.fill_buf().map_err(&read_error)? {
            self.cancel.check()?;
            take(block)?;
            let count = block.len();
            source.consume(count);
        }
        Ok(())
    }

    fn wait_for_space(&self, held_bytes: u64) -> Result<()> {
        let needed_bytes = self.file.size_bytes.saturating_sub(held_bytes);
        space::wait_for(self.cache, &self.file.name, needed_bytes, self.cancel)
    }

    /// A file of its full size is either done or started over, so its hasher is not needed again.
    fn is_verified(&self, held: &mut Held) -> bool {
        held.bytes == self.file.size_bytes && self.file.checksum.matches(&mut *held.hasher)
    }

    fn start_over(&self) -> Result<Held> {
        self.partial.set_len(0).map_err(|e| self.cache.error(e))?;
        Ok(self.nothing_held())
    }

    fn nothing_held(&self) -> Held {
        let hasher = self.file.checksum.hasher(self.file.size_bytes);
        Held { bytes: 0, hasher }
    }
}

impl Held {
    fn add(&mut self, block: &[u8]) {
        self.hasher.update(block);
        self.bytes += block.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use warmset_core::ModelUri;

    use super::*;
    use crate::Part;
    use crate::client::Hub;
    use crate::fetch::{Fetch, Remote};

    #[test]
    fn a_file_that_is_too_large_for_one_reply_is_fetched_in_ranges() {
        let root = tempfile::tempdir().unwrap();
        let repository = root.path().join("hub/test/large");
        let weights = "0123456".repeat(500);
        fs::create_dir_all(&repository).unwrap();
        fs::write(repository.join("model.safetensors"), &weights).unwrap();
        let server = warmset_test_hub::Hub::new(root.path().join("hub"));
        let server = server.limit_replies(MAX_RANGE_BYTES).spawn().unwrap();

        let Ok(ModelUri::Hub(model)) = "hf://test/large".parse() else {
            panic!("it is the URI of a model on the hub");
        };
        let cache = RepositoryCache::of_hub(&root.path().join("cache"), &model, Part::Whole);
        let hub = Arc::new(Hub::at(server.endpoint()));
        let repository = Repository { hub, model };
        let commit = repository.resolve(None).unwrap();
        let (remote, cancel) = (Remote::Hub(repository), CancelToken::default());
        let fetch = Fetch::new(&remote, &cache, &commit, &cancel, &|_, _, _| {});
        let folder = fetch.unwrap().run().unwrap();
        let fetched = fs::read_to_string(folder.join("model.safetensors"));
        assert_eq!(fetched.unwrap(), weights);
    }
}
