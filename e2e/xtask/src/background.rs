//! Keeps the CPU busy with builds and tests while a cluster, which mostly waits, is started or tested.

use std::process::Command;
use std::{panic, thread};

use anyhow::Result;
use rustix::process::{getpriority_process, setpriority_process};

/// Worth a tenth of an ordinary process: it barely slows one, and is never starved.
const NICENESS: i32 = 10;

/// Does both at once. `background`, and every program that it starts, gives way to `work`.
pub fn beside<T, U: Send>(
    work: impl FnOnce() -> T,
    background: impl FnOnce() -> Result<U> + Send,
) -> (T, Result<U>) {
    thread::scope(|scope| {
        let background = scope.spawn(|| {
            // On Linux this is the calling thread's alone, and its children inherit it.
            setpriority_process(None, getpriority_process(None)?.max(NICENESS))?;
            background()
        });
        let worked = work();
        let done = (background.join()).unwrap_or_else(|panic| panic::resume_unwind(panic));
        (worked, done)
    })
}

/// Linux shares the CPU equally between sessions, whatever the priority of their processes. So this
/// script runs in a session of its own, and lowers that session's priority where the kernel lets it.
const AT_LOWEST_PRIORITY: &str =
    r#"{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec chrt --idle 0 "$@""#;

/// Has a command that can wait for any time, such as a build, run only while a CPU is idle. One that
/// is merely nice finishes its time slice first, which delays each of the cluster's many small steps.
pub fn in_idle_time(command: &Command) -> Command {
    let mut idle = Command::new("setsid");
    idle.args(["--wait", "sh", "-c", AT_LOWEST_PRIORITY, "sh"]);
    idle.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => idle.env(name, value),
            None => idle.env_remove(name),
        };
    }
    if let Some(folder) = command.get_current_dir() {
        idle.current_dir(folder);
    }
    idle
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::{Run, cmd};

    #[test]
    fn only_background_programs_give_way() -> Result<()> {
        let niceness = || -> Result<i32> { Ok(cmd!("nice").read()?.parse()?) };
        let before = niceness()?;
        let (work, background) = beside(niceness, niceness);
        assert_eq!(
            [work?, background?, niceness()?],
            [before, before.max(NICENESS), before]
        );
        Ok(())
    }

    #[test]
    fn an_idle_command_keeps_its_folder_and_its_environment() -> Result<()> {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo "$PWD $ADDED ${HOME-gone}""#]);
        command
            .current_dir("/")
            .env("ADDED", "yes")
            .env_remove("HOME");
        assert_eq!(in_idle_time(&command).read()?, "/ yes gone");
        Ok(())
    }
}
