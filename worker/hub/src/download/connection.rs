//! One of a download's connections: it claims a range, writes it to the disk, and claims the next.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use bytes::{Buf, Bytes};

use super::Download;
use super::schedule::Claim;
use crate::error::{ModelError, Result};
use crate::remote::Body;
use crate::retry::{FIRST_PAUSE, is_worth_retrying, retry};
use crate::space;

pub fn run(download: &Download) -> Result<()> {
    while let Some(mut claim) = download.schedule.claim()? {
        while !claim.ranges.is_empty() {
            let held_before = download.held_bytes();
            match retry(&download.stop, || attempt(download, &mut claim)) {
                // A server that limits its connections may refuse this one until others are done.
                Err(error) if is_worth_retrying(&error) && download.held_bytes() > held_before => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

/// An attempt that gets further is no failure, so the count of failures starts again.
fn attempt(download: &Download, claim: &mut Claim) -> Result<()> {
    download.stop.sleep(download.schedule.pause_left())?;
    wait_for_space(download)?;
    let wanted = claim.ranges[0].clone();
    let outcome = request(download, claim);
    if let Err(error @ ModelError::HubUnavailable { cause, retry_after }) = &outcome {
        match retry_after {
            Some(time) if is_worth_retrying(error) => download.schedule.pause(*time),
            None if claim.ranges.front() != Some(&wanted) => {
                tracing::warn!("{cause}; trying again in {FIRST_PAUSE:.1?}");
                return Ok(download.stop.sleep(FIRST_PAUSE)?);
            }
            _ => {}
        }
    }
    outcome
}

/// Other processes write to the disk too, so its space is checked again before each request.
fn wait_for_space(download: &Download) -> Result<()> {
    let _alone = (download.space_check.lock()).unwrap_or_else(PoisonError::into_inner);
    download.stop.check()?;
    let needed_bytes = download.size_bytes.saturating_sub(download.held_bytes());
    space::wait_for(download.cache, needed_bytes, &download.stop)
}

/// Asks for the claim's first range. What arrives is saved and leaves the claim, even on an error.
fn request(download: &Download, claim: &mut Claim) -> Result<()> {
    let (file, partial) = &download.files[claim.file];
    let on_disk = |error| download.cache.error(error);
    let (data, asked) = (partial.open().map_err(on_disk)?, claim.ranges[0].clone());
    let body = (download.remote).open(download.commit, file, asked.clone(), &download.stop)?;
    let is_whole_file = body.is_whole_file;
    download.schedule.answered(claim, is_whole_file);

    let mut stream = Stream {
        body,
        block: Bytes::new(),
        position: if is_whole_file { 0 } else { asked.start },
    };
    while let Some(range) = claim.ranges.pop_front() {
        let copied = stream.copy(download, &range, &data);
        let written = range.start..stream.position.max(range.start);
        if !written.is_empty() {
            partial.save(&data, &written).map_err(on_disk)?;
            download.schedule.saved(claim.file, &written);
        }
        if written != range {
            claim.ranges.push_front(written.end..range.end);
        }
        if written != range || !is_whole_file {
            return copied;
        }
    }
    Ok(())
}

struct Stream<'a> {
    body: Body<'a>,
    /// What has arrived and is not yet used.
    block: Bytes,
    /// Where in the file `block` begins.
    position: u64,
}

impl Stream<'_> {
    /// Skips to `range`, and writes it to `data` until it or the body ends.
    fn copy(&mut self, download: &Download, range: &Range<u64>, data: &File) -> Result<()> {
        while self.position < range.end {
            download.stop.check()?;
            if self.block.is_empty() {
                match self.body.blocks.next() {
                    Some(block) => self.block = block?,
                    None => break,
                }
            }
            let is_wanted = self.position >= range.start;
            let end = if is_wanted { range.end } else { range.start };
            let most = usize::try_from(end - self.position).unwrap_or(usize::MAX);
            let count = self.block.len().min(most);
            if is_wanted {
                (data.write_all_at(&self.block[..count], self.position))
                    .map_err(|error| download.cache.error(error))?;
                (download.held_bytes).fetch_add(count as u64, Ordering::Relaxed);
            }
            self.block.advance(count);
            self.position += count as u64;
        }
        Ok(())
    }
}
