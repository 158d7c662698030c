//! `cargo xtask kernels`: compiles the CUDA kernels to the PTX that the binaries embed.

use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{conda, paths, progress, workspace};

/// PTX needs a driver as new as its compiler, so the oldest CUDA 12 reaches the most nodes.
const NVRTC: &str = "cuda-nvrtc=12.0.76";

pub const COMPILER: &str = "--bin=warmset-ptx";

pub fn generate() -> Result<()> {
    workspace::build(&[COMPILER])?;
    let mut compiler = compiler()?;
    progress::step("Compiling the kernels with NVRTC", || compiler.run())
}

/// Fails if a kernel does not compile, or the stored PTX is out of date. Needs [`COMPILER`] built.
pub fn checker() -> Result<Command> {
    let mut checker = compiler()?;
    checker.arg("--check");
    Ok(checker)
}

fn compiler() -> Result<Command> {
    let nvrtc = conda::environment("nvrtc", &[NVRTC])?;
    let mut compiler = Command::new(paths::binary("warmset-ptx"));
    (compiler.arg(paths::root())).env("LD_LIBRARY_PATH", nvrtc.join("lib"));
    Ok(compiler)
}
