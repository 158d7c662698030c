//! Runs other programs, and stops them when the user interrupts.

use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{interrupt, paths};

/// How much of a failed command's output its error quotes.
const QUOTED_LINES: usize = 40;
/// How long an interrupted command has to end before it is killed.
const GRACE: Duration = Duration::from_secs(5);

/// Builds a [`Command`] from a program and arguments, which may be strings or paths.
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {
        ::std::process::Command::new(&$program)$(.arg(&$argument))*
    };
}
pub(crate) use cmd;

/// Ways to run a command to its end. Each fails unless the command succeeds.
pub trait Run {
    /// Shows the command's output as it comes.
    fn run(&mut self) -> Result<()>;

    /// Returns standard output, trimmed.
    fn read(&mut self) -> Result<String>;

    /// Shows the command's output only if it fails.
    fn quietly(&mut self) -> Result<()> {
        self.read().map(drop)
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        finish(self).map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = finish(self.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// Cargo, in the workspace's root.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    forget_own_package(&mut cargo).current_dir(paths::root());
    cargo
}

/// Hides the variables with which `cargo run` describes xtask. Build scripts watch them, so a
/// nested cargo that saw them would rebuild what the user's own cargo has just built.
pub fn forget_own_package(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// Whether `program` is on `PATH`.
pub fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// The last lines of a program's output.
pub fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
}

fn finish(command: &mut Command) -> Result<Output> {
    interrupt::check()?;
    let child = command
        .stdin(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot start {}", command.get_program().display()))?;
    let pid = Pid::from_child(&child);
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));

    let output = loop {
        match ended.recv_timeout(interrupt::POLL) {
            Err(RecvTimeoutError::Timeout) => {}
            output => break output??,
        }
        if let Err(interrupted) = interrupt::check() {
            for signal in [Signal::TERM, Signal::KILL] {
                // A command in a session of its own gets no Ctrl-C, and nor do its children.
                let sent = kill_process_group(pid, signal).or_else(|_| kill_process(pid, signal));
                if sent.is_err() || ended.recv_timeout(GRACE).is_ok() {
                    break;
                }
            }
            return Err(interrupted);
        }
    };
    if !output.status.success() {
        interrupt::check()?;
        let printed = [output.stdout, output.stderr].concat();
        let printed = tail(&String::from_utf8_lossy(&printed));
        bail!(
            "`{}` ended with {}\n{printed}",
            command_line(command),
            output.status
        );
    }
    Ok(output)
}

fn command_line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_the_command_and_quotes_its_last_words() {
        let error = cmd!("sh", "-c", "seq 100; echo no$((1 + 1)) >&2; exit 3").quietly();
        let error = error.unwrap_err().to_string();
        assert!(error.starts_with("`sh -c seq 100"), "{error}");
        assert!(error.ends_with("100\nno2"), "{error}");
        assert_eq!(error.lines().count(), 1 + QUOTED_LINES);
    }
}
