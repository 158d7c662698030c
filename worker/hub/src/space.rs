//! Holds a download back until the disk has space for it. [`warmset_wire::space`] has the protocol.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, io};

use tempfile::NamedTempFile;
use warmset_core::Size;
use warmset_storage::{CancelToken, Cancelled};
use warmset_wire::space::{MIN_FREE_PERCENT_VARIABLE, REQUESTS_FOLDER, Space, request_prefix};

use super::cache::RepositoryCache;
use super::error::Result;

/// The plugin looks for requests every second, and removing a large model takes several more.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);
/// Another download may take the space that was freed for this one.
const MAX_REQUESTS: u32 = 3;

/// Returns once `needed_bytes` can be written, or with the reason why they cannot.
pub fn wait_for(cache: &RepositoryCache, needed_bytes: u64, cancel: &CancelToken) -> Result<()> {
    // Only a worker on a node has this, and a plugin to ask for space.
    let percent = env::var(MIN_FREE_PERCENT_VARIABLE).ok();
    let percent: Option<u8> = percent.and_then(|text| text.parse().ok());
    let mut requests_left = percent.map_or(0, |_| MAX_REQUESTS);
    loop {
        match check(&cache.root, percent.unwrap_or(0), needed_bytes) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull && requests_left > 0 => {}
            outcome => return outcome.map_err(|error| cache.error(error)),
        }
        let was_answered = ask_plugin(&cache.root, needed_bytes, cancel)?;
        requests_left = if was_answered { requests_left - 1 } else { 0 };
    }
}

fn check(root: &Path, min_free_percent: u8, needed_bytes: u64) -> io::Result<()> {
    if needed_bytes == 0 {
        return Ok(());
    }
    fs::create_dir_all(root)?;
    let space = Space::measure(File::open(root)?, min_free_percent)?;
    if space.shortfall_bytes(needed_bytes) == 0 {
        return Ok(());
    }
    let (needed, free) = (Size(needed_bytes), Size(space.available_bytes));
    let reserve = match min_free_percent {
        0 => String::new(),
        percent => format!(
            ", but {} must stay free, as the chart's devicePlugin.minFreeDiskPercent is {percent}",
            Size(space.reserve_bytes)
        ),
    };
    let message = format!("the model needs {needed} more and {free} is free{reserve}");
    Err(io::Error::new(io::ErrorKind::StorageFull, message))
}

/// Says whether the plugin has answered.
fn ask_plugin(root: &Path, bytes: u64, cancel: &CancelToken) -> Result<bool, Cancelled> {
    tracing::info!("waiting for {} of disk space", Size(bytes));
    let folder = root.join(REQUESTS_FOLDER);
    let request = fs::create_dir_all(&folder)
        .and_then(|()| NamedTempFile::with_prefix_in(request_prefix(bytes), &folder));
    let Ok(request) = request else {
        return Ok(false);
    };
    let asked = Instant::now();
    while request.path().exists() {
        if asked.elapsed() > PLUGIN_TIMEOUT {
            return Ok(false);
        }
        cancel.sleep(POLL)?;
    }
    Ok(true)
}
