//! The time of one cycle, and when the next is due.

use std::cell::Cell;

use jiff::Timestamp;

/// Every deadline is checked through the clock, so the operator can sleep until the earliest.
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

    /// Whether `time` has come. If it has not, another cycle runs when it does.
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
