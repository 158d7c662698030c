//! Background processes, which outlive the xtask that starts them and are found again by name.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};

use crate::{interrupt, paths, process};

pub struct Daemon(pub &'static str);

impl Daemon {
    /// Starts `command` out of Ctrl-C's reach, with its output in a log.
    pub fn start(&self, command: &mut Command) -> Result<Child> {
        fs::create_dir_all(paths::work("daemons"))?;
        let log = File::create(self.file("log"))?;
        let child = command
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start the {}", self.0))?;
        let identity = identity(Pid::from_child(&child)).ok_or_else(|| self.died())?;
        fs::write(self.file("pid"), identity)?;
        Ok(child)
    }

    /// The daemon's process, if it is running.
    pub fn pid(&self) -> Option<Pid> {
        let recorded = fs::read_to_string(self.file("pid")).ok()?;
        let pid = Pid::from_raw(recorded.split(' ').next()?.parse().ok()?)?;
        (identity(pid)? == recorded).then_some(pid)
    }

    /// The error for a daemon that should be running and is not.
    pub fn died(&self) -> anyhow::Error {
        let log = fs::read_to_string(self.file("log")).unwrap_or_default();
        anyhow!("the {} has stopped\n{}", self.0, process::tail(&log))
    }

    pub fn stop(&self) -> Result<()> {
        if let Some(pid) = self.pid() {
            kill_process(pid, Signal::KILL)?;
        }
        let what = format!("the {} to stop", self.0);
        interrupt::wait_for(&what, Duration::from_mins(1), || Ok(self.pid().is_none()))
    }

    fn file(&self, extension: &str) -> PathBuf {
        paths::work("daemons").join(format!("{}.{extension}", self.0))
    }
}

/// A live process's id, start time and boot. Ids are used again, so one alone could be a stranger's.
fn identity(pid: Pid) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The fields that follow the program's name, from the third on: see proc_pid_stat(5).
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let (state, threads, start_ticks) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
    // A zombie's sockets stay open until its other threads have gone too.
    let has_ended = state == "Z" && threads == "1";
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    (!has_ended).then(|| format!("{pid} {start_ticks} {boot}"))
}
