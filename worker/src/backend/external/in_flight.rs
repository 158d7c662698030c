//! The requests that have been sent to a server and have not ended.

use std::collections::HashMap;
use std::time::Instant;

use super::client::{NewText, SendError};
use super::executor::AbortOnDrop;
use super::request::Request;
use super::timer::Timer;

pub struct Entry {
    pub id: u64,
    pub request: Request,
    /// The tries that failed with no other request to blame.
    pub failures: u8,
    /// It was in a server that crashed.
    pub is_suspect: bool,
}

pub struct Sent {
    pub entry: Entry,
    pub at: Instant,
    /// How many requests had left the server when this one was sent.
    pub departed_before: usize,
    pub timer: Timer,
    pub new_text: NewText,
    /// Why and when it was given up. It stays here until a probe shows whose fault that was.
    pub probe: Option<(SendError, Instant)>,
    /// Waits for its response, or for the probe's.
    pub task: AbortOnDrop,
}

#[derive(Default)]
pub struct InFlight {
    pub by_id: HashMap<u64, Sent>,
}

impl Entry {
    /// A second try is not streamed, because its text would not continue the first try's.
    pub fn for_retry(mut self) -> Self {
        self.request.streaming_body = None;
        self
    }
}

impl InFlight {
    pub fn note_departure(&mut self, now: Instant, was_answered: bool) {
        for sent in self.by_id.values_mut() {
            sent.timer.note_departure(now, was_answered);
        }
    }

    /// A probe that was sent at `probed_at` has been answered, so every earlier request has started.
    pub fn note_probe_answered(&mut self, probed_at: Instant, now: Instant) {
        for sent in self.by_id.values_mut().filter(|sent| sent.at <= probed_at) {
            sent.timer.note_overtaken(now);
        }
    }

    /// The oldest request that has passed its time limit. The others may be queued behind it.
    pub fn overdue(&self, now: Instant) -> Option<&Entry> {
        let awaited = self.by_id.values().filter(|sent| sent.probe.is_none());
        let overdue = awaited.filter(|it| it.timer.elapsed(now) >= it.entry.request.time_limit);
        Some(&overdue.min_by_key(|sent| (sent.at, sent.entry.id))?.entry)
    }

    /// When the oldest unanswered probe was sent.
    pub fn probed_at(&self) -> Option<Instant> {
        (self
            .by_id
            .values()
            .filter_map(|sent| Some(sent.probe.as_ref()?.1)))
        .min()
    }

    pub fn body_bytes(&self) -> usize {
        self.by_id
            .values()
            .map(|sent| sent.entry.request.body.len())
            .sum()
    }

    pub fn has_only_probes(&self) -> bool {
        !self.by_id.is_empty() && self.by_id.values().all(|sent| sent.probe.is_some())
    }

    /// Removes the requests that `is_taken` picks, closes their connections, and returns them in order.
    pub fn withdraw(&mut self, is_taken: impl Fn(&Sent) -> bool) -> Vec<Entry> {
        let taken = self.by_id.extract_if(|_, sent| is_taken(sent));
        let mut entries: Vec<_> = taken.map(|(_, sent)| sent.entry.for_retry()).collect();
        entries.sort_unstable_by_key(|entry| entry.id);
        entries
    }
}
