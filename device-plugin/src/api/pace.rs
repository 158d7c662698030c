//! Limits how often one object is written, and backs off when a write fails.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(10))
    .without_max_times();

#[derive(Default)]
pub struct Pace {
    /// The earliest time of the next write.
    pub not_before: Option<Instant>,
    backoff: Option<ExponentialBackoff>,
}

impl Pace {
    pub fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|time| now >= time)
    }

    /// Lets the next write go at once.
    pub fn hurry(&mut self) {
        self.not_before = None;
    }

    pub fn succeeded(&mut self) {
        self.backoff = None;
    }

    pub fn failed(&mut self, now: Instant) {
        let backoff = self.backoff.get_or_insert_with(|| BACKOFF.build());
        self.not_before = backoff.next().map(|wait| now + wait);
    }
}
