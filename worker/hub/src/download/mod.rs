//! Brings files from the hub or a bucket into the cache, in ranges, over many connections at once.
//!
//! ```text
//!            claim                      save                     follow
//! Schedule ─────────▶ connection × 16 ────────▶ partial files ──────────▶ verifier × 4 ─▶ blobs
//! ```
//!
//! A connection writes each block where it belongs as soon as it arrives, so memory does not grow with
//! a range or a file. A checksum has to be computed from start to end. Ranges are therefore handed out
//! in that order, and a verifier reads each one back while the later ones are still arriving.

mod connection;
mod schedule;
#[cfg(test)]
mod tests;
mod verifier;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use warmset_storage::{CancelToken, Cancelled};

use self::schedule::{MIN_RANGE_BYTES, Schedule};
use super::cache::RepositoryCache;
use super::digest::Commit;
use super::error::Result;
use super::listing::RemoteFile;
use super::partial::Partial;
use super::remote::Remote;
use super::space;

/// A CDN or a bucket gives one connection 50 to 100 MB a second, so these fill a 10 Gbit link.
const CONNECTIONS: usize = 16;
/// One hashes 0.4 to 2 GB a second, depending on the processor.
const VERIFIERS: usize = 4;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Is told what is being fetched, how many of its bytes are here, and its size. It is called on the
/// thread that asked for the files, and only if some have to be downloaded.
pub type OnProgress<'a> = &'a dyn Fn(&str, u64, u64);

/// What the threads of one download share.
pub struct Download<'a> {
    remote: &'a Remote,
    cache: &'a RepositoryCache,
    commit: &'a Commit,
    /// Each has a checksum of its own.
    files: Vec<(&'a RemoteFile, Partial)>,
    schedule: Schedule,
    size_bytes: u64,
    /// How much of the files is on the disk, with the ranges in flight.
    held_bytes: AtomicU64,
    /// Held while a connection waits for disk space, so that the others wait with it.
    space_check: Mutex<()>,
    cancel: &'a CancelToken,
    /// Stops the threads. Their signs of life are those of `cancel`.
    stop: CancelToken,
}

impl<'a> Download<'a> {
    /// Takes up whatever the cache has of `files`. The caller holds the cache's lock for writing.
    pub fn resume(
        remote: &'a Remote,
        cache: &'a RepositoryCache,
        commit: &'a Commit,
        files: &[&'a RemoteFile],
        cancel: &'a CancelToken,
    ) -> Result<Self> {
        // Before anything is changed, so that nothing is evicted for a model that cannot fit.
        let missing = files.iter().map(|file| cache.missing_bytes(file));
        space::wait_for(cache, missing.fold(0, u64::saturating_add), cancel)?;

        let (mut schedule, mut partials, mut held_bytes) = (Schedule::default(), Vec::new(), 0);
        for &file in files {
            cancel.check()?;
            let partial = cache.partial(file);
            let saved = (cache.prepare_partial(file, remote.has_checksums()))
                .and_then(|()| partial.resume(file.size_bytes))
                .map_err(|error| cache.error(error))?;
            held_bytes += saved.iter().map(|it| it.end - it.start).sum::<u64>();
            schedule.add_file(file.size_bytes, saved);
            partials.push((file, partial));
        }
        Ok(Self {
            remote,
            cache,
            commit,
            files: partials,
            schedule,
            size_bytes: (files.iter()).fold(0, |sum, file| file.size_bytes.saturating_add(sum)),
            held_bytes: held_bytes.into(),
            space_check: Mutex::default(),
            cancel,
            stop: cancel.detached(),
        })
    }

    /// Returns once every file is a verified blob, or else with all that has arrived saved.
    pub fn run(&self, on_progress: OnProgress) -> Result<()> {
        let name = match &self.files[..] {
            [(file, _)] => file.name.clone(),
            files => format!("{} files", files.len()),
        };
        let was_whole = self.held_bytes() == self.size_bytes;
        let report = || {
            if !was_whole || self.schedule.has_restarted() {
                on_progress(&name, self.held_bytes(), self.size_bytes);
            }
        };
        let ranges = usize::try_from(self.size_bytes / MIN_RANGE_BYTES).unwrap_or(CONNECTIONS);
        let connections = CONNECTIONS.min(ranges + self.files.len());
        let verifiers = VERIFIERS.min(self.files.len());

        let (sender, outcomes) = mpsc::channel();
        thread::scope(|scope| {
            for number in 0..verifiers + connections {
                let sender = sender.clone();
                scope.spawn(move || {
                    let _guard = StopOnPanic(self);
                    sender.send(if number < verifiers {
                        verifier::run(self)
                    } else {
                        connection::run(self)
                    })
                });
            }
            drop(sender);
            let _guard = StopOnPanic(self);
            let mut outcome = Ok(());
            loop {
                report();
                // This thread only waits, so it gives no sign of life.
                if self.cancel.is_cancelled() {
                    outcome = outcome.and(Err(Cancelled.into()));
                }
                if outcome.is_err() {
                    self.abort();
                }
                match outcomes.recv_timeout(REPORT_INTERVAL) {
                    // The first error is the cause of those that follow.
                    Ok(ended) => outcome = outcome.and(ended),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return outcome,
                }
            }
        })
    }

    fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Ordering::Relaxed)
    }

    fn abort(&self) {
        self.stop.cancel();
        self.schedule.abort();
    }
}

/// Without it, the other threads would wait for ever for the work of one that has panicked.
struct StopOnPanic<'a>(&'a Download<'a>);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.abort();
        }
    }
}
