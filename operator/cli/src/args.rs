//! The command line.

use clap::builder::PossibleValuesParser;
use clap_complete::env::Shells;

use crate::control::{Gpus, Jobs};
use crate::terminal::Format;
use crate::{cluster, results, run, simulate, top, why};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 an error, 2 a bad command line, 3 the job or a check \
    failed, 4 the job has not finished, 130 interrupted.";

#[derive(clap::Parser)]
#[command(bin_name = "kubectl warmset", version, about, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The output format
    #[arg(short, long, global = true, value_enum, default_value_t)]
    #[arg(value_name = "FORMAT", help_heading = "For every command")]
    pub output: Format,
    #[command(flatten, next_help_heading = "For every command")]
    pub flags: cluster::Flags,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Creates a job, waits for it, and prints its answers
    Run(Box<run::Options>),
    /// Prints a job's answers, or the URI of its output file
    Results(results::Options),
    /// Explains why a job is waiting, failed or started cold, and gives the fix
    Why(why::Options),
    /// Stops jobs permanently. A job with an input file publishes the answers that it has
    Cancel(Jobs),
    /// Takes jobs off their GPUs until they are resumed
    Suspend(Jobs),
    /// Resumes suspended jobs
    Resume(Jobs),
    /// Shows each GPU's state, memory, work and models
    Top(top::Options),
    /// Keeps new work off GPUs. Work that is already on them continues
    Cordon(Gpus),
    /// Lets GPUs take work again
    Uncordon(Gpus),
    /// Clears the faults, failures and out-of-memory errors recorded for GPUs
    Clear(Gpus),
    /// Checks the installation, and says how to fix it
    Doctor,
    /// Replays a trace of jobs through the real planner, to compare policies or size a fleet
    Simulate(Box<simulate::Options>),
    /// Prints a shell completion script for `kubectl-warmset`
    Completion {
        #[arg(value_parser = PossibleValuesParser::new(Shells::builtins().names()))]
        shell: String,
    },
}
