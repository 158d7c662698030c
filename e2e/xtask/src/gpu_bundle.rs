//! `cargo xtask gpu-bundle`: a folder that checks and times the CUDA and NVML paths on a GPU host.

use std::fs;

use anyhow::{Result, ensure};

use crate::{paths, progress, release};

const LIMIT_BYTES: u64 = 60 << 20;

pub fn run() -> Result<()> {
    let bundle = paths::target().join("gpu-bundle");
    let mut files =
        release::build(["warmset-probe", "warmset-worker", "warmset-device-plugin"])?.to_vec();
    for entry in fs::read_dir(paths::root().join("e2e/probe/bundle"))? {
        files.push(entry?.path());
    }

    paths::empty(&bundle)?;
    let mut bytes = 0;
    for file in files.iter().filter(|file| file.is_file()) {
        bytes += fs::copy(file, bundle.join(file.file_name().unwrap_or_default()))?;
    }
    ensure!(
        bytes < LIMIT_BYTES,
        "the bundle has {bytes} bytes, over its limit of {LIMIT_BYTES}"
    );
    println!("{}", bundle.display());
    progress::say(&format!(
        "Copy this folder ({} MiB) to a GPU host, and run its run.sh.",
        bytes >> 20
    ));
    Ok(())
}
