//! The command line of `warmset-worker batch`.

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use warmset_core::ModelUri;

/// More than any machine has cores, and few enough that starting them cannot fail.
const MAX_THREADS: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// hf://org/name, hf://org/name@revision, or a folder
    #[arg(long, value_name = "URI_OR_PATH")]
    pub model: ModelSource,
    /// The requests: an OpenAI batch file, in JSON Lines
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// The answers. It appears, or is replaced, only once it is whole
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// auto (the first GPU, or else the CPU), cpu, or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// Threads on the CPU [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = parse_threads)]
    pub threads: Option<NonZeroUsize>,
    /// Where downloaded models are kept [default: $XDG_CACHE_HOME/warmset or ~/.cache/warmset]
    #[arg(long, value_name = "DIR", env = "WARMSET_CACHE_DIR")]
    cache_dir: Option<PathBuf>,
}

impl Options {
    pub fn cache_dir(&self) -> Result<PathBuf> {
        let default = || {
            let stated = env::var_os("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .filter(|path| path.is_absolute());
            Some(
                stated
                    .or_else(|| Some(env::home_dir()?.join(".cache")))?
                    .join("warmset"),
            )
        };
        (self.cache_dir.clone().or_else(default))
            .context("there is no home folder to keep models in; pass --cache-dir")
    }
}

#[derive(Clone)]
pub enum ModelSource {
    Hub(ModelUri),
    Folder(PathBuf),
}

impl FromStr for ModelSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = PathBuf::from(text);
        if path.is_dir() {
            Ok(Self::Folder(path))
        } else if text.contains("://") {
            text.parse::<ModelUri>()
                .map(Self::Hub)
                .map_err(|error| error.to_string())
        } else if path.exists() {
            Err("it is a file; name the folder that holds the model's config.json".into())
        } else {
            Err("there is no such folder; for a model on the hub, write hf://org/name".into())
        }
    }
}

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            _ => (text
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok()))
            .map(Self::Cuda)
            .ok_or("write auto, cpu, or cuda:N with N from 0"),
        }
    }
}

fn parse_threads(text: &str) -> Result<NonZeroUsize, String> {
    let threads = text
        .parse::<NonZeroUsize>()
        .ok()
        .filter(|threads| threads.get() <= MAX_THREADS);
    threads.ok_or_else(|| format!("write a whole number from 1 to {MAX_THREADS}"))
}
