//! Timings of one thing, taken many times.

use std::time::Duration;

#[derive(Default)]
pub struct Sample(Vec<Duration>);

impl Sample {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time);
    }

    /// The least time that `percent` of the timings are within, in milliseconds.
    pub fn percentile_ms(&self, percent: usize) -> f64 {
        let mut times = self.0.clone();
        times.sort_unstable();
        let rank = (times.len() * percent).div_ceil(100);
        let time = times.get(rank.saturating_sub(1));
        time.map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_timings_and_never_rounds_down() {
        let sample = Sample([3, 1, 7, 5, 100].map(Duration::from_secs).into());
        let found = [0, 50, 80, 81, 100].map(|percent| sample.percentile_ms(percent));
        assert_eq!(format!("{found:.0?}"), "[1000, 5000, 7000, 100000, 100000]");
    }
}
