//! One run of a server's process, with all that it starts.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid};

use super::client::Client;
use super::launch::Launch;
use super::log::Log;

/// A server has nothing to save, but needs time to remove its shared memory.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);
/// The container's own cgroup, in version 2 and in version 1.
const OOM_COUNTERS: [&str; 2] = [
    "/sys/fs/cgroup/memory.events",
    "/sys/fs/cgroup/memory/memory.oom_control",
];

/// Dropping it stops the server, and frees its memory.
pub struct Server {
    pub client: Client,
    pub log: Log,
    pub started: Instant,
    process: Child,
    is_stopped: bool,
    oom_kills_before: u64,
}

impl Server {
    /// Returns before the server is ready.
    pub fn spawn(launch: &Launch) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        drop(listener);
        let (output, input) = io::pipe()?;
        let (started, oom_kills_before) = (Instant::now(), oom_kills());
        Ok(Self {
            client: Client::new(port, &launch.runtime).map_err(io::Error::other)?,
            log: Log::follow(output, launch.runtime.clone()),
            process: (launch.command(port).stdin(Stdio::null()))
                .stdout(input.try_clone()?)
                .stderr(input)
                .process_group(0)
                .spawn()?,
            started,
            is_stopped: false,
            oom_kills_before,
        })
    }

    /// How it ended, if it does so within `timeout`.
    pub fn exit_within(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let asked = Instant::now();
        loop {
            let exit = self.process.try_wait().ok()?;
            if exit.is_some() || asked.elapsed() >= timeout {
                return exit;
            }
            thread::sleep(POLL);
        }
    }

    /// Whether the kernel has killed a process of this container for its memory, since the start.
    pub fn was_oom_killed(&self) -> bool {
        oom_kills() > self.oom_kills_before
    }

    /// What its processes have in host memory.
    pub fn resident_set_bytes(&self) -> u64 {
        let group = u64::from(self.process.id());
        let of_member = |entry: fs::DirEntry| {
            let status = fs::read_to_string(entry.path().join("status")).ok()?;
            let ids = ["Pid:", "NSpgid:"].map(|label| number_after(&status, label));
            number_after(&status, "VmRSS:").filter(|_| ids.contains(&Some(group)))
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.filter_map(of_member).sum::<u64>() * 1024
    }

    pub fn stop(&mut self) {
        if std::mem::replace(&mut self.is_stopped, true) {
            return;
        }
        let group = Pid::from_child(&self.process);
        kill_process_group(group, Signal::TERM).ok();
        self.exit_within(STOP_TIMEOUT);
        kill_process_group(group, Signal::KILL).ok();
        self.process.wait().ok();
        // In a pod the worker inherits the orphans, and they hold the GPU until they have gone.
        while waitpgid(group, WaitOptions::empty()).is_ok() {}
        self.log.finish();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

fn oom_kills() -> u64 {
    let count = |file| number_after(&fs::read_to_string(file).ok()?, "oom_kill ");
    OOM_COUNTERS.into_iter().find_map(count).unwrap_or(0)
}

fn number_after(text: &str, label: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}
