//! `cargo xtask up`, `down` and `exec`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use super::handle::Cluster;
use super::lifecycle::destroy;
use super::lock::{self, ClusterLock};
use crate::{progress, workspace};

pub fn up(build: bool, install: bool) -> Result<()> {
    let mut lock = ClusterLock::take()?;
    let cluster = lock.start_while(|| {
        if build {
            workspace::build_programs(&[])
        } else {
            Ok(())
        }
    })?;
    lock.keep()?;
    if install {
        cluster.deploy()?;
        cluster.load_llama_server()?;
    }
    progress::say("The cluster is up. Try `cargo xtask exec -- kubectl get nodes`.");
    Ok(())
}

pub fn down() -> Result<()> {
    let _lock = lock::lock_file()?;
    destroy()
}

pub fn exec(program: &OsStr, arguments: &[OsString]) -> Result<()> {
    let cluster = Cluster::find()?.context("there is no cluster: run `cargo xtask up`")?;
    let error = cluster.command(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
