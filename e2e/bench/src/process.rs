//! Programs that last no longer than the benchmark, and what Linux says of any process.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

const QUOTED_LINES: usize = 20;
/// `USER_HZ`, in which /proc counts time.
const TICKS_PER_SECOND: f64 = 100.0;

/// A running program, with its output in a log. It is killed when dropped.
pub struct Service {
    child: Child,
    name: String,
    log: PathBuf,
}

impl Service {
    pub fn start(
        program: &Path,
        logs: &Path,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Self> {
        let name = program.file_name().map(OsStr::to_string_lossy);
        let name = name.unwrap_or_default().into_owned();
        let log = logs.join(format!("{name}.log"));
        let output = File::create(&log)?;
        // The kernel then ends the program even if this process is killed.
        let mut command = Command::new("setpriv");
        let child = configure(command.args(["--pdeathsig", "KILL"]).arg(program))
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .context("cannot start setpriv: install util-linux")?;
        Ok(Self { child, name, log })
    }

    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    /// Fails if the program has ended.
    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("it ended with {status}; {}", self.log_tail()),
            None => Ok(()),
        }
    }

    /// Whether the program has ended. It fails if that was with an error.
    pub fn has_succeeded(&mut self) -> Result<bool> {
        match self.child.try_wait()? {
            Some(status) if !status.success() => self.check().map(|()| false),
            status => Ok(status.is_some()),
        }
    }

    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let last = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
        format!("{} said:\n{}", self.name, last.join("\n"))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    /// The main process of a container on this machine.
    pub fn in_container(container_id: &str) -> Result<Self> {
        let ids = fs::read_dir("/proc")?.flatten();
        let all = ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut inside = all.map(Self).filter(|process| {
            (process.read("cgroup")).is_ok_and(|cgroups| cgroups.contains(container_id))
        });
        (inside.next()).context("the container does not run on this machine")
    }

    /// The most memory that it has had resident, its program and libraries included.
    pub fn peak_mib(self) -> Result<f64> {
        let status = self.read("status")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = peak.and_then(|peak| peak.split_whitespace().next());
        Ok(kib.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    pub fn cpu_seconds(self) -> Result<f64> {
        let stat = self.read("stat")?;
        let (_, fields) = stat.rsplit_once(") ").context("no program name")?;
        // `utime` and `stime`: see proc_pid_stat(5).
        let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }

    fn read(self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.0);
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_ends_when_it_is_dropped() -> Result<()> {
        let logs = tempfile::tempdir()?;
        let mut service = Service::start("sleep".as_ref(), logs.path(), |sleep| sleep.arg("600"))?;
        let process = service.process();
        service.check()?;
        process.cpu_seconds()?;
        drop(service);
        assert!(process.peak_mib().is_err());
        Ok(())
    }
}
