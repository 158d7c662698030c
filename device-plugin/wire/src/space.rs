//! How the plugin and the workers keep part of the cache's file system free, so that kubelet does
//! not evict the node's pods for disk pressure.
//!
//! Only the plugin can evict from every namespace's cache. So a worker whose download does not fit
//! creates the empty file `<cache>/space-requests/<bytes>.<anything>`, and waits. The plugin evicts
//! if that can free enough space, and then removes the file whether it could or not.

use std::io;
use std::os::fd::AsFd;

/// The variable that gives a worker the chart's `devicePlugin.minFreeDiskPercent`.
pub const MIN_FREE_PERCENT_VARIABLE: &str = "WARMSET_MIN_FREE_DISK_PERCENT";

/// The folder in a namespace's cache that holds its workers' requests.
pub const REQUESTS_FOLDER: &str = "space-requests";

/// The start of the name of a request for `bytes`.
pub fn request_prefix(bytes: u64) -> String {
    format!("{bytes}.")
}

/// The bytes that a request of this name asks for.
pub fn requested_bytes(name: &str) -> Option<u64> {
    name.split_once('.')?.0.parse().ok()
}

/// The free space of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// What an ordinary user can still write. This is the figure that kubelet watches.
    pub available_bytes: u64,
    /// How much of that must stay free.
    pub reserve_bytes: u64,
}

impl Space {
    pub const UNLIMITED: Self = Self {
        available_bytes: u64::MAX,
        reserve_bytes: 0,
    };

    /// Measures the file system that holds `file`.
    pub fn measure(file: impl AsFd, min_free_percent: u8) -> io::Result<Self> {
        let disk = rustix::fs::fstatvfs(file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        Ok(Self::of(
            bytes(disk.f_blocks),
            bytes(disk.f_bavail),
            min_free_percent,
        ))
    }

    fn of(total_bytes: u64, available_bytes: u64, min_free_percent: u8) -> Self {
        // Some network file systems report no size at all.
        if total_bytes == 0 {
            return Self::UNLIMITED;
        }
        Self {
            available_bytes,
            reserve_bytes: (total_bytes.saturating_mul(min_free_percent.into())).div_ceil(100),
        }
    }

    /// How much must be freed before `wanted_bytes` can be written.
    pub fn shortfall_bytes(self, wanted_bytes: u64) -> u64 {
        (self.reserve_bytes.saturating_add(wanted_bytes)).saturating_sub(self.available_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_a_share_of_the_whole_disk_as_kubelet_measures_it() {
        let space = Space::of(2000, 400, 15);
        assert_eq!(space.reserve_bytes, 300);
        assert_eq!([100, 101].map(|bytes| space.shortfall_bytes(bytes)), [0, 1]);
    }

    #[test]
    fn a_file_system_that_reports_no_size_is_never_full() {
        assert_eq!(Space::of(0, 0, 15).shortfall_bytes(1 << 40), 0);
    }
}
