//! How many GPUs each worker has, for a job that does not say.
//!
//! It is the fewest that some node or pool could hold the model on. A job keeps its number for as
//! long as that could still be held, so a busy cluster changes nothing.

use warmset_core::Footprint;
use warmset_core::limits::MAX_GPUS_PER_WORKER;

use super::state::Cycle;
use crate::filter::Need;
use crate::plan::{Cause, Outcome};
use crate::snapshot::Job;

impl<'a> Cycle<'a> {
    /// The change, if any, to a job whose model fits none of the GPUs that it may use.
    ///
    /// An earlier job's measurement is believed. Measuring again would take a worker with one GPU,
    /// which might replace the very worker that holds the model.
    pub fn resize(&mut self, job: &'a Job<'a>) -> Option<Outcome<'a>> {
        let learner = self.fleet.learner;
        let share = learner.footprint(job).filter(|_| job.may_resize)?;
        let splits = counts(job, learner.whole_footprint(job)).contains(&job.gpu_count());
        let feasible = self.feasible.of(self.snapshot, job);
        if splits && (feasible.fitting(self.snapshot, Some(&share)) > 0 || self.could_hold(job)) {
            return None;
        }
        // A fallback that needs no more GPUs goes first, even if it has to wait for them.
        let mut variants = job.variants.iter().map(|(variant, _)| variant);
        if splits && variants.clone().any(|variant| self.could_hold(variant)) {
            return None;
        }
        if let Some(gpus) = self.fewest(job) {
            return Some(Outcome::Resize(gpus));
        }
        let other = variants.find(|it| !it.is_cooling_down && self.fewest(it).is_some())?;
        (other.model != job.model).then_some(Outcome::Switch(other.model, Cause::TooLarge))
    }

    /// What the job needs, if no node or pool could hold it and more GPUs would.
    pub fn unmet_need(&mut self, job: &Job<'a>) -> Option<Need> {
        let whole = self.fleet.learner.whole_footprint(job);
        let counts = counts(job, whole);
        if counts == [1] {
            return None;
        }
        let capacity = self.capacities.of(self.snapshot, job);
        let is_held = counts.iter().any(|&gpus| capacity.holds(whole, gpus));
        capacity.need(whole, &counts).filter(|_| !is_held)
    }

    fn could_hold(&mut self, job: &Job<'a>) -> bool {
        let whole = self.fleet.learner.whole_footprint(job);
        (self.capacities.of(self.snapshot, job)).holds(whole, job.gpu_count())
    }

    fn fewest(&mut self, job: &Job<'a>) -> Option<usize> {
        let whole = self.fleet.learner.whole_footprint(job);
        let capacity = self.capacities.of(self.snapshot, job);
        (counts(job, whole).into_iter()).find(|&gpus| capacity.holds(whole, gpus))
    }
}

/// The numbers of GPUs that the job's workers could have, the fewest first.
fn counts(job: &Job, whole: Option<Footprint>) -> Vec<usize> {
    match whole.filter(|_| job.may_resize) {
        None => vec![job.gpu_count()],
        // Only the job's gpuMemory is known. Nearly every model's heads divide by these.
        Some(stated) if stated.weight_bytes == 0 && stated.heads.is_none() => {
            (0..=MAX_GPUS_PER_WORKER.ilog2()).map(|n| 1 << n).collect()
        }
        Some(measured) => measured.gpu_counts().map(|gpus| gpus as usize).collect(),
    }
}
