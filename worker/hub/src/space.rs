//! Holds a download back until the disk has room for it. [`warmset_wire::space`] has the protocol.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, io};

use tempfile::NamedTempFile;
use warmset_core::Size;
use warmset_storage::{CancelToken, Cancelled};
use warmset_wire::space::{MIN_FREE_PERCENT_VARIABLE, REQUESTS_FOLDER, Space, request_prefix};

use super::error::ModelError;
use super::fetch::Fetch;
use super::listing::RemoteFile;

/// The plugin looks for requests every second, and removing a large model takes several more.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);
/// Another download may take the room that was made for this one.
const MAX_REQUESTS: u32 = 3;
/// Other processes write to the disk too, so a download checks again after each such amount.
const CHECK_INTERVAL_BYTES: u64 = 64 << 20;

impl Fetch<'_> {
    /// Returns once `needed_bytes` of `what` can be written, or with the reason why they cannot.
    pub fn make_room(&self, what: &str, needed_bytes: u64) -> Result<(), ModelError> {
        // Only a worker on a node has this, and a plugin to ask for room.
        let percent = env::var(MIN_FREE_PERCENT_VARIABLE).ok();
        let percent: Option<u8> = percent.and_then(|text| text.parse().ok());
        let mut requests_left = percent.map_or(0, |_| MAX_REQUESTS);
        let root = &self.cache.root;
        loop {
            match check(root, percent.unwrap_or(0), what, needed_bytes) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && requests_left > 0 => {}
                outcome => return outcome.map_err(|error| self.cache.error(error)),
            }
            let was_heard = ask_plugin(root, needed_bytes, self.cancel)?;
            requests_left = if was_heard { requests_left - 1 } else { 0 };
        }
    }

    /// Call it before `count` more bytes are added to the `held_bytes` of `file`.
    pub fn keep_room(
        &self,
        file: &RemoteFile,
        held_bytes: u64,
        count: usize,
    ) -> Result<(), ModelError> {
        if held_bytes % CHECK_INTERVAL_BYTES + (count as u64) < CHECK_INTERVAL_BYTES {
            return Ok(());
        }
        self.make_room(&file.name, file.size_bytes.saturating_sub(held_bytes))
    }
}

fn check(root: &Path, min_free_percent: u8, what: &str, needed_bytes: u64) -> io::Result<()> {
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
    let message = format!("{what} needs {needed} more and {free} is free{reserve}");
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
        if asked.elapsed() > PLUGIN_PATIENCE {
            return Ok(false);
        }
        cancel.sleep(POLL)?;
    }
    Ok(true)
}
