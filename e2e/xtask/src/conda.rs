//! Fetches programs from conda-forge, with whichever client the machine has.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::{Run, cmd, is_installed};
use crate::{paths, progress};

const CLIENTS: [&str; 3] = ["micromamba", "mamba", "conda"];
/// The conda project's own library, for machines with no client.
const RATTLER: &str = "py-rattler==0.28.0";

/// Makes or reuses the environment `name`, and returns its prefix. Programs are in `bin` there.
pub fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = paths::work("conda").join(name);
    let prefix = folder.join("prefix");
    let recipe = packages.join(" ");
    paths::cached(&folder, &recipe, || {
        progress::silent_step(&format!("Fetching {recipe}"), || create(&prefix, packages))
    })?;
    Ok(prefix)
}

fn create(prefix: &Path, packages: &[&str]) -> Result<()> {
    let Some(client) = CLIENTS.into_iter().find(|client| is_installed(client)) else {
        return create_with_rattler(prefix, packages);
    };
    cmd!(client, "create", "--yes", "--quiet", "--prefix", prefix)
        .args(["--override-channels", "--channel", "conda-forge"])
        .args(packages)
        .quietly()
}

fn create_with_rattler(prefix: &Path, packages: &[&str]) -> Result<()> {
    let library = paths::work("rattler");
    paths::cached(&library, RATTLER, || {
        cmd!("python3", "-m", "pip", "install", "--target", library)
            .args(["--only-binary", ":all:", RATTLER])
            .quietly()
            .context("install micromamba, or Python with pip (`apt-get install python3-pip`)")
    })?;
    cmd!("python3", paths::asset("conda_create.py"), prefix)
        .args(packages)
        .env("PYTHONPATH", library)
        .quietly()
}
