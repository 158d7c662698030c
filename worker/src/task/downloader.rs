//! Downloads the next job's model while a task runs.
//!
//! It is only a head start. The job's own task resumes whatever is missing, and reports any error.

use std::path::{Path, PathBuf};
use std::thread;

use warmset_core::{Download, Size};
use warmset_hub::{ModelStore, Part};
use warmset_storage::{CancelToken, Storage};

pub struct Downloader {
    cache_dir: PathBuf,
    /// It stays once it has ended, so that a download that fails is not tried over and over.
    current: Option<(Download, CancelToken)>,
}

impl Downloader {
    pub fn new(cache_dir: PathBuf) -> Self {
        let current = None;
        Self { cache_dir, current }
    }

    /// Stops any other download, and starts this one.
    pub fn set(&mut self, wanted: Option<Download>) {
        if let Some((_, cancel)) = (self.current).take_if(|(it, _)| Some(&*it) != wanted.as_ref()) {
            cancel.cancel();
        }
        let (None, Some(download)) = (&self.current, wanted) else {
            return;
        };
        // The token is not the queue's, or a download's progress would hide a task that has hung.
        let (cancel, cache_dir) = (CancelToken::default(), self.cache_dir.clone());
        self.current = Some((download.clone(), cancel.clone()));
        thread::spawn(move || {
            let model = &download.model;
            match fetch(&download, &cache_dir, &cancel) {
                Ok(()) => tracing::info!("downloaded {model} for the next job"),
                Err(_) if cancel.is_cancelled() => {}
                Err(error) => {
                    tracing::info!("{model} is left for its own job to download: {error}");
                }
            }
        });
    }
}

fn fetch(download: &Download, cache_dir: &Path, cancel: &CancelToken) -> anyhow::Result<()> {
    let part = if download.for_runtime {
        Part::Whole
    } else {
        Part::Model
    };
    let store = ModelStore::new(cache_dir.to_owned(), Storage::from_env())?;
    let version = store.pin(part, &download.model, None, cancel)?;
    let files = version.open(cancel, &|_, _, _| {})?;
    let bytes = files.size_bytes()?;
    anyhow::ensure!(
        download.max_bytes.is_none_or(|max| bytes <= max),
        "its {} may not fit the node's GPUs",
        Size(bytes)
    );
    Ok(files.fetch()?)
}
