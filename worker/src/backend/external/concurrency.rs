//! How many requests a server is sent at once.

/// After a crash, this share of what was in flight is sent at once. The request that causes crashes
/// is alone after a few of them.
const SUSPECTS_PER_SENT: usize = 8;

pub struct ConcurrencyLimit {
    /// The runtime's concurrency, or less once memory has run out.
    ceiling: usize,
    is_shrunk: bool,
    /// What the server has lately taken without saying that it is busy.
    accepted: usize,
    answers_since_growth: usize,
    /// A lower limit that applies until the requests that a crash lost have been answered.
    after_crash: Option<usize>,
}

impl ConcurrencyLimit {
    pub fn new(concurrency: usize) -> Self {
        Self {
            ceiling: concurrency,
            is_shrunk: false,
            accepted: concurrency,
            answers_since_growth: 0,
            after_crash: None,
        }
    }

    pub fn get(&self) -> usize {
        (self.after_crash.unwrap_or(usize::MAX)).min(self.accepted.min(self.ceiling))
    }

    /// The ceiling, if a lack of memory has lowered it.
    pub fn shrunk(&self) -> Option<usize> {
        self.is_shrunk.then_some(self.ceiling)
    }

    /// The limit grows by one each time that as many requests as it allows have been answered.
    pub fn on_answer(&mut self) {
        self.answers_since_growth += 1;
        if self.answers_since_growth >= self.accepted {
            self.answers_since_growth = 0;
            self.accepted = self.ceiling.min(self.accepted + 1);
        }
    }

    /// The server turned a request away while it had `others`.
    pub fn on_busy(&mut self, others: usize) {
        (self.accepted, self.answers_since_growth) = (others.max(1), 0);
    }

    pub fn on_out_of_memory(&mut self, in_flight: usize) {
        (self.ceiling, self.is_shrunk) = ((in_flight / 2).max(1), true);
    }

    pub fn on_crash(&mut self, in_flight: usize) {
        self.after_crash = Some((in_flight / SUSPECTS_PER_SENT).max(1));
    }

    pub fn on_suspects_cleared(&mut self) {
        self.after_crash = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_grows_back_after_a_busy_reply_but_not_past_what_memory_allowed() {
        let mut limit = ConcurrencyLimit::new(16);
        limit.on_out_of_memory(9);
        limit.on_busy(2);
        let mut sizes = Vec::new();
        for _ in 0..10 {
            sizes.push(limit.get());
            limit.on_answer();
        }
        assert_eq!(sizes, [2, 2, 3, 3, 3, 4, 4, 4, 4, 4]);
        assert_eq!(limit.shrunk(), Some(4));
    }
}
