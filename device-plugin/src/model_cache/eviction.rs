//! Measures the caches on disk, and chooses which models and compile caches to evict. Every call blocks.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use rustix::fs::{CWD, renameat};
use tracing::{info, warn};
use warmset_core::limits::{MAX_COUNT, MAX_RESIDENT_MODELS, MAX_URI_BYTES};
use warmset_core::{ModelUri, ResidentModel, Tier};
use warmset_wire::cache::{
    BUCKETS_ORG, COMPILED_FOLDER, MODELS_FOLDER, REFERENCES_FOLDER, URI_FILE, referenced_model,
};
use warmset_wire::space::Space;

use super::folder::Folder;
use super::requests::{Requests, granted_bytes};
use crate::state_dir::{StateDir, Tenant};

/// A model's files lie two folders deep, and a compiler's about ten.
const MAX_DEPTH: u32 = 24;
const MAX_COMMIT_BYTES: u64 = 64;

#[derive(Clone)]
pub struct Disk {
    pub state_dir: StateDir,
    pub budget_bytes: u64,
    pub min_free_percent: u8,
}

/// What one scan of the caches found.
#[derive(Default)]
pub struct Usage {
    /// The most recently used first, and no more than a `Gpu` can list.
    pub models: Arc<[ResidentModel]>,
    /// The size of all the caches, after eviction.
    pub bytes: u64,
    /// How far the caches are still over the budget, because their models are in use.
    pub excess_bytes: u64,
    /// How far the disk is still below its minimum free space, with nothing left to evict.
    pub shortfall_bytes: u64,
}

/// A folder that is evicted whole: a model's repository, or a runtime's compile cache.
struct Entry {
    tenant: Tenant,
    /// A compile cache has none.
    org: Option<String>,
    name: String,
    bytes: u64,
    last_used: SystemTime,
}

fn total_bytes<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> u64 {
    let sizes = entries.into_iter().map(|entry| entry.bytes);
    sizes.fold(0, u64::saturating_add)
}

impl Disk {
    pub fn tenants(&self) -> Vec<Tenant> {
        let caches = Folder::open(&self.state_dir.caches()).into_iter();
        let names = caches.flat_map(|caches| caches.names());
        (names.filter_map(|name| Tenant::from_folder_name(name.to_str().ok()?))).collect()
    }

    pub fn clear(&self, tenant: &Tenant) -> io::Result<()> {
        fs::remove_dir_all(self.state_dir.cache(tenant))
    }

    pub fn space(&self) -> Space {
        let caches = Folder::open(&self.state_dir.caches());
        let space = caches.and_then(|it| Space::measure(it.handle(), self.min_free_percent));
        // A disk that cannot be measured is no reason to empty the caches.
        space.unwrap_or(Space::UNLIMITED)
    }

    pub fn requests(&self) -> Vec<Requests> {
        let read = |tenant| Requests::read(&Folder::open(&self.state_dir.cache(tenant)).ok()?);
        self.tenants().iter().filter_map(read).collect()
    }

    /// Removes the least recently used entries until the rest are within the budget, and the
    /// disk has its minimum free space plus the space that workers have asked for.
    pub fn trim(&self) -> Usage {
        // A removal may have been cut short.
        let _ = fs::remove_dir_all(self.state_dir.trash());
        self.trim_with(self.space())
    }

    pub(super) fn trim_with(&self, space: Space) -> Usage {
        let requests = self.requests();
        let mut entries = self.entries();
        entries.sort_by_key(|entry| entry.last_used);
        let wanted_bytes = if requests.is_empty() {
            0
        } else {
            let unused = (entries.iter()).filter(|it| self.lock(it).is_some());
            granted_bytes(&requests, space, total_bytes(unused))
        };
        let bytes_before = total_bytes(&entries);
        let mut bytes_to_free = (bytes_before.saturating_sub(self.budget_bytes))
            .max(space.shortfall_bytes(wanted_bytes));
        entries.retain(|entry| {
            let is_removed = bytes_to_free > 0 && self.remove_unless_locked(entry);
            if is_removed {
                bytes_to_free = bytes_to_free.saturating_sub(entry.bytes);
            }
            !is_removed
        });
        requests.into_iter().for_each(Requests::acknowledge);

        let bytes = total_bytes(&entries);
        entries.sort_by_key(|entry| Reverse(entry.last_used));
        let models = (entries.iter()).flat_map(|entry| self.models(entry));
        Usage {
            models: models.take(MAX_RESIDENT_MODELS).collect(),
            bytes,
            excess_bytes: bytes.saturating_sub(self.budget_bytes),
            shortfall_bytes: space
                .shortfall_bytes(0)
                .saturating_sub(bytes_before - bytes),
        }
    }

    fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for tenant in self.tenants() {
            let orgs = self.folder(&tenant, MODELS_FOLDER);
            let orgs = (orgs.iter().flat_map(Folder::children)).map(|(org, it)| (Some(org), it));
            let compiled = self.folder(&tenant, COMPILED_FOLDER).map(|it| (None, it));
            for (org, parent) in orgs.chain(compiled) {
                entries.extend(parent.children().filter_map(|(name, folder)| {
                    Some(Entry {
                        tenant: tenant.clone(),
                        org: org.clone(),
                        name,
                        bytes: folder.bytes(MAX_DEPTH),
                        last_used: folder.handle().metadata().ok()?.modified().ok()?,
                    })
                }));
            }
        }
        entries
    }

    /// The revisions that were fetched whole.
    fn models(&self, entry: &Entry) -> Vec<ResidentModel> {
        let (Some(org), Some((_, folder))) = (&entry.org, self.open(entry)) else {
            return Vec::new();
        };
        let Some(references) = folder.child(REFERENCES_FOLDER) else {
            return Vec::new();
        };
        let uri = |reference: &str| match org.as_str() {
            BUCKETS_ORG => (folder.read(URI_FILE, MAX_URI_BYTES as u64)?.parse().ok())
                .filter(|uri: &ModelUri| uri.to_string().starts_with(BUCKETS_ORG)),
            org => referenced_model(org, &entry.name, reference),
        };
        let models = references.names().filter_map(|file| {
            let is_commit = |text: &String| text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let commit = references.read(&file, MAX_COMMIT_BYTES).filter(is_commit)?;
            Some(ResidentModel {
                uri: uri(file.to_str().ok()?)?,
                quantization: None,
                blend: None,
                runtime: None,
                needs_runtime: false,
                revision: Some(commit).filter(|commit| !commit.is_empty())?,
                tier: Tier::Disk,
                bytes: entry.bytes.min(MAX_COUNT),
                namespace: Some(entry.tenant.namespace.clone()),
            })
        });
        models.take(MAX_RESIDENT_MODELS).collect()
    }

    /// The folder is first renamed out of the tenant's cache, so no worker sees half of it.
    fn remove_unless_locked(&self, entry: &Entry) -> bool {
        let (name, bytes) = (&entry.name, entry.bytes);
        let Some((parent, folder)) = self.lock(entry) else {
            return false;
        };
        // Each removal has its own folder, so that a failed removal cannot block a later one.
        let trash = self.state_dir.trash();
        let bin = fs::create_dir_all(&trash).and_then(|()| tempfile::tempdir_in(&trash));
        let removed = bin.and_then(|bin| {
            renameat(parent.handle(), name, CWD, bin.path().join(name))?;
            drop(folder);
            bin.close()
        });
        let namespace = &entry.tenant.namespace;
        let parent = entry.org.as_deref().unwrap_or(COMPILED_FOLDER);
        let folder = format!("{parent}/{name}");
        match &removed {
            Ok(()) => info!(namespace, folder, bytes, "evicted from the cache"),
            Err(error) => warn!(namespace, folder, "cannot remove from the cache: {error}"),
        }
        removed.is_ok()
    }

    /// Opens the entry as [`Self::open`] does, unless a worker is using it.
    fn lock(&self, entry: &Entry) -> Option<(Folder, Folder)> {
        (self.open(entry)).filter(|(_, folder)| folder.handle().try_lock().is_ok())
    }

    /// The folder that holds the entry, and the entry's own.
    fn open(&self, entry: &Entry) -> Option<(Folder, Folder)> {
        let parent = match &entry.org {
            Some(org) => self.folder(&entry.tenant, MODELS_FOLDER)?.child(org)?,
            None => self.folder(&entry.tenant, COMPILED_FOLDER)?,
        };
        let folder = parent.child(&entry.name)?;
        Some((parent, folder))
    }

    fn folder(&self, tenant: &Tenant, name: &str) -> Option<Folder> {
        (Folder::open(&self.state_dir.cache(tenant)).ok()?).child(name)
    }
}
