//! The time, as the plugin's state machines are told it.

use std::time::Instant;

use jiff::Timestamp;

/// One moment on both clocks. Anything that must outlast the process uses calendar time.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub time: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self {
            instant: Instant::now(),
            time: Timestamp::now(),
        }
    }

    /// When the calendar will show `time`, unless that is in the past.
    pub fn instant_of(self, time: Timestamp) -> Option<Instant> {
        (self.instant).checked_add(time.duration_since(self.time).try_into().ok()?)
    }
}
