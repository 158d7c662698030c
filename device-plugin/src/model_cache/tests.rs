//! Real folders, with the test in the part of the workers and of the API server.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures::channel::mpsc;
use rustix::fs::{CWD, Mode};
use tempfile::TempDir;
use tokio::time::sleep;
use warmset_core::ResidentModel;
use warmset_core::limits::MAX_RESIDENT_MODELS;
use warmset_wire::space::{REQUESTS_FOLDER, Space, request_prefix};

use super::eviction::Disk;
use super::manager::{CacheManager, SCAN_INTERVAL};
use crate::api::{NamespaceEvent, Namespaces};
use crate::fixtures::state_dir;
use crate::state_dir::Tenant;

const MODEL_BYTES: u64 = 1000;

struct Rig {
    disk: Disk,
    uses: u64,
    folder: TempDir,
}

impl Rig {
    fn with_budget_for(models: u64) -> Self {
        let (folder, state_dir) = state_dir();
        let disk = Disk {
            state_dir,
            budget_bytes: models * MODEL_BYTES,
            min_free_percent: 0,
        };
        Self {
            disk,
            uses: 0,
            folder,
        }
    }

    /// `tenant` is `namespace.uid`.
    fn cache(&self, tenant: &str) -> PathBuf {
        let tenant = Tenant::from_folder_name(tenant).unwrap();
        self.disk.state_dir.prepare_cache(&tenant).unwrap()
    }

    /// Leaves a model as a worker would, used later than any before it.
    fn fetch(&mut self, tenant: &str, name: &str) -> PathBuf {
        let repository = self.cache(tenant).join("v1/org").join(name);
        for part in ["blobs", "refs"] {
            fs::create_dir_all(repository.join(part)).unwrap();
        }
        fs::write(repository.join("refs/main"), "abc").unwrap();
        let weights = vec![1; usize::try_from(MODEL_BYTES).unwrap() - 3];
        fs::write(repository.join("blobs/weights"), weights).unwrap();
        self.uses += 1;
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(self.uses);
        File::open(&repository).unwrap().set_modified(used).unwrap();
        repository
    }

    fn trim(&self) -> Vec<String> {
        names(&self.disk.trim().models)
    }

    fn request(&self, tenant: &str, bytes: u64) -> PathBuf {
        let folder = self.cache(tenant).join(REQUESTS_FOLDER);
        fs::create_dir_all(&folder).unwrap();
        let request = folder.join(request_prefix(bytes));
        File::create(&request).unwrap();
        request
    }
}

fn names(models: &[ResidentModel]) -> Vec<String> {
    let name = |model: &ResidentModel| {
        format!("{}/{}", model.namespace.as_ref().unwrap(), model.uri.name())
    };
    models.iter().map(name).collect()
}

#[test]
fn the_least_recently_used_go_first_whoever_owns_them() {
    let mut rig = Rig::with_budget_for(2);
    rig.fetch("team.1", "a");
    let oldest = rig.fetch("other.2", "a");
    assert_eq!(rig.trim(), ["other/a", "team/a"]);

    rig.fetch("team.1", "a");
    rig.fetch("team.1", "b");
    assert_eq!(rig.trim(), ["team/b", "team/a"]);
    assert!(!oldest.exists());
    assert_eq!(rig.disk.state_dir.trash().read_dir().unwrap().count(), 0);
}

#[test]
fn a_model_from_a_bucket_is_listed_by_its_uri_and_kept_to_the_budget() {
    let mut rig = Rig::with_budget_for(2);
    let buckets = rig.cache("team.1").join("v1/s3:");
    fs::create_dir_all(&buckets).unwrap();
    for (name, uri) in [
        ("old", "s3://b/old"),
        ("x", "hf://a/b"),
        ("new", "s3://b/new"),
    ] {
        let repository = rig.fetch("team.1", name);
        let used = repository.metadata().unwrap().modified().unwrap();
        fs::write(repository.join("blobs/weights"), [0; 900]).unwrap();
        fs::write(repository.join("uri"), uri).unwrap();
        File::open(&repository).unwrap().set_modified(used).unwrap();
        fs::rename(repository, buckets.join(name)).unwrap();
    }
    assert_eq!(rig.trim(), ["team/new"]);
    assert!(!buckets.join("old").exists());
}

#[test]
fn a_locked_model_stays_until_it_is_unlocked() {
    let mut rig = Rig::with_budget_for(0);
    let lock = File::open(rig.fetch("team.1", "locked")).unwrap();
    lock.lock_shared().unwrap();
    rig.fetch("team.1", "newer");
    assert_eq!(rig.trim(), ["team/locked"]);
    assert_eq!(rig.disk.trim().excess_bytes, MODEL_BYTES);

    lock.unlock().unwrap();
    assert!(rig.trim().is_empty());
}

#[test]
fn a_compile_cache_counts_toward_the_budget_and_goes_in_its_turn_unless_it_is_locked() {
    let mut rig = Rig::with_budget_for(2);
    let compiled = rig.cache("team.1").join("compiled");
    fs::create_dir(&compiled).unwrap();
    // Each holds the files of a model, which must not make it one.
    let [running, old, new] = ["running", "old", "new"].map(|name| {
        fs::rename(rig.fetch("team.1", name), compiled.join(name)).unwrap();
        compiled.join(name)
    });
    let lock = File::open(&running).unwrap();
    lock.lock_shared().unwrap();
    let usage = rig.disk.trim();
    assert_eq!((usage.bytes, usage.models.len()), (2 * MODEL_BYTES, 0));
    let left = || [&running, &old, &new].map(|folder| folder.exists());
    assert_eq!(left(), [true, false, true]);

    lock.unlock().unwrap();
    rig.fetch("other.2", "a");
    assert_eq!(rig.trim(), ["other/a"]);
    assert_eq!(left(), [false, false, true]);
}

/// A disk that must keep the space of ten models free.
fn space(available_models: u64) -> Space {
    Space {
        available_bytes: available_models * MODEL_BYTES,
        reserve_bytes: 10 * MODEL_BYTES,
    }
}

#[test]
fn a_disk_below_its_free_share_is_relieved_though_the_budget_is_kept() {
    let mut rig = Rig::with_budget_for(100);
    let in_use = File::open(rig.fetch("team.1", "used")).unwrap();
    in_use.lock_shared().unwrap();
    rig.fetch("other.2", "old");
    rig.fetch("team.1", "new");
    assert_eq!(rig.disk.trim_with(space(10)).models.len(), 3);

    let usage = rig.disk.trim_with(space(9));
    assert_eq!(names(&usage.models), ["team/new", "team/used"]);
    assert_eq!(usage.shortfall_bytes, 0);

    let usage = rig.disk.trim_with(space(7));
    assert_eq!(names(&usage.models), ["team/used"]);
    assert_eq!(usage.shortfall_bytes, 2 * MODEL_BYTES);
}

#[test]
fn space_is_freed_for_a_download_only_if_it_would_then_fit() {
    let mut rig = Rig::with_budget_for(100);
    for name in ["a", "b", "c"] {
        rig.fetch("other.2", name);
    }
    let requests = [5, 3].map(|models| rig.request("team.1", models * MODEL_BYTES));
    assert_eq!(names(&rig.disk.trim_with(space(11)).models), ["other/c"]);
    assert!(!requests.iter().any(|request| request.exists()));
}

#[tokio::test(start_paused = true)]
async fn a_request_for_space_is_answered_before_the_next_scan() {
    let rig = Rig::with_budget_for(1);
    let (manager, _cached) = CacheManager::start(rig.disk.clone(), Api::default()).await;
    tokio::spawn(manager.run(futures::stream::empty()));
    let request = rig.request("team.1", 1);
    sleep(SCAN_INTERVAL / 2).await;
    assert!(!request.exists());
}

#[test]
fn half_a_download_takes_its_share_but_is_not_listed() {
    let mut rig = Rig::with_budget_for(2);
    rig.fetch("team.1", "a");
    rig.fetch("team.1", "b");
    fs::remove_file(rig.fetch("team.1", "half").join("refs/main")).unwrap();
    assert_eq!(rig.trim(), ["team/b"]);
}

#[test]
fn only_the_most_recently_used_are_listed() {
    let mut rig = Rig::with_budget_for(1000);
    for number in 0..=MAX_RESIDENT_MODELS {
        rig.fetch("team.1", &number.to_string());
    }
    let listed = rig.trim();
    assert_eq!(listed.len(), MAX_RESIDENT_MODELS);
    assert!(!listed.contains(&"team/0".to_owned()));
}

#[test]
fn no_link_is_followed_to_read_to_measure_or_to_remove() {
    let mut rig = Rig::with_budget_for(2);
    let outside = rig.folder.path().join("outside");
    let kept = outside.join("org/model/refs/main");
    fs::create_dir_all(kept.parent().unwrap()).unwrap();
    fs::write(&kept, "f".repeat(9000)).unwrap();

    let repository = rig.fetch("team.1", "a");
    let cache = rig.cache("team.1");
    symlink(&outside, rig.cache("other.2").join("v1")).unwrap();
    symlink(outside.join("org"), cache.join("v1/linked")).unwrap();
    symlink(outside.join("org/model"), cache.join("v1/org/linked")).unwrap();
    symlink(&outside, repository.join("blobs/linked")).unwrap();
    symlink(&kept, repository.join("refs/linked")).unwrap();
    rustix::fs::mkfifoat(CWD, repository.join("refs/pipe"), Mode::RWXU).unwrap();
    assert_eq!(rig.trim(), ["team/a"]);

    rig.disk.budget_bytes = 0;
    assert!(rig.trim().is_empty());
    for tenant in rig.disk.tenants() {
        rig.disk.clear(&tenant).unwrap();
    }
    assert!(kept.exists() && !cache.exists());
}

/// The UID of each namespace. `None` while the API server is away.
type Api = Arc<Mutex<Option<BTreeMap<&'static str, &'static str>>>>;

impl Namespaces for Api {
    async fn uid(&self, name: &str) -> anyhow::Result<Option<String>> {
        let namespaces = self.lock().unwrap().clone().context("connection refused")?;
        Ok(namespaces.get(name).map(|&uid| uid.to_owned()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_goes_once_the_api_server_says_that_its_namespace_has() {
    let mut rig = Rig::with_budget_for(9);
    rig.fetch("gone.1", "a");
    rig.fetch("reborn.2", "former");
    rig.fetch("reborn.3", "present");
    rig.fetch("team.4", "a");
    let api = Api::default();
    let (manager, cached) = CacheManager::start(rig.disk.clone(), api.clone()).await;
    let (events, stream) = mpsc::unbounded();
    tokio::spawn(manager.run(stream));
    let listed_later = async || {
        sleep(3 * SCAN_INTERVAL).await;
        names(&cached.usage.borrow().models)
    };

    events.unbounded_send(NamespaceEvent::Relisted).unwrap();
    assert_eq!(listed_later().await.len(), 4);
    *api.lock().unwrap() = Some([("reborn", "3"), ("team", "4")].into());
    assert_eq!(listed_later().await, ["team/a", "reborn/present"]);

    *api.lock().unwrap() = Some([("reborn", "3")].into());
    events
        .unbounded_send(NamespaceEvent::Deleted("team".into()))
        .unwrap();
    assert_eq!(listed_later().await, ["reborn/present"]);
    assert_eq!(rig.disk.tenants().len(), 1);
}
