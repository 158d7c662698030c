//! `kubectl warmset`.
//!
//! Each verb has a module, in which what it makes of objects is kept apart from asking for them. All
//! of them reach the API through [`cluster`], and print through [`terminal`].

mod cluster;
mod complete;
mod control;
mod doctor;
#[cfg(test)]
mod fixtures;
mod names;
mod results;
mod run;
mod simulate;
mod terminal;
mod top;
mod why;

use std::{io, process};

use anyhow::Result;
use clap::Parser;
use jiff::Timestamp;
use tokio::runtime::{Builder, Runtime};

use self::control::{Gpus, Jobs};
use self::terminal::Format;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 an error, 2 a bad command line, 3 the job or a check \
    failed, 4 the job has not finished, 130 interrupted.";

#[derive(Parser)]
#[command(bin_name = "kubectl warmset", version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of what goes to stdout
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        value_enum,
        default_value_t
    )]
    #[arg(help_heading = "For every command")]
    output: Format,
    #[command(flatten, next_help_heading = "For every command")]
    flags: cluster::Flags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Creates a job, waits for it, and prints its answers
    Run(Box<run::Options>),
    /// Prints a job's answers, or the URI of its output file
    Results(results::Options),
    /// Says why a job waits or went where it did, and what would change that
    Why(why::Options),
    /// Stops jobs for good. One with an input file publishes what was done
    Cancel(Jobs),
    /// Takes jobs off their GPUs until they are resumed
    Suspend(Jobs),
    /// Lets suspended jobs go on
    Resume(Jobs),
    /// Shows each GPU's state, memory, work and models
    Top(top::Options),
    /// Keeps new work off GPUs. Work that is on them goes on
    Cordon(Gpus),
    /// Lets GPUs take work again
    Uncordon(Gpus),
    /// Has GPUs' faults, failures and out-of-memory errors forgotten
    Clear(Gpus),
    /// Checks the installation, and says how to fix it
    Doctor,
    /// Replays a trace of jobs through the real planner, to compare policies or size a fleet
    Simulate(Box<simulate::Options>),
    /// Prints a shell's script for completing `kubectl-warmset`
    Completion(complete::Options),
}

/// 2 is clap's, for a bad command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Error = 1,
    /// The job has failed, or one of the doctor's checks.
    Failed = 3,
    Unfinished = 4,
    Interrupted = 130,
    BrokenPipe = 141,
}

impl Cli {
    async fn run(self) -> Result<Exit> {
        let (format, flags) = (self.output, &self.flags);
        let cluster = flags.connect();
        match self.command {
            Command::Run(run) => run.run(flags, format).await,
            Command::Results(results) => results.run(&cluster.await?, format).await,
            Command::Why(why) => why.run(&cluster.await?, format).await,
            Command::Cancel(jobs) => jobs.run(&cluster.await?, format, control::cancel).await,
            Command::Suspend(jobs) => jobs.run(&cluster.await?, format, control::suspend).await,
            Command::Resume(jobs) => jobs.run(&cluster.await?, format, control::resume).await,
            Command::Top(top) => Box::pin(top.run(&cluster.await?, format)).await,
            Command::Cordon(gpus) => gpus.run(&cluster.await?, format, control::cordon).await,
            Command::Uncordon(gpus) => gpus.run(&cluster.await?, format, control::uncordon).await,
            Command::Clear(gpus) => {
                let clear = |gpu: &_| control::clear(gpu, Timestamp::now());
                gpus.run(&cluster.await?, format, clear).await
            }
            Command::Doctor => doctor::run(&cluster.await?, format).await,
            Command::Simulate(mut options) => {
                options.json |= format == Format::Json;
                let text = options.run()?;
                Format::Text.show(&(), || text).map(|()| Exit::Done)
            }
            Command::Completion(options) => options.run().map(|()| Exit::Done),
        }
    }
}

/// Its one worker hears Ctrl-C while the main thread waits for a reader of stdout.
fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
}

fn main() {
    if complete::answer() {
        return;
    }
    let cli = Cli::parse();
    let outcome = (runtime().map_err(Into::into)).and_then(|runtime| {
        let outcome = runtime.block_on(cli.run());
        // A name lookup that has timed out may still hang.
        runtime.shutdown_background();
        outcome
    });
    let exit = outcome.unwrap_or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Exit::BrokenPipe,
        _ => {
            terminal::note(&format!(
                "error: {}",
                warmset_core::message(&format!("{error:#}"))
            ));
            Exit::Error
        }
    });
    process::exit(exit as i32);
}
