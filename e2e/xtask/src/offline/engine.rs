//! Starts and stops the private Docker engine.
//!
//! All of it, the nodes and their pods too, lives in one PID namespace. When its first process
//! ends, the kernel ends the rest, and their mounts and networks go with them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::cgroups::{self, Hierarchy};
use super::debian::Packages;
use crate::daemon::Daemon;
use crate::process::{Run, cmd};
use crate::{interrupt, paths};

const DAEMON: Daemon = Daemon("engine");

fn state(name: &str) -> PathBuf {
    paths::work("engine").join(name)
}

/// A running engine.
#[derive(Clone, Copy)]
pub struct Engine {
    pid: Pid,
}

impl Engine {
    pub fn find() -> Option<Self> {
        DAEMON.pid().map(|pid| Self { pid })
    }

    pub fn start(packages: &Packages) -> Result<Self> {
        for folder in ["data", "mount", "client"] {
            fs::create_dir_all(state(folder))?;
        }
        let plugins = packages.tools().join("usr/libexec/docker/cli-plugins");
        std::os::unix::fs::symlink(plugins, state("client/cli-plugins"))?;

        let hierarchies = Hierarchy::all()?;
        let mounts = hierarchies.iter().map(|hierarchy| {
            format!(
                "{}:{}",
                hierarchy.mount_point.display(),
                hierarchy.controllers
            )
        });
        // A cgroup namespace is rooted where its maker is, so the first process waits to be moved.
        let wait_for_cgroups = r#"read -r _ && exec unshare --cgroup bash "$@""#;
        let mut child = DAEMON.start(
            cmd!("unshare", "--ipc", "--mount", "--net", "--pid", "--uts")
                .args(["--kill-child", "sh", "-c", wait_for_cgroups, "sh"])
                .arg(paths::asset("offline/engine-init.sh"))
                .args([packages.folder.clone(), state("")])
                .args(mounts)
                .env_clear()
                .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
                .stdin(Stdio::piped()),
        )?;
        let pid = Pid::from_child(&child);
        let first = first_child(pid)?;
        let mut record = File::create(state("cgroups"))?;
        for hierarchy in &hierarchies {
            let cgroup = hierarchy.parent()?.join(format!("warmset-{pid}"));
            writeln!(record, "{}", cgroup.display())?;
            hierarchy.create(&cgroup, first)?;
        }
        writeln!(child.stdin.take().context("the shell has no input")?)?;

        let engine = Self { pid };
        interrupt::wait_for("the engine to start", Duration::from_mins(2), || {
            DAEMON.pid().ok_or_else(|| DAEMON.died())?;
            Ok(engine.docker().arg("info").quietly().is_ok())
        })?;
        Ok(engine)
    }

    /// Ends the engine and removes all that it stored. It need not be running.
    pub fn destroy() -> Result<()> {
        DAEMON.stop()?;
        let record = fs::read_to_string(state("cgroups")).unwrap_or_default();
        for cgroup in record.lines() {
            cgroups::remove(cgroup.as_ref())?;
        }
        paths::remove(&state(""))
    }

    /// The folder with the engine's client.
    pub fn programs() -> PathBuf {
        Packages::locate().tools().join("usr/bin")
    }

    /// The variables that point a client at this engine.
    pub fn client_environment(self) -> [(&'static str, OsString); 3] {
        let socket = format!("unix://{}", self.inside("run/engine.sock").display());
        [
            ("DOCKER_HOST", socket.into()),
            ("DOCKER_CONTEXT", OsString::new()),
            ("DOCKER_CONFIG", state("client").into()),
        ]
    }

    pub fn docker(self) -> Command {
        let mut docker = Command::new(Self::programs().join("docker"));
        docker.envs(self.client_environment());
        docker
    }

    /// The file of its network namespace.
    pub fn network(self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    /// Moves the calling thread into the engine's network. A socket stays where it was made.
    pub fn enter_network(self) -> Result<()> {
        let network = File::open(self.network())?;
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter the engine's network")
    }

    /// A path in the engine's root. It is short wherever the workspace is, as a socket's must be.
    fn inside(self, path: &str) -> PathBuf {
        format!("/proc/{}/root/{path}", self.pid).into()
    }
}

/// Waits for the daemon to fork, and returns its child.
fn first_child(parent: Pid) -> Result<Pid> {
    let mut child = None;
    interrupt::wait_for("the engine's namespaces", Duration::from_mins(1), || {
        DAEMON.pid().ok_or_else(|| DAEMON.died())?;
        let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))?;
        child = children.trim().parse().ok().and_then(Pid::from_raw);
        Ok(child.is_some())
    })?;
    child.context("the engine has no first process")
}
