//! Runs other programs.

use std::io::Write;
use std::process::{Command, Stdio};

/// kubectl, helm and docker would spend a third of their short lives collecting garbage.
const GO_SETTINGS: [(&str, &str); 2] = [("GOGC", "off"), ("GOMEMLIMIT", "512MiB")];

/// Runs a program. Returns its standard output, or its standard error if it fails.
pub fn attempt(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let run = || {
        let mut child = Command::new(program)
            .args(arguments)
            .envs(GO_SETTINGS)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            stdin.write_all(input.as_bytes())?;
        }
        child.wait_with_output()
    };
    let output = run().map_err(|error| format!("cannot run {program}: {error}"))?;
    let trimmed = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(trimmed(&output.stdout))
    } else {
        Err(trimmed(&output.stderr))
    }
}

#[track_caller]
pub fn run(program: &str, arguments: &[&str]) -> String {
    match attempt(program, arguments, "") {
        Ok(output) => output,
        Err(error) => panic!("{program} {}: {error}", arguments.join(" ")),
    }
}
