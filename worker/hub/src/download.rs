//! Brings one file from the hub into the cache.

use std::fs::File;
use std::io::{Read, Write};

use reqwest::StatusCode;
use warmset_core::HubModel;

use super::digest::Hasher;
use super::error::ModelError;
use super::fetch::Fetch;
use super::hub::{Hub, root_cause};
use super::listing::RemoteFile;
use super::retry::Backoff;

const BLOCK_BYTES: usize = 256 << 10;
/// The hub's CDN refuses to send much more than 50 GB in one reply. The unit test cannot wait for
/// a file of that size.
const MAX_RANGE_BYTES: u64 = if cfg!(test) { 1000 } else { 8 << 30 };

/// Makes `partial` a verified copy of `file`, from whatever part of it is there.
pub fn download(
    fetch: &Fetch,
    hub: &Hub,
    model: &HubModel,
    file: &RemoteFile,
    partial: &File,
) -> Result<(), ModelError> {
    let mut download = Download {
        fetch,
        hub,
        model,
        file,
        partial,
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
    Ok(())
}

struct Download<'a> {
    fetch: &'a Fetch<'a>,
    hub: &'a Hub,
    model: &'a HubModel,
    file: &'a RemoteFile,
    partial: &'a File,
    /// Has seen exactly the `held_bytes` that `partial` holds.
    hasher: Hasher,
    held_bytes: u64,
    block: Vec<u8>,
}

impl Download<'_> {
    fn take_stock(&mut self) -> Result<(), ModelError> {
        loop {
            self.fetch.cancel.check()?;
            match self.hasher.read_from(self.partial, &mut self.block) {
                Ok(0) => return Ok(()),
                Ok(count) => self.held_bytes += count as u64,
                Err(error) => return Err(self.fetch.cache.error(error)),
            }
        }
    }

    fn is_verified(&self) -> bool {
        self.held_bytes == self.file.size_bytes && self.hasher.checksum() == self.file.checksum
    }

    /// Fetches the next range.
    fn attempt(&mut self) -> Result<(), ModelError> {
        let Fetch {
            cache,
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
        self.fetch.make_room(name, size_bytes - self.held_bytes)?;
        let hub = self.hub;
        let mut end = Some(self.held_bytes + MAX_RANGE_BYTES).filter(|end| end < size_bytes);
        let reply = hub.open(self.model, commit, name, self.held_bytes, end)?;
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            self.start_over()?;
            end = None;
        }

        let end = end.unwrap_or(*size_bytes);
        let mut body = reply.take(end - self.held_bytes);
        while self.held_bytes < end {
            cancel.check()?;
            on_progress(name, self.held_bytes, *size_bytes);
            let broke_off = |why: &str| hub.unavailable(&format!("broke off in {name} ({why})"));
            let count = match self.hasher.read_from(&mut body, &mut self.block) {
                Ok(0) => return Err(broke_off("the reply ended early")),
                Ok(count) => count,
                Err(error) => return Err(broke_off(&root_cause(&error))),
            };
            self.fetch.keep_room(self.file, self.held_bytes, count)?;
            self.partial
                .write_all(&self.block[..count])
                .map_err(|error| cache.error(error))?;
            self.held_bytes += count as u64;
        }
        if end < *size_bytes || self.is_verified() {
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
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::rc::Rc;

    use warmset_core::ModelUri;
    use warmset_storage::CancelToken;

    use super::*;
    use crate::Part;
    use crate::cache::RepositoryCache;
    use crate::fetch::Remote;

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
        let hub = Rc::new(Hub::at(server.endpoint()));
        let commit = hub.resolve(&model, None).unwrap();
        let cache = RepositoryCache::of_hub(&root.path().join("cache"), &model);
        let (remote, cancel) = (Remote::Hub(hub, model), CancelToken::default());
        let fetch = Fetch::new(
            Part::Whole,
            &remote,
            &cache,
            &commit,
            &cancel,
            &|_, _, _| {},
        );
        let folder = fetch.unwrap().run().unwrap();
        let fetched = fs::read_to_string(folder.join("model.safetensors"));
        assert_eq!(fetched.unwrap(), weights);
    }
}
