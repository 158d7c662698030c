//! Stores the number of GPUs that the planner chooses for the workers of a job that does not say.
//!
//! The number changes only while the job has no answer and no task, so a job that has begun keeps it.

use warmset_core::Placeholder;

use super::demand::Demand;
use super::draft::Draft;
use super::routing;
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::reconcile::view::View;

const GPUS_PER_WORKER_CHOSEN: &str = "GpusPerWorkerChosen";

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
        routing::send(&mut draft, runtime, &why);
    } else {
        draft.unplace(GPUS_PER_WORKER_CHOSEN, &why);
        draft.announce(false, GPUS_PER_WORKER_CHOSEN, &why);
    }
    draft.status.model.get_or_insert_default().gpus_per_worker = (gpus > 1).then_some(gpus);
    draft.finish()
}
