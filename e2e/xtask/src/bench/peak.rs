//! The most memory that a process has had resident.

use std::io;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use crate::process::tail;

const POLL: Duration = Duration::from_millis(2);

pub(super) struct Ended {
    pub status: ExitStatus,
    pub peak_bytes: u64,
    pub time: Duration,
    /// The end of its standard error.
    pub stderr: String,
}

/// Runs a command that says little, and returns its peak in bytes.
pub(super) fn run(command: &mut Command) -> Result<u64> {
    let Ended {
        status,
        peak_bytes,
        stderr,
        ..
    } = run_capped(command, u64::MAX, Duration::MAX)?;
    ensure!(
        status.success(),
        "{command:?} ended with {status}\n{stderr}"
    );
    Ok(peak_bytes)
}

/// Runs a command that says little, and kills it if it passes either cap.
pub(super) fn run_capped(
    command: &mut Command,
    max_bytes: u64,
    max_time: Duration,
) -> Result<Ended> {
    let started = Instant::now();
    let mut process = command.stderr(Stdio::piped()).spawn()?;
    let mut peak_bytes = 0;
    let status = loop {
        peak_bytes = peak_bytes.max(so_far(process.id()).unwrap_or(0));
        if peak_bytes > max_bytes || started.elapsed() > max_time {
            process.kill()?;
        }
        match process.try_wait()? {
            Some(status) => break status,
            None => thread::sleep(POLL),
        }
    };
    let stderr = process.stderr.map(io::read_to_string).transpose()?;
    Ok(Ended {
        status,
        peak_bytes,
        time: started.elapsed(),
        stderr: tail(&stderr.unwrap_or_default()),
    })
}

/// In bytes. `None` once the process has ended.
pub(super) fn so_far(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

#[expect(clippy::cast_precision_loss, reason = "sizes are far below 2^52")]
pub(super) fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
