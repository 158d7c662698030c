//! Chooses the Docker engine that runs the nodes.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::state::{KUBERNETES_VERSION, state};
use crate::process::{Run, cmd, is_installed};
use crate::{offline, paths, progress};

#[derive(Clone, Copy)]
pub enum Provider {
    /// The machine's own engine, with kind's published node image.
    Host,
    /// An engine and a node image of our own making.
    Private,
}

impl Provider {
    pub fn choose() -> Result<Self> {
        let Err(no_host_engine) = check_host_engine() else {
            return Ok(Self::Host);
        };
        crate::interrupt::check()?;
        if let Err(no_private_engine) = offline::check_host() {
            bail!(
                "the cluster needs one of two things:\n\
                 - Docker Engine, but {no_host_engine}\n\
                 - root on Debian, to prepare an engine of its own, but {no_private_engine}"
            );
        }
        Ok(Self::Private)
    }

    /// The provider of the cluster that exists, in whole or in part.
    pub fn recorded() -> Option<Self> {
        let recorded = fs::read_to_string(state("provider")).ok()?;
        let mut all = [Self::Host, Self::Private].into_iter();
        all.find(|provider| provider.name() == recorded)
    }

    pub fn record(self) -> Result<()> {
        Ok(fs::write(state("provider"), self.name())?)
    }

    /// In a shared engine the name keeps checkouts apart, and clear of the user's own clusters.
    pub fn cluster_name(self) -> String {
        match self {
            Self::Private => "warmset".to_owned(),
            Self::Host => {
                let mut hasher = DefaultHasher::new();
                paths::root().hash(&mut hasher);
                format!("warmset-{:06x}", hasher.finish() >> 40)
            }
        }
    }

    /// The folder that both nodes mount as `/volumes`, as the engine names it.
    pub fn volumes_folder(self) -> Result<PathBuf> {
        match self {
            Self::Private => Ok("/var/lib/docker/shared-by-nodes".into()),
            Self::Host => {
                let folder = state("volumes");
                fs::create_dir_all(&folder)?;
                Ok(folder)
            }
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Private => "private",
        }
    }
}

pub fn published_node_image() -> String {
    format!("kindest/node:v{KUBERNETES_VERSION}")
}

fn check_host_engine() -> Result<()> {
    ensure!(
        is_installed("docker"),
        "it is not installed: install `docker.io` and `docker-buildx`, or Docker's own packages"
    );
    let description = cmd!("docker", "info", "--format={{.Name}} {{.SecurityOptions}}")
        .read()
        .context("`docker info` fails: start the engine, and join the `docker` group")?;
    check_shares_network(
        &description,
        &rustix::system::uname().nodename().to_string_lossy(),
    )?;
    cmd!("docker", "buildx", "version")
        .quietly()
        .context("it has no buildx: install `docker-buildx`")?;
    let image = published_node_image();
    cmd!("docker", "image", "inspect", image)
        .quietly()
        .or_else(|_| {
            progress::step("Pulling the node image", || {
                cmd!("docker", "pull", image).run()
            })
        })
        .with_context(|| format!("it cannot pull {image}: give it a way to the registry"))
}

/// The test hub listens on the nodes' gateway, so the engine must be in this machine's network.
fn check_shares_network(description: &str, hostname: &str) -> Result<()> {
    let (name, security) = description.split_once(' ').unwrap_or((description, ""));
    ensure!(
        name == hostname,
        "it runs on {name}, not on this machine: use a local one, and not Docker Desktop"
    );
    ensure!(
        !security.contains("rootless"),
        "it is rootless: use one that runs as root"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_engine_that_runs_as_root_will_do() {
        let will_do = |description| check_shares_network(description, "here").is_ok();
        assert!(will_do("here [name=seccomp,profile=builtin]"));
        assert!(!will_do("docker-desktop [name=seccomp,profile=builtin]"));
        assert!(!will_do(
            "here [name=seccomp,profile=builtin name=rootless]"
        ));
    }
}
