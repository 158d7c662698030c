//! Follows one file after another as its ranges are saved, and makes each a blob once it is whole.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use super::Download;
use crate::error::Result;
use crate::retry::retry;

const BLOCK_BYTES: usize = 256 << 10;

pub fn run(download: &Download) -> Result<()> {
    while let Some(number) = download.schedule.follow() {
        let (file, partial) = &download.files[number];
        let on_disk = |error| download.cache.error(error);
        let data = partial.open().map_err(on_disk)?;
        // The first mismatch may be the fault of what the disk held, so it is not counted.
        if !is_intact(download, number, &data)? {
            tracing::warn!(
                "{} does not match its checksum; fetching it again",
                file.name
            );
            retry(&download.stop, || {
                download.schedule.restart(number);
                let is_intact = is_intact(download, number, &data)?;
                (is_intact.then_some(())).ok_or_else(|| download.remote.mismatch(file))
            })?;
        }
        download.cache.mark_verified(file, &data).map_err(on_disk)?;
        (download.cache.link(download.commit, file)).map_err(on_disk)?;
        download.schedule.verified();
    }
    Ok(())
}

/// Waits for all of the file. If it does not match its checksum, it is emptied.
fn is_intact(download: &Download, number: usize, data: &File) -> Result<bool> {
    let (file, partial) = &download.files[number];
    let on_disk = |error| download.cache.error(error);
    let has_checksum = download.remote.has_checksums();
    let mut hasher = has_checksum.then(|| file.checksum.hasher(file.size_bytes));
    let (mut buffer, mut position) = (vec![0; BLOCK_BYTES], 0);
    while position < file.size_bytes {
        let end = download.schedule.wait_until_saved(number, position)?;
        if let Some(hasher) = &mut hasher {
            for start in (position..end).step_by(BLOCK_BYTES) {
                download.stop.check()?;
                let left = usize::try_from(end - start).unwrap_or(usize::MAX);
                let block = &mut buffer[..left.min(BLOCK_BYTES)];
                data.read_exact_at(block, start).map_err(on_disk)?;
                hasher.update(block);
            }
        }
        position = end;
    }
    let is_intact = hasher.is_none_or(|mut hasher| file.checksum.matches(&mut *hasher));
    if !is_intact {
        partial.clear().map_err(on_disk)?;
        (download.held_bytes).fetch_sub(file.size_bytes, Ordering::Relaxed);
    }
    Ok(is_intact)
}
