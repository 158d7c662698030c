//! Binaries built as they are shipped, for whatever is timed.

use std::path::PathBuf;

use anyhow::Result;

use crate::process::{Run, cargo};
use crate::{paths, progress};

/// Returns each binary's path.
pub fn build<const N: usize>(binaries: [&str; N]) -> Result<[PathBuf; N]> {
    progress::step("Building with the release profile", || {
        cargo()
            .args(["build", "--release", "--workspace"])
            .args(binaries.map(|binary| format!("--bin={binary}")))
            .run()
    })?;
    Ok(binaries.map(|binary| folder().join(binary)))
}

pub fn folder() -> PathBuf {
    paths::target().join("release")
}
