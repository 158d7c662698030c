//! The real binary, with the real wrappers of NVML and CUDA, over mocks of those libraries.

mod discover;
mod probe;

use std::process::Command;

struct Run {
    succeeded: bool,
    stdout: String,
    stderr: String,
}

fn run(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    Run {
        succeeded: output.status.success(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}
