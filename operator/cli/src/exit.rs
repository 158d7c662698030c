//! The plugin's exit codes. clap exits with 2 for a bad command line.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Error = 1,
    /// The job has failed, or one of the doctor's checks has.
    Failed = 3,
    Unfinished = 4,
    Interrupted = 130,
    BrokenPipe = 141,
}
