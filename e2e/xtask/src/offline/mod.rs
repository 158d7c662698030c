//! A Docker engine and a kind node image for a machine that has neither, nor an image registry.
//!
//! Both are made from Debian's and conda-forge's packages, under `target/xtask`. Nothing is
//! installed on the host. The engine has its own root, namespaces and cgroups, and no route out.

mod cgroups;
mod debian;
pub mod engine;
pub mod node_image;

use anyhow::{Result, ensure};

pub use debian::Packages;

use crate::process::is_installed;

/// Programs that the preparation runs, with the Debian package of each.
const HOST_PROGRAMS: [(&str, &str); 3] =
    [("perl", "perl"), ("tar", "tar"), ("unshare", "util-linux")];

/// Says why this machine cannot have a private engine, if it cannot.
pub fn check_host() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "you are not root");
    ensure!(cfg!(target_arch = "x86_64"), "this machine is not x86-64");
    debian::host_release()?;
    for (program, package) in HOST_PROGRAMS {
        ensure!(
            is_installed(program),
            "{program} is missing: run `apt-get install {package}`"
        );
    }
    Ok(())
}
