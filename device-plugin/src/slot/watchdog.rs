//! Tells when a worker has made no progress for too long.

use std::time::{Duration, Instant};

/// If the plugin itself stands still, as in a paused virtual machine, the worker's pulses may be
/// waiting to be read. So a longer gap between two looks counts as this much.
const LONGEST_STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watchdog {
    silence: Duration,
    /// `None` while the worker owes no progress.
    last_look: Option<Instant>,
}

impl Watchdog {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// For how long the worker has owed progress and made none.
    pub fn silence(&mut self, now: Instant) -> Duration {
        let step = (self.last_look.replace(now)).map(|last| now.saturating_duration_since(last));
        self.silence += step.unwrap_or_default().min(LONGEST_STEP);
        self.silence
    }
}
