//! `kubectl warmset`.

mod simulate;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "kubectl warmset", version, about)]
enum Command {
    /// Replays a trace of jobs through the real planner, to compare policies or size a fleet
    Simulate(simulate::Options),
}

fn main() -> ExitCode {
    let Command::Simulate(options) = Command::parse();
    let printed = options
        .run()
        .and_then(|text| match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        });
    if let Err(error) = printed {
        // A message may quote a file, whose text must not drive the terminal.
        eprintln!("error: {}", warmset_core::message(&format!("{error:#}")));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
