//! The jobs to replay.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub models: Vec<String>,
    /// In order of arrival.
    pub requests: Vec<Request>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub arrival: Time,
    /// An index into the trace's models.
    pub model: usize,
    /// How long all of it takes on one GPU of speed 1.
    pub run: Time,
    /// With none, it is one task.
    pub batch: Option<BatchSize>,
}

/// Neither number may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchSize {
    pub requests: u64,
    pub parallelism: usize,
}

/// Traffic in sessions: someone picks a model, a few of which are far more popular than the rest,
/// and sends it jobs with pauses between them.
#[derive(Clone, Copy, Debug)]
pub struct Synthetic {
    pub jobs: usize,
    pub models: usize,
    pub mean_run_seconds: f64,
    /// How many GPUs the runs alone would keep busy.
    pub busy_gpus: f64,
    pub seed: u64,
}

const MEAN_SESSION_JOBS: f64 = 8.0;
const MEAN_PAUSE_RUNS: f64 = 2.0;

impl Synthetic {
    pub fn generate(&self) -> Trace {
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        let mut uniform = || generator.random::<f64>();
        let exponential = |mean: f64, uniform: f64| -mean * (1.0 - uniform).ln();

        // Zipf's law: the model of rank n has 1/n of the first one's sessions.
        let mut total = 0.0;
        let models: Vec<_> = (1..=self.models)
            .map(|rank| {
                total += 1.0 / rank as f64;
                (total, self.mean_run_seconds * (0.5 + uniform()))
            })
            .collect();

        let session_gap = MEAN_SESSION_JOBS * self.mean_run_seconds / self.busy_gpus;
        let mut requests = Vec::with_capacity(self.jobs);
        let mut session_start = 0.0;
        while requests.len() < self.jobs {
            let ticket = uniform() * total;
            let model = models.partition_point(|&(passed, _)| passed < ticket);
            let mut arrival = session_start;
            loop {
                let run = models[model].1 * (0.6 + exponential(0.4, uniform()));
                requests.push(Request {
                    arrival: Time::from_secs_f64(arrival),
                    model,
                    run: Time::from_secs_f64(run),
                    batch: None,
                });
                arrival += exponential(MEAN_PAUSE_RUNS * self.mean_run_seconds, uniform());
                if uniform() < 1.0 / MEAN_SESSION_JOBS {
                    break;
                }
            }
            session_start += exponential(session_gap, uniform());
        }
        requests.sort_by_key(|request| request.arrival);
        requests.truncate(self.jobs);
        Trace {
            models: (1..=self.models).map(|n| format!("model-{n}")).collect(),
            requests,
        }
    }
}
