//! The time of one decision, and when the next falls due.

use std::cell::Cell;

use jiff::Timestamp;

/// Every wait is asked about here, so the operator can sleep until the first of them ends.
pub struct Clock {
    pub now: Timestamp,
    alarm: Cell<Timestamp>,
}

impl Clock {
    pub fn new(now: Timestamp) -> Self {
        Self {
            now,
            alarm: Cell::new(Timestamp::MAX),
        }
    }

    /// If not, the operator decides again then.
    pub fn has_reached(&self, time: Timestamp) -> bool {
        self.wake_at(time);
        time <= self.now
    }

    pub fn wake_at(&self, time: Timestamp) {
        if time > self.now {
            self.alarm.set(self.alarm.get().min(time));
        }
    }

    pub fn alarm(&self) -> Timestamp {
        self.alarm.get()
    }
}
