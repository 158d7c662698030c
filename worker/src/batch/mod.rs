//! `warmset-worker batch`: one OpenAI batch file, with no cluster.

mod input;
mod options;
mod output;
mod progress;
mod run;
mod window;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use warmset_core::ModelUri;
use warmset_engine::{Device, DeviceError, Engine};

use self::input::Lines;
pub use self::options::Options;
use self::options::{DeviceChoice, ModelSource};
use self::output::Output;
use self::progress::{DownloadBar, Progress};
use crate::cancel::CancelToken;
use crate::models::ModelStore;
use crate::openai::ModelName;

pub fn batch(options: &Options) -> Result<()> {
    // The files come first: a slip in their names should not cost a download.
    let cannot_read = || format!("cannot read the input {}", options.input.display());
    let cannot_write = || format!("cannot write the output {}", options.output.display());
    let file = File::open(&options.input).with_context(cannot_read)?;
    let mut output = Output::create(&options.output, &file).with_context(cannot_write)?;
    let mut input = Lines::new(file).with_context(cannot_read)?;
    let total = count_requests(&options.input).with_context(cannot_read)?;

    let device = open_device(options)?;
    let (mut engine, model) = match &options.model {
        ModelSource::Hub(uri) => {
            load_from_hub(options, uri, &device).with_context(|| format!("cannot load {uri}"))?
        }
        ModelSource::Folder(folder) => {
            let name = folder.display().to_string();
            let engine =
                Engine::load(&device, folder).with_context(|| format!("cannot load {name}"))?;
            (engine, ModelName { name, commit: None })
        }
    };

    let mut progress = Progress::start(total);
    run::run(&mut engine, &model, &mut input, &mut output, &mut progress)?;
    output.publish().with_context(cannot_write)?;
    progress.finish();
    Ok(())
}

/// `None` for a pipe, which can be read only once.
fn count_requests(path: &Path) -> Result<Option<u64>> {
    if !path.is_file() {
        return Ok(None);
    }
    let mut lines = Lines::new(File::open(path)?)?;
    let mut count = 0;
    while lines.read()?.is_some() {
        count += 1;
    }
    Ok(Some(count))
}

fn open_device(options: &Options) -> Result<Device> {
    let cpu = || {
        Device::cpu(
            options
                .threads
                .unwrap_or_else(warmset_engine::default_threads),
        )
    };
    let cuda = |ordinal| {
        Device::cuda(ordinal)
            .with_context(|| format!("cannot use cuda:{ordinal} (--device cpu needs no GPU)"))
    };
    let device = match options.device {
        DeviceChoice::Cpu => cpu(),
        DeviceChoice::Cuda(ordinal) => cuda(ordinal)?,
        DeviceChoice::Auto => match Device::cuda_uuids() {
            Ok(gpus) if gpus.is_empty() => cpu(),
            Ok(_) => cuda(0)?,
            Err(DeviceError::NoDriver(_)) => cpu(),
            Err(error) => {
                tracing::warn!("there is a CUDA driver, but it does not start: {error}");
                cpu()
            }
        },
    };
    tracing::info!("using {device}");
    Ok(device)
}

fn load_from_hub(
    options: &Options,
    uri: &ModelUri,
    device: &Device,
) -> Result<(Engine, ModelName)> {
    let store = ModelStore::from_env(options.cache_dir()?)?;
    // A signal ends the process, and the cache is safe against that at every point.
    let never = CancelToken::default();
    let commit = store.resolve(uri, &never)?;
    tracing::info!("loading {uri} at commit {commit}");
    let bar = DownloadBar::new();
    let show = |name: &str, held_bytes, size_bytes| bar.show(name, held_bytes, size_bytes);
    let engine = store.fetch(uri, &commit, &never, &show)?.load(device)?;
    Ok((
        engine,
        ModelName {
            name: uri.repository(),
            commit: Some(commit.to_string()),
        },
    ))
}
