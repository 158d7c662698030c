//! Which ranges are yet to be fetched, and which can be verified. No byte is ever in two claims, so
//! nothing writes to a range once it has been verified.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use warmset_storage::Cancelled;

use super::CONNECTIONS;

/// A smaller range would cost more in waiting for its reply than a connection of its own gains.
pub const MIN_RANGE_BYTES: u64 = if cfg!(test) { 1 << 10 } else { 1 << 20 };
/// The most that each connection loses in a kill, and has written but not yet made durable.
pub const MAX_RANGE_BYTES: u64 = 32 * MIN_RANGE_BYTES;

#[derive(Default)]
pub struct Schedule {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    files: Vec<FileState>,
    /// How many files have been given to a verifier, and how many have passed.
    followed: usize,
    verified: usize,
    has_restarted: bool,
    paused_until: Option<Instant>,
    is_aborted: bool,
}

struct FileState {
    size_bytes: u64,
    unclaimed: VecDeque<Range<u64>>,
    /// The end of each saved range that the verifier has yet to read, by its start.
    unread: BTreeMap<u64, u64>,
    first_request: FirstRequest,
}

/// A file has one request until that is answered. The others then know its address behind the hub's
/// redirect, and that its server sends ranges.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstRequest {
    Unsent,
    Waiting,
    Answered,
}

/// The ranges of one file that a connection has yet to fetch, in order.
pub struct Claim {
    pub file: usize,
    pub ranges: VecDeque<Range<u64>>,
}

impl Schedule {
    /// `saved` is in order.
    pub fn add_file(&mut self, size_bytes: u64, saved: Vec<Range<u64>>) {
        self.lock().files.push(FileState::new(size_bytes, saved));
    }

    /// Waits for a range to fetch. There is none once every file has been verified.
    pub fn claim(&self) -> Result<Option<Claim>, Cancelled> {
        self.wait_for(|state| match state.claim() {
            None if state.verified < state.files.len() => None,
            claim => Some(claim),
        })
    }

    /// A reply that has the whole file serves all of it that is unclaimed.
    pub fn answered(&self, claim: &mut Claim, is_whole_file: bool) {
        self.change(|state| {
            let file = &mut state.files[claim.file];
            file.first_request = FirstRequest::Answered;
            while is_whole_file && let Some(range) = file.take(MAX_RANGE_BYTES) {
                claim.ranges.push_back(range);
            }
        });
    }

    pub fn saved(&self, file: usize, range: &Range<u64>) {
        self.change(|state| state.files[file].unread.insert(range.start, range.end));
    }

    /// The next file that needs a verifier.
    pub fn follow(&self) -> Option<usize> {
        let mut state = self.lock();
        let next = Some(state.followed).filter(|&next| next < state.files.len())?;
        state.followed += 1;
        Some(next)
    }

    /// Waits until the range that begins at `start` is saved, and returns its end.
    pub fn wait_until_saved(&self, file: usize, start: u64) -> Result<u64, Cancelled> {
        self.wait_for(|state| state.files[file].unread.remove(&start))
    }

    pub fn verified(&self) {
        self.change(|state| state.verified += 1);
    }

    /// Has all of a file fetched again.
    pub fn restart(&self, file: usize) {
        self.change(|state| {
            state.files[file] = FileState::new(state.files[file].size_bytes, Vec::new());
            state.has_restarted = true;
        });
    }

    pub fn has_restarted(&self) -> bool {
        self.lock().has_restarted
    }

    /// A server that asks one connection to wait means all of them.
    pub fn pause(&self, time: Duration) {
        let mut state = self.lock();
        state.paused_until = state.paused_until.max(Some(Instant::now() + time));
    }

    pub fn pause_left(&self) -> Duration {
        let until = self.lock().paused_until;
        until.map_or(Duration::ZERO, |until| {
            until.saturating_duration_since(Instant::now())
        })
    }

    /// Ends every wait.
    pub fn abort(&self) {
        self.change(|state| state.is_aborted = true);
    }

    fn wait_for<T>(&self, mut find: impl FnMut(&mut State) -> Option<T>) -> Result<T, Cancelled> {
        let mut state = self.lock();
        while !state.is_aborted {
            if let Some(found) = find(&mut state) {
                return Ok(found);
            }
            state = (self.changed.wait(state)).unwrap_or_else(PoisonError::into_inner);
        }
        Err(Cancelled)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Ranges shrink towards the end. The connections then finish together, and leave the verifiers
    /// little to do after the last byte.
    fn claim(&mut self) -> Option<Claim> {
        let unclaimed = self.files.iter().flat_map(|file| &file.unclaimed);
        let unclaimed_bytes: u64 = unclaimed.map(|range| range.end - range.start).sum();
        let share_bytes = unclaimed_bytes / (2 * CONNECTIONS as u64);
        let wanted_bytes = share_bytes.clamp(MIN_RANGE_BYTES, MAX_RANGE_BYTES);
        let mut files = self.files.iter_mut().enumerate();
        files.find_map(|(number, file)| {
            if file.first_request == FirstRequest::Waiting {
                return None;
            }
            let ranges = [file.take(wanted_bytes)?].into();
            if file.first_request == FirstRequest::Unsent {
                file.first_request = FirstRequest::Waiting;
            }
            Some(Claim {
                file: number,
                ranges,
            })
        })
    }
}

impl FileState {
    fn new(size_bytes: u64, saved: Vec<Range<u64>>) -> Self {
        let starts = [0].into_iter().chain(saved.iter().map(|range| range.end));
        let ends = saved.iter().map(|range| range.start).chain([size_bytes]);
        let gaps = starts.zip(ends).map(|(start, end)| start..end);
        Self {
            size_bytes,
            unclaimed: gaps.filter(|gap| !gap.is_empty()).collect(),
            unread: saved.into_iter().map(|it| (it.start, it.end)).collect(),
            first_request: FirstRequest::Unsent,
        }
    }

    /// Cuts a range of about `wanted_bytes` from the start of what is unclaimed.
    fn take(&mut self, wanted_bytes: u64) -> Option<Range<u64>> {
        let gap = self.unclaimed.pop_front()?;
        // What would be left is sometimes too small for a request of its own.
        let is_last = gap.end - gap.start <= MAX_RANGE_BYTES.min(wanted_bytes + MIN_RANGE_BYTES);
        let end = if is_last {
            gap.end
        } else {
            gap.start + wanted_bytes
        };
        if end < gap.end {
            self.unclaimed.push_front(end..gap.end);
        }
        Some(gap.start..end)
    }
}
