//! Configures the mock of `libnvidia-ml.so.1`.
//!
//! The mock reads its file at every call, so a test can add, change and lose GPUs under a running
//! process. While the file is missing it says that the driver is not loaded.

use std::fs::{self, File};
use std::io::{self, Write};
use std::{fmt, path::Path};

/// The environment variable that names the mock's file.
pub const CONFIG_VARIABLE: &str = "NVML_MOCK_CONFIG";

/// The file that the mock reads from its own folder when [`CONFIG_VARIABLE`] is not set.
pub const CONFIG_FILE: &str = "nvml.conf";

/// Added to the name of the mock's file, it names the file that [`Event`]s are appended to.
pub const EVENTS_SUFFIX: &str = ".events";

/// NVML's bits for the types of event.
pub const ECC_EVENTS: u64 = 2;
pub const XID_EVENTS: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Xid(u32),
    UncorrectableEcc,
}

impl Event {
    /// Its line in the file of events.
    pub fn line(self, uuid: &str) -> String {
        match self {
            Self::Xid(xid) => format!("{uuid} {XID_EVENTS} {xid}\n"),
            Self::UncorrectableEcc => format!("{uuid} {ECC_EVENTS} 0\n"),
        }
    }

    /// Has the mock whose file is `config` tell of it.
    pub fn send(self, config: &Path, uuid: &str) -> io::Result<()> {
        let path = format!("{}{EVENTS_SUFFIX}", config.display());
        let mut events = File::options().append(true).create(true).open(path)?;
        events.write_all(self.line(uuid).as_bytes())
    }
}

/// What is outstanding of the repair of a GPU's memory. The numbers are NVML's field IDs.
#[derive(Clone, Copy, Debug)]
pub enum Repair {
    None = 0,
    RetirementPending = 31,
    RemapPending = 144,
    RemapFailed = 145,
    RecoveryAction = 230,
}

/// How a GPU answers questions about its memory and its MIG mode.
#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Dedicated,
    /// It supports neither question, as GB10 does not.
    Unified,
    /// It is in MIG mode, and answers both.
    Mig,
    /// It refuses both for lack of permission.
    Forbidden,
}

/// A GPU for the mock to report.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub uuid: String,
    pub product: String,
    /// The N of `/dev/nvidiaN`.
    pub minor_number: u32,
    pub memory: Memory,
    pub total_bytes: u64,
    pub used_bytes: u64,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    pub cores: u32,
    /// The count of uncorrectable ones. `None` for a GPU with no ECC.
    pub ecc_errors: Option<u32>,
    /// The types of event that it supports.
    pub event_types: u64,
    pub repair: Repair,
    /// The GPUs of one group reach each other over `NVLink`. 0 is no group.
    pub nvlink_group: u32,
    /// It is counted, but every question about it fails, as when a card falls off the bus.
    pub lost: bool,
}

impl Gpu {
    /// An empty 16 GiB GPU whose UUID ends in `serial`, which is also its minor number.
    pub fn new(serial: u32) -> Self {
        Self {
            uuid: format!("GPU-00000000-0000-0000-0000-{serial:012x}"),
            product: "Emulated GPU".to_owned(),
            minor_number: serial,
            memory: Memory::Dedicated,
            total_bytes: 16 << 30,
            used_bytes: 0,
            compute_capability: (8, 0),
            cores: 512,
            ecc_errors: Some(0),
            event_types: XID_EVENTS | ECC_EVENTS,
            repair: Repair::None,
            nvlink_group: 0,
            lost: false,
        }
    }
}

/// The GPU's line in the mock's file.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.lost { "lost" } else { "ok" };
        let (major, minor) = self.compute_capability;
        writeln!(
            f,
            "{state} {} {} {} {major}.{minor} {} {} {} {} {} {} {} {}",
            self.uuid,
            self.total_bytes,
            self.used_bytes,
            self.cores,
            self.ecc_errors.map_or(-1, i64::from),
            self.event_types,
            self.repair as u32,
            self.minor_number,
            self.memory as u32,
            self.nvlink_group,
            self.product
        )
    }
}

/// The text of a file that shows `gpus`, in index order.
pub fn config(gpus: &[Gpu]) -> String {
    gpus.iter().map(Gpu::to_string).collect()
}

/// Replaces the file at `path` in one step, so that the mock never reads half of it.
pub fn write_config(path: &Path, gpus: &[Gpu]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, config(gpus))?;
    fs::rename(draft, path)
}
