//! Configures the double of `libnvidia-ml.so.1`.
//!
//! The double reads its file at every call, so a test can add, change and lose GPUs under a running
//! process. While the file is missing it says that the driver is not loaded.

use std::{fmt, fs, io, path::Path};

/// The environment variable that names the double's file.
pub const CONFIG_VARIABLE: &str = "NVML_DOUBLE_CONFIG";

/// The file that the double reads from its own folder when [`CONFIG_VARIABLE`] is not set.
pub const CONFIG_FILE: &str = "nvml.conf";

/// A GPU for the double to report.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub uuid: String,
    pub product: String,
    pub total_bytes: u64,
    pub used_bytes: u64,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// It is counted, but every question about it fails, as when a card falls off the bus.
    pub lost: bool,
}

impl Gpu {
    /// An empty 16 GiB GPU whose UUID ends in `serial`.
    pub fn new(serial: u32) -> Self {
        Self {
            uuid: format!("GPU-00000000-0000-0000-0000-{serial:012x}"),
            product: "Emulated GPU".to_owned(),
            total_bytes: 16 << 30,
            used_bytes: 0,
            compute_capability: (8, 0),
            lost: false,
        }
    }
}

/// The GPU's line in the double's file.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.lost { "lost" } else { "ok" };
        let (major, minor) = self.compute_capability;
        writeln!(
            f,
            "{state} {} {} {} {major}.{minor} {}",
            self.uuid, self.total_bytes, self.used_bytes, self.product
        )
    }
}

/// The text of a file that shows `gpus`, in index order.
pub fn config(gpus: &[Gpu]) -> String {
    gpus.iter().map(Gpu::to_string).collect()
}

/// Replaces the file at `path` in one step, so that the double never reads half of it.
pub fn write_config(path: &Path, gpus: &[Gpu]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, config(gpus))?;
    fs::rename(draft, path)
}
