//! The requests that are in a server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::call::{Answer, Call};
use super::client::{Client, Connection, RangeRetries};
use super::clock::Clock;
use super::tasks::Aborting;

#[derive(Clone)]
pub struct Entry {
    pub id: u64,
    pub call: Call,
    pub time_limit: Duration,
    /// The tries that went wrong with no other request to blame.
    pub failures: u8,
    /// It was in a server that failed.
    pub is_suspect: bool,
}

pub struct Sent {
    pub entry: Entry,
    pub at: Instant,
    /// How many requests had left the server when it was sent.
    pub gone_before: usize,
    pub clock: Clock,
    /// Once it has failed or timed out, it waits here until a probe shows whose fault that was.
    pub probe: Option<Probe>,
    /// Waits for its reply, or for the probe's.
    pub task: Aborting,
}

/// The simplest request, sent to tell a bad request from a bad server.
pub struct Probe {
    pub cause: RangeRetries,
    pub at: Instant,
}

#[derive(Default)]
pub struct InFlight {
    pub by_id: HashMap<u64, Sent>,
}

impl Entry {
    /// For another try, whose text would not go on from what the last has streamed.
    pub fn unheard(mut self) -> Self {
        self.call.streamed = None;
        self
    }

    pub async fn exchange(&self, client: &Client) -> Result<Answer, RangeRetries> {
        // A stream that fails is not streamed again, and a second failure is final.
        let connection = match (&self.call.streamed, self.failures) {
            (None, 0) => Connection::Reused,
            _ => Connection::Own,
        };
        client.send(&self.call, connection).await
    }
}

impl InFlight {
    pub fn note_departure(&mut self, now: Instant, was_answered: bool) {
        for sent in self.by_id.values_mut() {
            sent.clock.saw_departure(now, was_answered);
        }
    }

    /// A probe that was sent at `probed_at` has been answered, so all that came before it have begun.
    pub fn note_overtaking(&mut self, probed_at: Instant, now: Instant) {
        for sent in self.by_id.values_mut().filter(|sent| sent.at <= probed_at) {
            sent.clock.was_overtaken(now);
        }
    }

    /// The oldest of those that have passed their time limit. The others may be queued behind it.
    pub fn overdue(&self, now: Instant) -> Option<&Entry> {
        let awaited = self.by_id.values().filter(|sent| sent.probe.is_none());
        let overdue = awaited.filter(|sent| sent.clock.elapsed(now) >= sent.entry.time_limit);
        let oldest = overdue.min_by_key(|sent| (sent.at, sent.entry.id));
        oldest.map(|sent| &sent.entry)
    }

    /// When the oldest unanswered probe was sent.
    pub fn probed_at(&self) -> Option<Instant> {
        let probes = self.by_id.values().filter_map(|sent| sent.probe.as_ref());
        probes.map(|probe| probe.at).min()
    }

    pub fn has_only_probes(&self) -> bool {
        !self.by_id.is_empty() && self.by_id.values().all(|sent| sent.probe.is_some())
    }

    /// Takes back those that `is_taken` picks, in order, and closes their connections.
    pub fn withdraw(&mut self, is_taken: impl Fn(&Sent) -> bool) -> Vec<Entry> {
        let taken = self.by_id.extract_if(|_, sent| is_taken(sent));
        let mut entries: Vec<_> = taken.map(|(_, sent)| sent.entry).collect();
        entries.sort_unstable_by_key(|entry| entry.id);
        entries
    }
}
