//! How much of a model a runtime's server may keep in host memory. The planner and the worker
//! both apply these rules.

use crate::Footprint;

/// A server uses all the GPU memory that it is given, and its CUDA context comes on top of that.
const GPU_BUDGET_PERCENT: u64 = 90;

impl Footprint {
    /// The memory that a server is told to use on a GPU that has `free_bytes`.
    pub fn gpu_budget_bytes(free_bytes: u64) -> u64 {
        free_bytes / 100 * GPU_BUDGET_PERCENT
    }

    /// What a server must keep in host memory on a GPU that has `free_bytes`. It is a whole number
    /// of GiB, because servers are told it in that unit.
    pub fn offload_bytes(&self, free_bytes: u64) -> u64 {
        if self.fits(free_bytes) {
            return 0;
        }
        let excess_bytes = self.least_bytes() - Self::gpu_budget_bytes(free_bytes);
        excess_bytes.div_ceil(1 << 30).saturating_mul(1 << 30)
    }

    /// The most that may be offloaded in a pod with this memory limit. The other half is for the
    /// server itself, and for pinned buffers, whose sizes are rounded up.
    pub fn max_offload_bytes(pod_memory_bytes: u64) -> u64 {
        pod_memory_bytes / 2
    }
}
