//! What a replay shows.

use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replay {
    /// For each request: from its arrival until it began to run, a start and a load included.
    pub waits: Vec<Time>,
    /// For each request: from its arrival until it finished.
    pub totals: Vec<Time>,
    /// How many requests had to load their model before they began.
    pub cold_starts: usize,
    /// Each GPU's are in order of time.
    pub spans: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub gpu: usize,
    pub model: usize,
    pub activity: Activity,
    pub from: Time,
    pub until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A load for a job, with its worker's start if it needed one.
    Load,
    Prefetch,
    Run,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub mean_wait_seconds: f64,
    pub p99_wait_seconds: f64,
    /// From arrival to finish. On a mixed fleet this, and not the wait, is what `Fastest` lowers.
    pub mean_total_seconds: f64,
    /// The share of jobs that had to load their model.
    pub cold_share: f64,
    pub prefetches: usize,
}

impl Replay {
    pub fn summary(&self) -> Summary {
        let mut waits: Vec<_> = self.waits.iter().map(Time::as_secs_f64).collect();
        waits.sort_by(f64::total_cmp);
        let jobs = waits.len().max(1) as f64;
        let prefetches = (self.spans.iter()).filter(|it| it.activity == Activity::Prefetch);
        let p99 = (waits.len() * 99).div_ceil(100).saturating_sub(1);
        Summary {
            mean_wait_seconds: waits.iter().sum::<f64>() / jobs,
            p99_wait_seconds: waits.get(p99).copied().unwrap_or_default(),
            mean_total_seconds: self.totals.iter().map(Time::as_secs_f64).sum::<f64>() / jobs,
            cold_share: self.cold_starts as f64 / jobs,
            prefetches: prefetches.count(),
        }
    }
}
