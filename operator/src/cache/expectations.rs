//! The writes that the watches have not shown yet.
//!
//! An object has at most one such write. Until its watch shows a change, the cached object is known to be out
//! of date and nothing more is written to it. A task that is being created is its GPU's reservation.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::executor::write::{Outcome, Target, Write};

/// How long to wait for a watch to show a write. It never does if the object came and went while
/// the watch was reconnecting.
const CONFIRMATION_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
const FIRST_RETRY: SignedDuration = SignedDuration::from_millis(250);
const MAX_RETRY_DOUBLINGS: u32 = 7;
/// How long a failure is remembered after its retry fell due.
const FAILURE_MEMORY: SignedDuration = SignedDuration::from_secs(60);

struct Entry {
    write: Arc<Write>,
    /// The outcome, and when the object may be written again. `None` while the write is in flight.
    finished: Option<(Outcome, Timestamp)>,
    /// The watch was quicker than the reply.
    seen: bool,
    failures: u32,
}

impl Entry {
    fn blocks(&self, now: Timestamp) -> bool {
        self.finished.as_ref().is_none_or(|&(_, until)| now < until)
    }

    fn refusal(&self) -> Option<&str> {
        match &self.finished {
            Some((Outcome::Refused(message), _)) => Some(message),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Expectations(HashMap<Target, Entry>);

impl Expectations {
    pub fn begin(&mut self, write: Arc<Write>) {
        let target = write.target();
        let entry = Entry {
            failures: self.0.get(&target).map_or(0, |entry| entry.failures),
            write,
            finished: None,
            seen: false,
        };
        self.0.insert(target, entry);
    }

    pub fn finish(&mut self, target: &Target, outcome: Outcome, now: Timestamp) {
        let Some(entry) = self.0.get_mut(target) else {
            return;
        };
        if entry.seen {
            self.0.remove(target);
            return;
        }
        let wait = match outcome {
            Outcome::Written | Outcome::Stale => CONFIRMATION_TIMEOUT,
            Outcome::Refused(_) | Outcome::Unknown(_) => {
                entry.failures = (entry.failures + 1).min(MAX_RETRY_DOUBLINGS + 1);
                FIRST_RETRY * (1 << (entry.failures - 1))
            }
        };
        entry.finished = Some((outcome, now + wait));
    }

    /// Notes that a watch has shown a change to the object.
    pub fn confirm(&mut self, target: &Target) {
        match self.0.get_mut(target) {
            Some(entry) if entry.finished.is_none() => entry.seen = true,
            _ => drop(self.0.remove(target)),
        }
    }

    /// Whether a deletion may have been made, though no watch has shown it.
    pub fn is_deleting_pod(&self, target: &Target) -> bool {
        (self.0.get(target)).is_some_and(|entry| {
            matches!(*entry.write, Write::DeletePod(_)) && entry.refusal().is_none()
        })
    }

    /// Whether a write to the object must wait.
    pub fn blocks(&self, target: &Target, now: Timestamp) -> bool {
        self.0.get(target).is_some_and(|entry| entry.blocks(now))
    }

    /// Whether the object may differ from what its watch has shown.
    pub fn is_unsettled(&self, target: &Target, now: Timestamp) -> bool {
        (self.0.get(target)).is_some_and(|entry| entry.blocks(now) && entry.refusal().is_none())
    }

    /// Why the API server refused the last write to the object, if it did.
    pub fn refusal(&self, target: &Target) -> Option<&str> {
        self.0.get(target)?.refusal()
    }

    /// Each write that blocks its object, with the API server's message if it was refused.
    pub fn blocking(&self, now: Timestamp) -> impl Iterator<Item = (&Write, Option<&str>)> {
        (self.0.values().filter(move |entry| entry.blocks(now)))
            .map(|entry| (&*entry.write, entry.refusal()))
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.0.retain(|_, entry| entry.blocks(now - FAILURE_MEMORY));
    }

    /// How many writes have had no answer yet.
    pub fn unanswered(&self) -> usize {
        self.0.values().filter(|e| e.finished.is_none()).count()
    }

    /// When each answered write stops blocking its object.
    pub fn expiries(&self) -> impl Iterator<Item = Timestamp> {
        (self.0.values()).filter_map(|entry| Some(entry.finished.as_ref()?.1))
    }
}
