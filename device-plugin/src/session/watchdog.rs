//! Measures how long a busy worker has made no progress.

use std::time::{Duration, Instant};

/// If the plugin itself is paused, as in a suspended virtual machine, the worker's pulses may be
/// waiting to be read. So a longer gap between two checks counts as only this much.
const MAX_STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watchdog {
    silence: Duration,
    /// `None` while no progress is expected.
    last_check: Option<Instant>,
    pub next_check: Option<Instant>,
}

impl Watchdog {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// Schedules a first check, since a worker that has hung sends nothing that would bring one on.
    pub fn start(&mut self, now: Instant) {
        self.next_check.get_or_insert(now + MAX_STEP);
    }

    /// Returns whether `timeout` has passed since the last reset.
    pub fn has_expired(&mut self, now: Instant, timeout: Duration) -> bool {
        let step = (self.last_check.replace(now)).map(|last| now.saturating_duration_since(last));
        self.silence += step.unwrap_or_default().min(MAX_STEP);
        self.next_check = Some(now + timeout.saturating_sub(self.silence).min(MAX_STEP));
        self.silence >= timeout
    }
}
