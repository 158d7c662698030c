//! Which of the GPUs that passed the filter a job gets: warm before cold.

use std::fmt;

use crate::{Gpu, Job, Worker};

/// What a GPU offers a job, best first. An empty GPU comes before one whose model would be evicted,
/// because that model's next job would pay for a load of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Warmth {
    Warm,
    EmptyWorker,
    NoWorker,
    OutdatedWorker,
    OtherModel,
    OtherNamespace,
}

impl Warmth {
    fn of(gpu: &Gpu, job: &Job) -> Self {
        match &gpu.worker {
            Worker::None => Self::NoWorker,
            Worker::Outdated | Worker::Stopping => Self::OutdatedWorker,
            Worker::Usable { namespace, .. } if *namespace != job.namespace => Self::OtherNamespace,
            Worker::Usable { resident, .. } if resident.contains(job.model) => Self::Warm,
            Worker::Usable { resident, .. } if resident.is_empty() => Self::EmptyWorker,
            Worker::Usable { .. } => Self::OtherModel,
        }
    }

    /// Whether the job runs in the worker that is already there.
    pub fn keeps_worker(self) -> bool {
        matches!(self, Self::Warm | Self::EmptyWorker | Self::OtherModel)
    }
}

impl fmt::Display for Warmth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warm => "its worker holds the model",
            Self::EmptyWorker => "its worker is idle and holds no model",
            Self::NoWorker => "it is empty",
            Self::OutdatedWorker => "its idle worker is out of date, and is replaced",
            Self::OtherModel => "its worker is idle and holds another model",
            Self::OtherNamespace => "its idle worker is another namespace's, and is replaced",
        })
    }
}

/// The best candidate's position, and why. A GPU on which the job has failed is the last resort.
pub fn choose<'a>(
    job: &Job,
    candidates: impl Iterator<Item = &'a Gpu<'a>>,
) -> Option<(usize, Warmth)> {
    candidates
        .enumerate()
        .map(|(position, gpu)| {
            let failures = job.failed_on.iter().filter(|&&name| name == gpu.name);
            (failures.count(), Warmth::of(gpu, job), position)
        })
        .min()
        .map(|(_, warmth, position)| (position, warmth))
}
