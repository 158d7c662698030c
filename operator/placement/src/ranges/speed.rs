//! How fast one worker answers one job's requests.

/// A measurement counts half after this long, or after one request's time if that is longer.
const HALF_LIFE_SECONDS: f64 = 5.0;
/// A range may seem to take no time, when it shared the engine with the one before it.
const LEAST_SECONDS: f64 = 0.01;
/// A speed is trusted for this many times the requests that it was measured on.
const MAX_GROWTH: f64 = 16.0;
/// The next range is fed in while the slowest answers of this one finish. It must outlast them.
const BATCHES_PER_RANGE: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    requests: f64,
    seconds: f64,
    concurrency: f64,
}

impl Speed {
    /// From the time between two commits, in which the engine held up to `concurrency` requests at once.
    pub fn measured(requests: u64, seconds: f64, concurrency: u64) -> Option<Self> {
        (requests > 0).then_some(Self {
            requests: requests as f64,
            seconds: seconds.max(LEAST_SECONDS),
            concurrency: concurrency.max(1) as f64,
        })
    }

    #[must_use]
    pub fn followed_by(self, latest: Self) -> Self {
        let half_life_seconds = HALF_LIFE_SECONDS.max(self.latency_seconds());
        let weight = (-latest.seconds / half_life_seconds).exp2();
        Self {
            requests: self.requests * weight + latest.requests,
            seconds: self.seconds * weight + latest.seconds,
            concurrency: latest.concurrency.max(self.concurrency * weight),
        }
    }

    pub fn per_second(self) -> f64 {
        self.requests / self.seconds
    }

    /// How long one request takes, among all the others in the engine.
    pub(super) fn latency_seconds(self) -> f64 {
        self.concurrency / self.per_second()
    }

    /// The requests that take about `seconds`, or more if fewer would leave the engine half empty.
    pub(super) fn requests_for(self, seconds: f64) -> f64 {
        let by_time = (self.per_second() * seconds).max(self.concurrency * BATCHES_PER_RANGE);
        by_time.min(self.requests * MAX_GROWTH)
    }
}
