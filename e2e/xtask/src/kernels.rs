//! `cargo xtask kernels`: compiles the CUDA kernels to the PTX that the binaries embed.

use anyhow::Result;

use crate::process::{Run, cmd};
use crate::{cluster, conda, paths, progress};

/// PTX needs a driver as new as its compiler, so the oldest CUDA 12 reaches the most nodes.
const NVRTC: &str = "cuda-nvrtc=12.0.76";

pub fn generate() -> Result<()> {
    cluster::build_workspace(&[])?;
    compile(&[])
}

/// Fails if a kernel does not compile, or the stored PTX is out of date. Needs a built workspace.
pub fn check() -> Result<()> {
    compile(&["--check"])
}

fn compile(flags: &[&str]) -> Result<()> {
    let nvrtc = conda::environment("nvrtc", &[NVRTC])?;
    progress::step("Compiling the kernels with NVRTC", || {
        cmd!(paths::binary("warmset-ptx"), paths::root())
            .args(flags)
            .env("LD_LIBRARY_PATH", nvrtc.join("lib"))
            .run()
    })
}
