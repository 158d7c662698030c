//! Mocks of NVIDIA's driver libraries, for machines with no GPU.
//!
//! A product binary meets them as it would the real ones: put [`library_dir`] on its
//! `LD_LIBRARY_PATH`.

pub mod cuda;
pub mod nvml;

use std::path::Path;

/// The files in [`library_dir`].
pub const LIBRARIES: [&str; 2] = ["libcuda.so", "libnvidia-ml.so.1"];

pub fn library_dir() -> &'static Path {
    Path::new(env!("OUT_DIR"))
}

/// The folder of the mock of `libcublasLt.so`, which a machine with only the driver lacks. It needs
/// [`library_dir`] too.
pub fn cublas_dir() -> &'static Path {
    Path::new(concat!(env!("OUT_DIR"), "/cublas"))
}
