//! Time, as the planner counts it.

use std::cell::Cell;

/// The time since an epoch of the caller's choosing.
pub type Time = std::time::Duration;

/// How often to plan again while the plan depends on a running task's speed. A task that overruns
/// changes the answer, and no event says so.
const POLL_INTERVAL: Time = Time::from_secs(1);
/// A turn lasts this many times what getting ready took, so switching takes a fifth of the time.
const TURN_PER_SETUP: u32 = 4;
const LONGEST_TURN: Time = Time::from_mins(10);

/// Until when new work keeps a GPU that it was given at `joined`, and began to answer on at `ready`.
pub fn turn_end(joined: Time, ready: Option<Time>) -> Time {
    let ready = ready.unwrap_or(joined);
    ready + (ready.saturating_sub(joined) * TURN_PER_SETUP).min(LONGEST_TURN)
}

/// The time of one cycle. It remembers the earliest later time that was asked about.
pub struct Clock {
    pub now: Time,
    pub replan_at: Cell<Option<Time>>,
}

impl Clock {
    pub fn has_reached(&self, time: Time) -> bool {
        if time > self.now {
            (self.replan_at).update(|earlier| Some(earlier.map_or(time, |it| it.min(time))));
        }
        time <= self.now
    }

    pub fn replan_soon(&self) {
        self.has_reached(self.now + POLL_INTERVAL);
    }
}
