//! Writes finished lines and stores them as chunks, and knows how far the range is committed without a gap.

use std::collections::BTreeMap;
use std::mem;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use warmset_batch::{BatchError, Folder, Job, Tally, block_of};
use warmset_core::{Pinned, Range};
use warmset_storage::CancelToken;

/// The longest that a finished line waits to be stored, and the bytes that are stored sooner.
const COMMIT_INTERVAL: Duration = Duration::from_secs(2);
const COMMIT_BYTES: usize = 2 << 20;
/// While a slow request or slow storage holds up the range, later requests go on until their lines
/// come to this. It also bounds what a reader of the chunks must hold to put them in order.
const MAX_HELD_BYTES: usize = 64 << 20;
/// What it takes to keep track of a line, whatever its length.
const ENTRY_BYTES: usize = 64;

/// The requests from the range's first that are all committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub tally: Tally,
    /// Those of them that another attempt had committed.
    pub skipped: u64,
}

pub struct Committer {
    entries: Sender<Entry>,
    given: u64,
    shared: Arc<Mutex<Shared>>,
    ending: Receiver<Result<(), BatchError>>,
    has_ended: bool,
    cancel: CancelToken,
}

#[derive(Default)]
struct Shared {
    progress: Progress,
    /// Of the lines that the progress has yet to pass.
    held_bytes: usize,
}

/// Makes a line, and stores the files that it names.
type Writing = Box<dyn FnOnce(&Job) -> Result<String, BatchError> + Send>;

struct Entry {
    position: u64,
    mark: Mark,
    /// `None` if it is committed already.
    line: Option<Writing>,
}

#[derive(Clone, Copy)]
struct Mark {
    tally: Tally,
    is_skipped: bool,
    bytes: usize,
}

impl Committer {
    pub fn start(job: &Job, pinned: &Pinned, range: Range) -> Self {
        // What is finished is worth saving even when the task is cancelled.
        let cancel = job.cancel.detached();
        let job = job.with_token(&cancel);
        let shared = Arc::<Mutex<Shared>>::default();
        let (entries, received) = mpsc::channel();
        let (end, ending) = mpsc::channel();
        let mut scribe = Scribe {
            folder: job.folder(pinned),
            job,
            open: range,
            unstored: Vec::new(),
            stored: BTreeMap::new(),
            shared: Arc::clone(&shared),
            engine: thread::current(),
        };
        thread::spawn(move || {
            // Nobody listens if the range has been given up.
            drop(end.send(scribe.work(&received)));
            scribe.engine.unpark();
        });
        Self {
            entries,
            given: 0,
            shared,
            ending,
            has_ended: false,
            cancel,
        }
    }

    pub fn add(&mut self, position: u64, tally: Tally, line: String) {
        self.add_unwritten(position, tally, line.len(), move |_| Ok(line));
    }

    /// Has the committer's thread `write` the line. Until then it counts as `expected_bytes`.
    pub fn add_unwritten(
        &mut self,
        position: u64,
        tally: Tally,
        expected_bytes: usize,
        write: impl FnOnce(&Job) -> Result<String, BatchError> + Send + 'static,
    ) {
        self.give(position, tally, expected_bytes, Some(Box::new(write)));
    }

    pub fn skip(&mut self, position: u64, tally: Tally) {
        self.give(position, tally, 0, None);
    }

    pub fn lines_given(&self) -> u64 {
        self.given
    }

    pub fn is_full(&self) -> bool {
        lock(&self.shared).held_bytes >= MAX_HELD_BYTES
    }

    pub fn progress(&self) -> Progress {
        lock(&self.shared).progress
    }

    /// Do not ask again after an error.
    pub fn is_done(&mut self) -> Result<bool, BatchError> {
        if !self.has_ended {
            match self.ending.try_recv() {
                Ok(ending) => self.has_ended = ending.map(|()| true)?,
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => panic!("the committer has panicked"),
            }
        }
        Ok(self.has_ended)
    }

    pub fn stop(self, patience: Duration) -> Progress {
        drop(self.entries);
        match self.ending.recv_timeout(patience) {
            Ok(Ok(())) | Err(RecvTimeoutError::Disconnected) => {}
            Ok(Err(error)) => tracing::warn!("the last answers were not saved: {error}"),
            Err(RecvTimeoutError::Timeout) => {
                tracing::warn!("the last answers were not saved in time");
            }
        }
        self.cancel.cancel();
        lock(&self.shared).progress
    }

    fn give(&mut self, position: u64, tally: Tally, line_bytes: usize, line: Option<Writing>) {
        let mark = Mark {
            tally,
            is_skipped: line.is_none(),
            bytes: ENTRY_BYTES + line_bytes,
        };
        self.given += 1;
        lock(&self.shared).held_bytes += mark.bytes;
        // If the thread has ended, `is_done` says why.
        drop(self.entries.send(Entry {
            position,
            mark,
            line,
        }));
    }
}

/// The committer's thread.
struct Scribe {
    job: Job,
    folder: Folder,
    /// From the first request that is not committed.
    open: Range,
    unstored: Vec<(u64, Mark, String)>,
    /// Committed, but after one that is not.
    stored: BTreeMap<u64, Mark>,
    shared: Arc<Mutex<Shared>>,
    engine: Thread,
}

impl Scribe {
    fn work(&mut self, entries: &Receiver<Entry>) -> Result<(), BatchError> {
        while !self.open.is_empty() {
            let has_more = self.gather(entries);
            self.store()?;
            if !has_more? {
                break;
            }
        }
        Ok(())
    }

    /// Returns when a commit is due, with whether more entries may come.
    fn gather(&mut self, entries: &Receiver<Entry>) -> Result<bool, BatchError> {
        let (mut due, mut bytes) = (None::<Instant>, 0);
        while bytes < COMMIT_BYTES
            && ((self.stored.len() + self.unstored.len()) as u64) < self.open.len()
        {
            let now = Instant::now();
            let patience = due.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
            if patience.is_zero() {
                break;
            }
            match entries.recv_timeout(patience) {
                Ok(Entry {
                    position,
                    mut mark,
                    line: Some(write),
                }) => {
                    due.get_or_insert_with(|| Instant::now() + COMMIT_INTERVAL);
                    let line = write(&self.job)?;
                    let expected_bytes = mem::replace(&mut mark.bytes, ENTRY_BYTES + line.len());
                    let mut shared = lock(&self.shared);
                    shared.held_bytes = shared.held_bytes + mark.bytes - expected_bytes;
                    bytes += line.len();
                    self.unstored.push((position, mark, line));
                }
                Ok(Entry { position, mark, .. }) => self.pass([(position, mark)]),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Ok(false),
            }
        }
        Ok(true)
    }

    fn store(&mut self) -> Result<(), BatchError> {
        let mut entries = mem::take(&mut self.unstored);
        entries.sort_unstable_by_key(|&(position, ..)| position);
        for block in entries.chunk_by_mut(|a, b| block_of(a.0) == block_of(b.0)) {
            let lines = block
                .iter_mut()
                .map(|(position, _, line)| (*position, mem::take(line)));
            self.folder.commit(&lines.collect::<Vec<_>>())?;
            self.pass(block.iter().map(|&(position, mark, _)| (position, mark)));
            self.engine.unpark();
        }
        Ok(())
    }

    /// Notes that `marks` are committed, and moves the progress past all that now has no gap.
    fn pass(&mut self, marks: impl IntoIterator<Item = (u64, Mark)>) {
        self.stored.extend(marks);
        let mut shared = lock(&self.shared);
        while let Some(mark) = self.stored.remove(&self.open.first) {
            self.open.first += 1;
            shared.progress.tally += mark.tally;
            shared.progress.skipped += u64::from(mark.is_skipped);
            shared.held_bytes -= mark.bytes;
        }
    }
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use warmset_batch::Committed;

    use super::*;
    use crate::batch::fixtures::{error_lines, prepared};

    #[test]
    fn a_line_is_saved_in_time_though_the_one_before_it_never_ends() {
        let (_folder, job, pinned) = prepared(b"{}\n{}\n");
        let mut committer = Committer::start(&job, &pinned, Range { first: 0, end: 2 });
        let [(_, first), (_, second)] = error_lines(0..2).try_into().unwrap();
        committer.add(1, Tally::FAILURE, second);
        let started = Instant::now();
        while Committed::new(job.folder(&pinned), 2)
            .take(1)
            .unwrap()
            .is_none()
        {
            assert!(started.elapsed() < Duration::from_mins(2), "it never was");
            thread::park_timeout(COMMIT_INTERVAL);
        }
        assert_eq!(committer.progress(), Progress::default());

        committer.add(0, Tally::FAILURE, first);
        assert_eq!(committer.stop(Duration::MAX).tally.failed, 2);
    }

    #[test]
    fn lines_that_wait_for_an_earlier_one_fill_it_only_until_that_ends() {
        let (_folder, job, pinned) = prepared(b"{}");
        let end = (MAX_HELD_BYTES >> 20) as u64 + 1;
        let mut committer = Committer::start(&job, &pinned, Range { first: 0, end });
        for position in 1..end {
            assert!(!committer.is_full());
            committer.add(position, Tally::FAILURE, " ".repeat(1 << 20));
        }
        assert!(committer.is_full());
        committer.skip(0, Tally::FAILURE);
        while !committer.is_done().unwrap() {
            thread::park();
        }
        assert!(!committer.is_full());
    }
}
