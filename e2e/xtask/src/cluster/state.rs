//! The cluster's files and tools.

use std::path::PathBuf;

use anyhow::Result;

use crate::{conda, paths};

pub const KUBERNETES_VERSION: &str = "1.34.3";

/// A file that lasts as long as the cluster does.
pub fn state(name: &str) -> PathBuf {
    paths::work("cluster").join(name)
}

/// The folder with kubectl, helm and kind.
pub fn tools() -> Result<PathBuf> {
    let kubectl = format!("kubernetes-client={KUBERNETES_VERSION}");
    let packages = [&kubectl, "kubernetes-helm=4.2", "kubernetes-kind=0.31"];
    Ok(conda::environment("cluster", &packages)?.join("bin"))
}

/// A folder put here as `ORG/NAME` is the model `hf://ORG/NAME`.
pub fn local_models() -> PathBuf {
    state("models")
}

/// The values that the chart was installed with, as JSON. The suite's upgrades start from them.
pub fn values_file() -> PathBuf {
    state("values.json")
}
