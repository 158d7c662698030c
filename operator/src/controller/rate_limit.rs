//! Limits the share of the time that cycles take.
//!
//! A cycle reads every object. If one ran after each change, the cost would grow with the square of
//! the cluster's size. So each cycle spends credit, and when the credit is used up, changes collect
//! and share a cycle. A small or quiet cluster never uses it up, and never waits.

use std::time::Duration;

use tokio::time::Instant;

/// In the long run, deciding takes one part in this many of the time.
const PARTS: u32 = 8;
/// The time over which unspent credit is saved up.
const SAVING: Duration = Duration::from_secs(2);

pub struct RateLimit {
    /// When the decisions so far will have been paid for.
    paid_at: Instant,
    next: Instant,
}

impl RateLimit {
    pub fn new(now: Instant) -> Self {
        Self {
            paid_at: now,
            next: now,
        }
    }

    pub fn spend(&mut self, started: Instant, cost: Duration) {
        self.paid_at = self.paid_at.max(started) + cost * PARTS;
        self.next = started + (self.paid_at - started).saturating_sub(SAVING);
    }

    /// The earliest time for the next decision.
    pub fn next(&self) -> Instant {
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_does_not_wait_and_a_flood_takes_its_share() {
        let (start, cost) = (Instant::now(), Duration::from_millis(25));
        let (mut rate_limit, mut now) = (RateLimit::new(start), start);
        for decisions in 1..=1000 {
            rate_limit.spend(now, cost);
            now = rate_limit.next().max(now + cost);
            if decisions == 10 {
                assert_eq!(now - start, cost * decisions);
            }
        }
        assert_eq!(now - start + SAVING, cost * 1000 * PARTS);
    }
}
