//! The time that counts against a request's limit, which leaves out the server's own queue.
//!
//! A server does not say when it begins a request, but it begins them in the order of their arrival.
//! So the timer restarts whenever another request ends, until none can be left ahead of this one.

use std::time::{Duration, Instant};

pub struct Timer {
    since: Instant,
    /// The most requests that may still be ahead of it in the server's queue.
    ahead: usize,
}

impl Timer {
    /// Requests that are sent together arrive in any order, so all the others may be ahead.
    pub fn start(now: Instant, most_in_flight: usize) -> Self {
        Self {
            since: now,
            ahead: most_in_flight - 1,
        }
    }

    pub fn elapsed(&self, now: Instant) -> Duration {
        now - self.since
    }

    /// Another request has left the server. Only an answer proves that it had a place in the queue.
    pub fn note_departure(&mut self, now: Instant, was_answered: bool) {
        if self.ahead > 0 {
            self.since = now;
            self.ahead -= usize::from(was_answered);
        }
    }

    /// A request that arrived after this one has been answered.
    pub fn note_overtaken(&mut self, now: Instant) {
        self.note_departure(now, true);
        self.ahead = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_runs_without_a_restart_once_nothing_can_be_ahead() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timer = Timer::start(start, 3);
        for (second, was_answered) in [(1, true), (2, false), (3, true), (4, true)] {
            timer.note_departure(at(second), was_answered);
        }
        assert_eq!(timer.elapsed(at(10)).as_secs(), 7);

        let mut timer = Timer::start(start, 256);
        timer.note_overtaken(at(1));
        timer.note_departure(at(2), true);
        assert_eq!(timer.elapsed(at(10)).as_secs(), 9);
    }
}
