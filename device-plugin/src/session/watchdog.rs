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
}

impl Watchdog {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// Returns the time that has passed since the last reset.
    pub fn check(&mut self, now: Instant) -> Duration {
        let step = (self.last_check.replace(now)).map(|last| now.saturating_duration_since(last));
        self.silence += step.unwrap_or_default().min(MAX_STEP);
        self.silence
    }

    pub fn next_check(&self) -> Option<Instant> {
        Some(self.last_check? + MAX_STEP)
    }
}
