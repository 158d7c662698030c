//! Which GPUs a job's model fits.

use warmset_core::Footprint;

use crate::filter::Feasible;
use crate::fleet::Fleet;
use crate::plan::Warmth;
use crate::snapshot::Job;

/// Which of its feasible GPUs a job's model fits, idle or not.
#[derive(Default)]
pub struct Fit {
    /// `None` if nothing proves that the model fits them.
    pub footprint: Option<Footprint>,
    /// They are this many, from the first.
    pub fitting: usize,
    /// Whether they are all too small, so that its runtime has to offload.
    pub offloads: bool,
    /// Those that it passes over because its model ran out of memory there, and the rest. If it
    /// fits no other, it passes over none.
    pub avoided: Vec<usize>,
    others: Vec<usize>,
}

impl Fit {
    /// The GPUs that the job may have, less the first `skipped` of the feasible ones if that is cheap.
    pub fn gpus<'f>(&'f self, feasible: &'f [usize], skipped: usize) -> &'f [usize] {
        if self.avoided.is_empty() {
            &feasible[skipped.min(self.fitting)..self.fitting]
        } else {
            &self.others
        }
    }

    /// Whether these GPUs are a last resort that the job would not need if it could have `all`.
    pub fn is_worse_than(&self, all: &Self, feasible: &[usize]) -> bool {
        (self.footprint.is_none() && all.footprint.is_some())
            || (self.gpus(feasible, 0).first()).is_some_and(|gpu| all.avoided.contains(gpu))
    }
}

/// Also returns the GPU that the job should take though it is too small, if there is one.
pub fn fit(fleet: &Fleet, job: &Job, feasible: &Feasible) -> (Fit, Option<usize>) {
    let (snapshot, gpus) = (fleet.snapshot, &feasible.gpus);
    let known = fleet.learner.known(job.namespace, job.model);
    let mut footprint = job.sized(known);
    let mut fitting = feasible.fitting(snapshot, footprint.as_ref());
    // If an earlier job's measurement rules out every GPU, a worker measures the model again.
    if fitting == 0 && job.has_inherited_footprint(known) {
        (footprint, fitting) = (None, gpus.len());
    }
    let usable = (feasible.usable_by_offloading(snapshot, job, footprint.as_ref())).max(fitting);
    let offloading_gpu = offloading_gpu(fleet, job, &gpus[..usable], fitting);
    let offloads = fitting == 0 && usable > 0;
    // For a job that can only offload, too small a GPU is no reason to wait.
    if offloads {
        (footprint, fitting) = (None, usable);
    }
    let (mut avoided, mut others) = (Vec::new(), Vec::new());
    if !job.oom_on.is_empty() {
        let had_oom = |&gpu: &usize| job.oom_on.contains(&snapshot.gpus[gpu].name);
        (avoided, others) = gpus[..fitting].iter().copied().partition(had_oom);
        avoided.retain(|_| !others.is_empty());
    }
    (
        Fit {
            footprint,
            fitting,
            offloads,
            avoided,
            others,
        },
        offloading_gpu,
    )
}

/// For a job that can offload, and for which none of the first `fitting` of `gpus` is idle or warm:
/// the best of the rest that is idle. They are in order of size, the largest first.
fn offloading_gpu(fleet: &Fleet, job: &Job, gpus: &[usize], fitting: usize) -> Option<usize> {
    let (large, small) = gpus.split_at(fitting);
    let is_idle = |gpu: &usize| fleet.slots[*gpu].is_idle_for(job);
    let is_warm = |gpu: &usize| fleet.slots[*gpu].warmth(job) == Warmth::Warm;
    if small.is_empty()
        || job.gpu_count() > 1
        || large.iter().any(|gpu| is_idle(gpu) || is_warm(gpu))
    {
        return None;
    }
    (small.iter().copied().filter(is_idle)).min_by_key(|gpu| {
        let slot = &fleet.slots[*gpu];
        (job.failures_on(slot.gpu), !is_warm(gpu), slot.width())
    })
}
