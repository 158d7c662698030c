//! The environment variables that describe the CUDA double's GPUs.
//!
//! The double runs the engine's own kernel sources on the host. That checks their indexing,
//! arithmetic, alignment and barriers. It says nothing of speed, or of what the driver makes of
//! the PTX: `cargo xtask gpu-bundle` checks those.

/// The UUIDs of the GPUs to show, as a container runtime reads it. Default: one GPU.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// Default: 1 GiB.
pub const MEMORY_BYTES: &str = "CUDA_DOUBLE_MEMORY_BYTES";
/// The major compute capability. Default: 8.
pub const CAPABILITY: &str = "CUDA_DOUBLE_CAPABILITY";
/// Default: 8.
pub const MULTIPROCESSORS: &str = "CUDA_DOUBLE_MULTIPROCESSORS";
/// `1` runs blocks and threads last to first.
pub const REVERSED: &str = "CUDA_DOUBLE_REVERSED";
/// The launch, counted from 1, that meets an illegal address and poisons the context.
pub const FAULT_AT_LAUNCH: &str = "CUDA_DOUBLE_FAULT_AT_LAUNCH";
/// A file that each launched kernel's name is appended to.
pub const LAUNCH_LOG: &str = "CUDA_DOUBLE_LAUNCH_LOG";
/// A file that is kept holding the most bytes that have been allocated at once.
pub const PEAK_FILE: &str = "CUDA_DOUBLE_PEAK_FILE";
