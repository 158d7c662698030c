//! The downloads that are measured. Each runs in a process of its own, so that its memory can be told.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, io};

use anyhow::{Context, Result};
use warmset_core::ModelUri;
use warmset_hub::{ModelStore, Part};
use warmset_storage::{CancelToken, Storage};

/// Prints the seconds, the peak memory in KiB, and the folder that holds the files.
pub fn measure(download: impl FnOnce() -> Result<PathBuf>) -> Result<()> {
    let started = Instant::now();
    let folder = download()?;
    let seconds = started.elapsed().as_secs_f64();
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.split_once("VmHWM:").context("no peak memory")?.1;
    let peak_kib = peak.split_whitespace().next().unwrap_or_default();
    println!("{seconds} {peak_kib} {}", folder.display());
    Ok(())
}

/// The calls that a worker makes for a runtime's model.
pub fn warmset(uri: &ModelUri, cache: PathBuf) -> Result<PathBuf> {
    let (store, cancel) = (
        ModelStore::new(cache, Storage::from_env())?,
        CancelToken::default(),
    );
    let version = store.pin(Part::Whole, uri, None, &cancel)?;
    let mut files = version.open(&cancel, &|_, _, _| {})?;
    Ok(files.read(|folder| Ok(folder.to_owned()))?)
}

/// One file after another, with no checksum and no wait for the disk.
pub fn one_stream(uri: &ModelUri, folder: &Path, names: &[String]) -> Result<()> {
    warmset_storage::tls::install_provider();
    for name in names {
        let mut copy = fs::File::create(folder.join(name))?;
        match uri {
            ModelUri::Hub(model) => {
                let (hub, path) = (env::var("HF_ENDPOINT")?, model.path());
                let reply = reqwest::blocking::get(format!("{hub}/{path}/resolve/main/{name}"))?;
                io::copy(&mut reply.error_for_status()?, &mut copy)?
            }
            ModelUri::Stored(prefix) => {
                let prefix = Storage::from_env().locate(prefix, &CancelToken::default())?;
                let object = prefix.join(name);
                io::copy(&mut object.read(&object.stat()?), &mut copy)?
            }
        };
    }
    Ok(())
}
