//! The paths in the state folder, and their permissions.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};
use warmset_crds::Holder;
use warmset_wire::{Device, Environment};

/// The user and group that a worker runs as.
#[derive(Clone, Copy)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

/// A namespace and its UID. A namespace that is created again under the same name is a new tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenant {
    pub namespace: String,
    pub uid: String,
}

impl Tenant {
    pub fn from_folder_name(name: &str) -> Option<Self> {
        let (namespace, uid) = name.split_once('.')?;
        let tenant = Self {
            namespace: namespace.to_owned(),
            uid: uid.to_owned(),
        };
        tenant.is_well_formed().then_some(tenant)
    }

    fn is_well_formed(&self) -> bool {
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        let is_label = |text: &str| !text.is_empty() && text.bytes().all(is_plain);
        is_label(&self.namespace) && is_label(&self.uid)
    }
}

/// A worker's devices, by slot.
pub type SlotDevices = BTreeMap<u32, Device>;

/// The paths on the node that are mounted into a worker's container.
pub struct Mounts {
    pub socket_folder: PathBuf,
    pub lock: PathBuf,
    pub cache: PathBuf,
}

#[derive(Clone)]
pub struct StateDir {
    root: PathBuf,
    worker: Owner,
}

impl StateDir {
    pub fn create(root: &Path, worker: Owner) -> anyhow::Result<Self> {
        let shown = root.display();
        ensure!(
            root.is_absolute(),
            "the state folder {shown} must be an absolute path"
        );
        let state_dir = Self {
            root: root.to_owned(),
            worker,
        };
        let anyone = Holder {
            namespace: String::new(),
            pod: String::new(),
        };
        SocketAddr::from_pathname(state_dir.socket(999, &anyone)).with_context(|| {
            format!("the state folder {shown} is too long to hold sockets; keep it to 47 bytes")
        })?;
        for part in ["caches", "locks", "sockets"] {
            create_folder(&state_dir.part(part))
                .with_context(|| format!("cannot write to the state folder {shown}"))?;
        }
        Ok(state_dir)
    }

    pub fn slot_record(&self) -> PathBuf {
        self.root.join("slots.json")
    }

    pub fn fault_record(&self) -> PathBuf {
        self.root.join("faults.json")
    }

    pub fn caches(&self) -> PathBuf {
        self.part("caches")
    }

    pub fn cache(&self, Tenant { namespace, uid }: &Tenant) -> PathBuf {
        self.caches().join(format!("{namespace}.{uid}"))
    }

    pub fn trash(&self) -> PathBuf {
        self.part("trash")
    }

    /// Creates whichever of a worker's mounts are missing. Its socket is that of its first slot.
    ///
    /// In shared allocation the mounts are listed before the number of GPUs is known. So the other
    /// devices' locks are hard links in the socket's folder, and not mounts of their own.
    pub fn prepare_mounts(
        &self,
        devices: &SlotDevices,
        holder: &Holder,
        tenant: &Tenant,
    ) -> io::Result<Mounts> {
        let (&first, device) = (devices.first_key_value()).ok_or(io::ErrorKind::InvalidInput)?;
        let mounts = Mounts {
            cache: self.prepare_cache(tenant)?,
            socket_folder: self.prepare_socket_folder(first, holder)?,
            lock: self.prepare_lock(first, device)?,
        };
        for (index, (&slot, device)) in devices.iter().enumerate().skip(1) {
            let link = (mounts.socket_folder).join(Environment::lock_file_name(index));
            // If an earlier link stays, the next line fails and says so.
            let _ = fs::remove_file(&link);
            fs::hard_link(self.prepare_lock(slot, device)?, link)?;
        }
        Ok(mounts)
    }

    /// Creates the tenant's cache if it is missing.
    pub fn prepare_cache(&self, tenant: &Tenant) -> io::Result<PathBuf> {
        if !tenant.is_well_formed() {
            let message = format!("{:?} is not the name of a namespace", tenant.namespace);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let cache = self.cache(tenant);
        create_folder(&cache)?;
        lchown(&cache, Some(self.worker.user), Some(self.worker.group))?;
        Ok(cache)
    }

    /// Creates the device's lock file if it is missing. It is never replaced: a lock belongs to an inode.
    pub fn prepare_lock(&self, slot: u32, device: &Device) -> io::Result<PathBuf> {
        let lock = self.part("locks").join(device_name(slot, device));
        let file = OpenOptions::new().append(true).create(true).open(&lock)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(lock)
    }

    /// Creates the folder of [`Self::socket`] if it is missing.
    pub fn prepare_socket_folder(&self, slot: u32, holder: &Holder) -> io::Result<PathBuf> {
        let folder = self.socket_folder(slot, holder);
        create_folder(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(folder)
    }

    pub fn socket(&self, slot: u32, holder: &Holder) -> PathBuf {
        (self.socket_folder(slot, holder)).join(Environment::SOCKET_NAME)
    }

    pub fn remove_socket_folder(&self, slot: u32, holder: &Holder) -> io::Result<()> {
        fs::remove_dir_all(self.socket_folder(slot, holder))
    }

    /// Removes the slot's socket folders, except for those of `holders`.
    pub fn remove_other_socket_folders<'a>(
        &self,
        slot: u32,
        holders: impl IntoIterator<Item = &'a Holder>,
    ) -> io::Result<()> {
        let kept = holders.into_iter().map(|it| self.socket_folder(slot, it));
        let kept: Vec<_> = kept.collect();
        create_folder(&self.sockets(slot))?;
        for entry in fs::read_dir(self.sockets(slot))? {
            let folder = entry?.path();
            if !kept.contains(&folder) {
                fs::remove_dir_all(folder)?;
            }
        }
        Ok(())
    }

    /// It is named by a hash because a socket's whole path must fit in 107 bytes.
    fn socket_folder(&self, slot: u32, Holder { namespace, pod }: &Holder) -> PathBuf {
        let digest = Sha256::digest(format!("{namespace}/{pod}"));
        let lease = (digest[..16].iter()).fold(0, |lease, &byte| lease << 8 | u128::from(byte));
        self.sockets(slot).join(format!("{lease:032x}"))
    }

    fn sockets(&self, slot: u32) -> PathBuf {
        self.part("sockets").join(slot.to_string())
    }

    pub(super) fn part(&self, name: &str) -> PathBuf {
        self.root.join("v1").join(name)
    }
}

/// A device's name in the state folder. A GPU keeps its name when it moves to another slot.
pub fn device_name(slot: u32, device: &Device) -> String {
    match device {
        Device::Cpu => format!("cpu-{slot}"),
        Device::Gpu { uuid } => uuid.clone(),
    }
}

/// Whatever this creates is closed to the node's other users.
pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{holder, state_dir};

    #[test]
    fn a_namespace_cannot_name_a_path() {
        let (_folder, state_dir) = state_dir();
        for namespace in ["", "..", "../locks", "/tmp", "a/b"] {
            let tenant = Tenant {
                namespace: namespace.to_owned(),
                uid: "1".to_owned(),
            };
            assert!(state_dir.prepare_cache(&tenant).is_err(), "{namespace}");
        }
    }

    #[test]
    fn only_the_holders_socket_folder_survives_a_restart() {
        let (_folder, state_dir) = state_dir();
        let prepare = |slot, namespace| state_dir.prepare_socket_folder(slot, &holder(namespace));
        let folders = [prepare(0, "a"), prepare(0, "b"), prepare(1, "a")].map(Result::unwrap);

        (state_dir.remove_other_socket_folders(0, Some(&holder("b")))).unwrap();
        assert_eq!(folders.map(|folder| folder.exists()), [false, true, true]);
    }

    #[test]
    fn a_folder_too_long_for_a_socket_is_refused_at_the_stated_length() {
        let (folder, state_dir) = state_dir();
        let length = 47 - folder.path().as_os_str().len() - 1;
        let create = |name: String| StateDir::create(&folder.path().join(name), state_dir.worker);
        assert!(create("a".repeat(length)).is_ok());
        let error = create("a".repeat(length + 1)).err().unwrap();
        assert!(error.to_string().contains("keep it to 47 bytes"));
    }
}
