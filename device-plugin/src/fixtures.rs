//! Small builders for tests.

use std::os::unix::fs::MetadataExt;

use clap::{Args, Command};
use tempfile::TempDir;
use warmset_core::{ResidentModel, Tier};
use warmset_crds::Holder;

use crate::discovery::Inventory;
use crate::health::Timeouts;
use crate::nvml::{Card, Skipped};
use crate::state_dir::{Owner, StateDir};

/// A name that only a worker may have.
pub const WORKER: &str = "warmset-worker-0123456789ab";

pub fn holder(namespace: &str) -> Holder {
    Holder {
        namespace: namespace.to_owned(),
        pod: "worker".to_owned(),
    }
}

pub fn card(uuid: &str) -> Card {
    Card {
        index: 0,
        minor: Some(0),
        uuid: uuid.to_owned(),
        product: "Test GPU".to_owned(),
        memory_total_bytes: 80 << 30,
        memory_free_bytes: 80 << 30,
        unified_memory: false,
        compute_capability: "9.0".to_owned(),
        multiprocessors: Some(132),
        uncorrected_ecc_errors: Some(0),
        nvlink_peers: Vec::new(),
    }
}

pub fn skipped(index: u32) -> Skipped {
    Skipped {
        index,
        uuid: format!("GPU-{index}"),
        product: "Test GPU".to_owned(),
        reason: "it is in MIG mode",
    }
}

/// The cards, in slots from 0 up.
pub fn inventory(cards: impl IntoIterator<Item = Card>) -> Inventory {
    let mut inventory = Inventory::cpu(0);
    inventory.set_gpus((0..).zip(cards).collect(), None);
    inventory
}

/// The defaults.
pub fn timeouts() -> Timeouts {
    from_flags(&[])
}

pub fn from_flags<T: Args>(flags: &[&str]) -> T {
    let command = T::augment_args(Command::new("serve").no_binary_name(true));
    T::from_arg_matches(&command.get_matches_from(flags)).unwrap()
}

pub fn resident(name: &str) -> ResidentModel {
    ResidentModel {
        uri: format!("hf://org/{name}").parse().unwrap(),
        quantization: None,
        blend: None,
        runtime: None,
        needs_runtime: false,
        revision: "abc".to_owned(),
        tier: Tier::Gpu,
        bytes: 1,
        namespace: None,
    }
}

pub fn parked(name: &str) -> ResidentModel {
    ResidentModel {
        tier: Tier::Host,
        ..resident(name)
    }
}

pub fn cached(namespace: &str, name: &str) -> ResidentModel {
    ResidentModel {
        tier: Tier::Disk,
        namespace: Some(namespace.to_owned()),
        ..resident(name)
    }
}

/// Not under `TMPDIR`, whose path may be too long for a socket.
pub fn short_folder() -> TempDir {
    tempfile::tempdir_in("/tmp").unwrap()
}

/// Its workers run as this process does, so that tests need no root.
pub fn state_dir() -> (TempDir, StateDir) {
    let folder = short_folder();
    let metadata = folder.path().metadata().unwrap();
    let worker = Owner {
        user: metadata.uid(),
        group: metadata.gid(),
    };
    let state_dir = StateDir::create(folder.path(), worker).unwrap();
    (folder, state_dir)
}
