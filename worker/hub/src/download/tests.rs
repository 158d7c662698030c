//! Ranges are a thousandth of their real size here, so a small file has hundreds.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use warmset_core::ModelUri;
use warmset_storage::Location;
use warmset_test_hub::{Fault, Request, RunningHub};

use super::schedule::MAX_RANGE_BYTES;
use super::*;
use crate::client::Hub;
use crate::repository::Repository;
use crate::stored::Stored;
use crate::{Fetch, ModelError, Part};

const SIZE_BYTES: u64 = 400_000;
const WEIGHTS: &str = "model.safetensors";

struct Rig {
    folder: TempDir,
    server: RunningHub,
    remote: Remote,
    cache: RepositoryCache,
    commit: Commit,
}

/// No two stretches are alike, so a range in the wrong place shows.
fn contents(seed: u8) -> Vec<u8> {
    let block = |number: u64| Sha256::digest(format!("{seed} {number}"));
    (0..SIZE_BYTES / 32).flat_map(block).collect()
}

impl Rig {
    fn new() -> Self {
        Self::with_files(&[(WEIGHTS, contents(0))])
    }

    fn with_files(files: &[(&str, Vec<u8>)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("hub/test/model");
        fs::create_dir_all(&source).unwrap();
        for (name, contents) in files {
            fs::write(source.join(name), contents).unwrap();
        }
        let server = warmset_test_hub::Hub::new(folder.path().join("hub"));
        let server = server.freeze().spawn().unwrap();
        let Ok(ModelUri::Hub(model)) = "hf://test/model".parse() else {
            panic!("it is the URI of a model on the hub");
        };
        let cache = RepositoryCache::of_hub(&folder.path().join("cache"), &model, Part::Whole);
        let repository = Repository::new(Arc::new(Hub::at(server.endpoint())), model);
        Self {
            commit: repository.resolve(None, &CancelToken::default()).unwrap(),
            remote: Remote::Hub(repository),
            folder,
            server,
            cache,
        }
    }

    /// Like a bucket, a folder has versions and no checksums.
    fn without_checksums() -> Self {
        let mut rig = Self::new();
        let source = Location::local(&rig.source(""), &CancelToken::default());
        rig.remote = Remote::Bucket(Stored::find(Part::Whole, source, None).unwrap());
        rig
    }

    fn source(&self, name: &str) -> PathBuf {
        self.folder.path().join("hub/test/model").join(name)
    }

    /// Cancels the download once `is_over` says so of the bytes that are here.
    fn fetch_until(&self, is_over: impl Fn(u64) -> bool) -> Result<PathBuf> {
        let cancel = CancelToken::default();
        let on_progress = |_: &str, held_bytes, _| {
            if is_over(held_bytes) {
                cancel.cancel();
            }
        };
        Fetch::new(
            &self.remote,
            &self.cache,
            &self.commit,
            &cancel,
            &on_progress,
        )?
        .run()
    }

    fn fetch(&self) -> Vec<u8> {
        fs::read(self.fetch_until(|_| false).unwrap().join(WEIGHTS)).unwrap()
    }

    fn file(&self) -> RemoteFile {
        let cancel = CancelToken::default();
        let fetch = Fetch::new(
            &self.remote,
            &self.cache,
            &self.commit,
            &cancel,
            &|_, _, _| {},
        );
        fetch.unwrap().required(WEIGHTS).unwrap()
    }

    /// Spoils replies whether or not their range is the file's last.
    fn inject(&self, fault: Fault, times: usize) {
        self.server.inject("/cdn/", fault, times);
        self.server.inject_in_parts("/cdn/", fault, times);
    }

    fn requests_to(&self, pattern: &str) -> Vec<Request> {
        let mut requests = self.server.requests();
        requests.retain(|request| request.path.contains(pattern));
        requests
    }

    /// The length of each range that the CDN has been asked for.
    fn asked_bytes(&self) -> Vec<u64> {
        let length = |request: &Request| {
            request.last_byte.map_or(SIZE_BYTES, |last| last + 1) - request.first_byte.unwrap()
        };
        self.requests_to("/cdn/").iter().map(length).collect()
    }

    /// Leaves the file as a download would that was killed after saving `bytes` at `start`.
    fn save(&self, start: u64, bytes: &[u8]) {
        let file = self.file();
        self.cache.prepare_partial(&file, true).unwrap();
        let partial = self.cache.partial(&file);
        let data = partial.open().unwrap();
        data.write_all_at(bytes, start).unwrap();
        (partial.save(&data, &(start..start + bytes.len() as u64))).unwrap();
    }
}

#[test]
fn each_byte_is_asked_for_once_in_a_bounded_range_and_the_hub_only_once() {
    let rig = Rig::with_files(&[(WEIGHTS, contents(0).repeat(4))]);
    assert!(rig.fetch() == contents(0).repeat(4));
    let mut ranges = rig.requests_to("/cdn/");
    ranges.sort_by_key(|request| request.first_byte);
    let mut position = 0;
    for range in ranges {
        assert_eq!(range.first_byte, Some(position));
        let end = range.last_byte.map_or(4 * SIZE_BYTES, |last| last + 1);
        assert!(end - position <= MAX_RANGE_BYTES);
        position = end;
    }
    assert_eq!(position, 4 * SIZE_BYTES);
    assert_eq!(rig.requests_to("/resolve/").len(), 1);
}

#[test]
fn files_that_are_empty_or_alike_are_fetched_beside_the_others() {
    let files = [
        ("a.safetensors", contents(0)),
        ("b.safetensors", contents(1)),
        ("c.safetensors", contents(0)),
        ("config.json", b"{}".to_vec()),
        ("merges.txt", Vec::new()),
    ];
    let rig = Rig::with_files(&files);
    let folder = rig.fetch_until(|_| false).unwrap();
    for (name, contents) in files {
        assert!(fs::read(folder.join(name)).unwrap() == contents, "{name}");
    }
    assert_eq!(rig.asked_bytes().iter().sum::<u64>(), 2 * SIZE_BYTES);
}

#[test]
fn every_connection_is_open_at_once_and_a_cancelled_download_keeps_what_each_has_got() {
    let rig = Rig::new();
    let stall = Fault::Stall { after_bytes: 100 };
    rig.server.inject_in_parts("/cdn/", stall, CONNECTIONS);
    let stalled_bytes = 100 * CONNECTIONS as u64;
    let cancelled = rig.fetch_until(|held_bytes| held_bytes == stalled_bytes);
    assert!(matches!(cancelled, Err(ModelError::Cancelled(_))));
    assert_eq!(rig.asked_bytes().len(), CONNECTIONS);
    let missing_bytes = SIZE_BYTES - stalled_bytes;
    assert_eq!(rig.cache.missing_bytes(&rig.file()), missing_bytes);

    assert!(rig.fetch() == contents(0));
    let resumed = &rig.asked_bytes()[CONNECTIONS..];
    assert_eq!(resumed.iter().sum::<u64>(), missing_bytes);
}

#[test]
fn threads_that_want_the_same_model_download_it_once() {
    let rig = Rig::new();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(rig.fetch() == contents(0)));
        }
    });
    assert_eq!(rig.asked_bytes().iter().sum::<u64>(), SIZE_BYTES);
}

#[test]
fn a_download_with_no_holes_and_no_journal_is_resumed() {
    let rig = Rig::new();
    let start = rig.cache.partial(&rig.file()).path().with_extension("");
    fs::create_dir_all(start.parent().unwrap()).unwrap();
    fs::write(&start, &contents(0)[..300_000]).unwrap();
    assert_eq!(rig.cache.missing_bytes(&rig.file()), 100_000);
    assert!(rig.fetch() == contents(0));
    assert_eq!(rig.asked_bytes().iter().sum::<u64>(), 100_000);
    assert_eq!(fs::read_dir(start.parent().unwrap()).unwrap().count(), 0);
}

#[test]
fn a_saved_range_that_is_wrong_is_found_by_the_checksum() {
    let rig = Rig::new();
    rig.save(5000, &[7; 1000]);
    assert!(rig.fetch() == contents(0));
}

#[test]
fn a_server_that_ignores_ranges_sends_the_file_once() {
    let rig = Rig::new();
    rig.save(5000, &contents(0)[5000..6000]);
    rig.inject(Fault::IgnoreRange, usize::MAX);
    assert!(rig.fetch() == contents(0));
    assert_eq!(rig.asked_bytes().len(), 1);
}

#[test]
fn replies_that_are_cut_refused_or_whole_still_make_the_file() {
    let rig = Rig::new();
    rig.inject(Fault::Cut { after_bytes: 10 }, 20);
    rig.inject(Fault::RetryAfter { seconds: 0 }, 3);
    rig.inject(Fault::Status(503), 3);
    rig.inject(Fault::IgnoreRange, 3);
    assert!(rig.fetch() == contents(0));
}

#[test]
fn a_signature_that_is_refused_is_renewed_for_the_whole_file() {
    let rig = Rig::new();
    (rig.server).inject_in_parts("/cdn/", Fault::Cut { after_bytes: 10 }, 1);
    rig.server.inject_in_parts("/cdn/", Fault::Status(403), 1);
    assert!(rig.fetch() == contents(0));
    let resolved = rig.requests_to("/resolve/");
    let first_bytes: Vec<_> = resolved.iter().map(|it| it.first_byte).collect();
    assert_eq!(first_bytes, [Some(0), None]);
}

#[test]
fn a_file_with_no_checksum_is_resumed_only_from_its_journal() {
    let rig = Rig::without_checksums();
    let mut expected = contents(0);
    // Only a range that is not fetched again can keep these bytes.
    expected[5000..6000].fill(7);
    rig.save(5000, &expected[5000..6000]);
    assert!(rig.fetch() == expected);

    let blob = rig.cache.snapshot(&rig.commit).join(WEIGHTS);
    fs::write(blob, &expected).unwrap();
    assert!(rig.fetch() == contents(0));
}

#[test]
fn a_file_that_has_changed_since_its_first_range_is_refused() {
    let rig = Rig::without_checksums();
    rig.save(0, &contents(0)[..1000]);
    fs::write(rig.source(WEIGHTS), &contents(1)[1..]).unwrap();
    let outcome = rig.fetch_until(|_| false);
    assert!(matches!(outcome, Err(ModelError::Changed)));
}
