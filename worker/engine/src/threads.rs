//! How many threads to compute with.

use std::num::NonZeroUsize;

/// As many threads as this process's affinity mask and its cgroup's CPU limit allow.
pub fn default_threads() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}
