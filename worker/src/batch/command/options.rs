//! The command line of `warmset-worker batch`.

use super::files::FileName;
use crate::standalone::ModelOptions;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub model: ModelOptions,
    /// The requests: an OpenAI batch file, in JSON Lines. A path, or s3://bucket/key
    #[arg(long, value_name = "FILE")]
    pub input: FileName,
    /// The answers. It appears, or is replaced, only once it is whole. A run that was stopped resumes
    #[arg(long, value_name = "FILE")]
    pub output: FileName,
}
