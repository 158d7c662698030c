//! Gives one run of xtask the cluster, and makes sure that nothing is left behind by accident.
//!
//! A cluster is *temporary* from before its first process starts until `up` says to keep it. A
//! temporary cluster is removed by whichever comes first: dropping the lock, which follows an error
//! or Ctrl-C; the reaper, which wakes if the run is killed; or the next run.

use std::fs::{self, File, TryLockError};
use std::io;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::Result;
use rustix::fs::Mode;

use super::handle::Cluster;
use super::lifecycle::destroy;
use super::provider::Provider;
use super::state::state;
use crate::daemon::Daemon;
use crate::process::cmd;
use crate::{background, interrupt, paths, progress};

const REAPER: Daemon = Daemon("reaper");
/// The file whose presence marks the cluster as temporary.
const TEMPORARY: &str = "temporary";

pub struct ClusterLock {
    /// Where to start a cluster. `None` if a kept one is running.
    provider: Option<Provider>,
    /// Its standard input closes when this process ends, in any way.
    reaper: Option<Child>,
    _lock: File,
}

impl ClusterLock {
    /// Fails at once, before anything is built, on a machine that cannot have a cluster.
    pub fn take() -> Result<Self> {
        let lock = lock_file()?;
        // What goes into the images must be readable by the users that they run as.
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        let is_kept = !is_temporary() && Cluster::find()?.is_some_and(|kept| kept.is_ready());
        // An interrupted probe says nothing about the cluster.
        interrupt::check()?;
        let provider = if is_kept {
            None
        } else {
            destroy()?;
            Some(Provider::choose()?)
        };
        Ok(Self {
            provider,
            reaper: None,
            _lock: lock,
        })
    }

    /// Returns the kept cluster, or starts a temporary one.
    pub fn start(&mut self) -> Result<Cluster> {
        if let Some(kept) = Cluster::find()? {
            return Ok(kept);
        }
        let provider = self.provider.map_or_else(Provider::choose, Ok)?;
        paths::empty(&state(""))?;
        fs::write(state(TEMPORARY), "")?;
        let reaper = REAPER.start(cmd!(paths::own_program(), "reap").stdin(Stdio::piped()))?;
        self.reaper = Some(reaper);
        Cluster::create(provider)
    }

    /// As [`start`](Self::start), with `build` done meanwhile.
    pub fn start_while(&mut self, build: impl FnOnce() -> Result<()> + Send) -> Result<Cluster> {
        if self.provider.is_none() {
            return build().and_then(|()| self.start());
        }
        let (cluster, outcome) = background::beside(|| self.start(), build);
        outcome.and(cluster)
    }

    /// Lets the cluster outlive this run.
    pub fn keep(&mut self) -> Result<()> {
        if is_temporary() {
            fs::remove_file(state(TEMPORARY))?;
        }
        self.stop_reaper();
        Ok(())
    }

    fn stop_reaper(&mut self) {
        if let Some(mut reaper) = self.reaper.take() {
            reaper.kill().and_then(|()| reaper.wait()).ok();
        }
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        interrupt::clear();
        match destroy_if_temporary() {
            Ok(()) => self.stop_reaper(),
            Err(error) => progress::say(&format!("{error:#}\nRun `cargo xtask down` to finish.")),
        }
    }
}

/// What the reaper does.
pub fn reap() -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let _lock = lock_file()?;
    destroy_if_temporary()
}

/// Waits until no other run is changing the cluster.
pub(super) fn lock_file() -> Result<File> {
    fs::create_dir_all(paths::work(""))?;
    let file = File::create(paths::work("cluster.lock"))?;
    let try_lock = || match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error.into()),
    };
    if !try_lock()? {
        progress::step("Waiting for another `cargo xtask` to finish", || {
            interrupt::wait_for("the cluster's lock", Duration::MAX, try_lock)
        })?;
    }
    Ok(file)
}

fn is_temporary() -> bool {
    state(TEMPORARY).exists()
}

fn destroy_if_temporary() -> Result<()> {
    if is_temporary() { destroy() } else { Ok(()) }
}
