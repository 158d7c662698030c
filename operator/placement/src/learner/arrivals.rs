//! How often a model is asked for.

use crate::time::Time;

/// Demand comes in bursts within sessions within days, so no one time scale will do. These span a
/// minute to most of a day, and count equally.
const SCALES_SECONDS: [f64; 4] = [60.0, 600.0, 6_000.0, 60_000.0];

/// The arrivals so far, each fading on every scale.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrivals {
    pub last: Time,
    counts: [f64; SCALES_SECONDS.len()],
}

impl Arrivals {
    pub fn add(&mut self, at: Time) {
        self.counts = self.faded(at).map(|count| count + 1.0);
        self.last = self.last.max(at);
    }

    /// The jobs to expect each second.
    pub fn rate(&self, now: Time) -> f64 {
        let rates = self.faded(now).into_iter().zip(SCALES_SECONDS);
        rates.map(|(count, scale)| count / scale).sum::<f64>() / SCALES_SECONDS.len() as f64
    }

    fn faded(&self, now: Time) -> [f64; SCALES_SECONDS.len()] {
        let seconds = now.saturating_sub(self.last).as_secs_f64();
        std::array::from_fn(|scale| self.counts[scale] * (-seconds / SCALES_SECONDS[scale]).exp())
    }
}
