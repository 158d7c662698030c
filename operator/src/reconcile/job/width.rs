//! Stores the number of GPUs that the planner chooses for the workers of a job that does not say.
//!
//! The number changes only while the job has no answer, so a job that has begun keeps it.

use warmset_core::Placeholder;
use warmset_crds::{InferenceJob, InferenceTask};

use super::demand::Demand;
use super::draft::Draft;
use super::routing;
use super::state::{End, Ended, JobState};
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::reconcile::view::View;

pub const GPUS_PER_WORKER_CHOSEN: &str = "GpusPerWorkerChosen";

/// As [`Job::may_resize`](warmset_placement::Job::may_resize).
pub fn may_resize(view: View, demand: &Demand) -> bool {
    let job = &demand.job.object;
    let splits_models = || {
        let name = (job.runtime()).or_else(|| routing::default_runtime(view, demand.job).ok())?;
        let runtime = &view.cache.runtimes.get(("", name))?.spec.runtime;
        Some(runtime.takes(Placeholder::Gpus))
    };
    demand.is_untouched && job.spec.gpus_per_worker.is_none() && splits_models() == Some(true)
}

/// A job that is on the built-in engine goes to the default runtime in the same write.
pub fn resize(view: View, cached: &CachedJob, gpus: usize) -> Option<Write> {
    let (job, gpus) = (&cached.object, u32::try_from(gpus).ok()?);
    let mut draft = Draft::new(job, view.clock.now);
    let why = match gpus {
        1 => "the model fits one GPU".to_owned(),
        _ => format!("the model needs {gpus} GPUs"),
    };
    if job.runtime().is_none() {
        let runtime = routing::default_runtime(view, cached).ok()?;
        routing::send(view, &mut draft, runtime, &why);
    } else {
        draft.unplace(GPUS_PER_WORKER_CHOSEN, &why);
        draft.announce(false, GPUS_PER_WORKER_CHOSEN, &why);
    }
    draft.status.model.get_or_insert_default().gpus_per_worker = (gpus > 1).then_some(gpus);
    draft.finish()
}

/// Why the task's number of GPUs was a wrong guess, if it was. The planner guesses from the job's
/// `gpuMemory` until a worker has read the model's heads.
pub fn wrong_guess(job: &JobState, ended: &Ended) -> Option<String> {
    let gpus = ended.task.spec.profile.gpus?;
    let heads = ended.report.footprint?.heads?;
    let may_change = job.cached.object.spec.gpus_per_worker.is_none() && !job.has_results();
    (may_change && matches!(ended.end, End::Failed(_)) && !heads.split_across(gpus)).then(|| {
        format!(
            "the model's {} attention heads and {} KV heads cannot be split across {gpus} GPUs, so \
             the number is chosen again",
            heads.query, heads.key_value
        )
    })
}

/// Has the planner choose again. If no other number fits, the job must not go on with this one.
pub fn forget(draft: &mut Draft, why: &str) {
    draft.status.model.get_or_insert_default().gpus_per_worker = None;
    draft.unplace(GPUS_PER_WORKER_CHOSEN, why);
    draft.announce(false, GPUS_PER_WORKER_CHOSEN, why);
}

/// Whether the task was made for a number of GPUs that its job has given up since.
pub fn is_outdated(job: &InferenceJob, task: &InferenceTask) -> bool {
    task.spec.profile.gpus.unwrap_or(1) != job.gpus_per_worker()
}
