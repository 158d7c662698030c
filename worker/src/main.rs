//! The `warmset-worker` program. Its library has all of the code.

use std::process::ExitCode;

fn main() -> ExitCode {
    warmset_worker::cli::main()
}
