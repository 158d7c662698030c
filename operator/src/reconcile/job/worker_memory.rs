//! Gives a job larger workers when its model does not fit the default memory.
//!
//! The worker that refuses the model says what limit would do. The job's status keeps the new size,
//! and the job's profile follows from that. Each raise is to more than the worker had, so they end.

use warmset_core::{Failure, Size};

use super::draft::Draft;
use super::runtime_memory::Sizer;
use super::state::{Ended, JobState};
use crate::meta::id;
use crate::pod::resources;
use crate::reconcile::view::View;
use crate::reconcile::worker::size;

const RAISED: &str = "WorkerMemoryRaised";
/// A raised size is a multiple of this, so that similar models share workers.
const STEP_BYTES: u64 = 256 << 20;
/// The worker reports the need of the shortest context. One more byte for this many allows a longer one.
const BYTES_PER_SPARE_BYTE: u64 = 4;

pub enum Verdict {
    /// The job's next worker is larger, as this message says.
    Raised(String),
    /// No worker can be large enough. This is the failure, with the cause added.
    Impossible(Failure),
}

/// `None` unless the task failed for lack of memory that its job leaves to Warmset.
pub fn raise(view: View, draft: &mut Draft, ended: &Ended, failure: &Failure) -> Option<Verdict> {
    let (spec, needed_bytes) = (&ended.task.spec, ended.report.needed_memory_bytes?);
    let runtime = spec.work.runtime.as_ref().map(|runtime| &runtime.spec);
    let had_bytes = resources::memory_bytes(view.template.resources(), runtime, spec.profile.size);
    if spec.profile.size.memory_bytes.is_some() || needed_bytes <= had_bytes {
        return None;
    }

    let ceiling = size::memory_ceiling(view, draft.job);
    let [needed, allowed, largest] = [needed_bytes, ceiling.allowed, ceiling.largest].map(Size);
    let impossible = |cause: String| {
        let message = format!(
            "a worker needs {needed} of memory, and {cause}: {}",
            failure.message
        );
        Some(Verdict::Impossible(Failure::new(
            failure.reason.clone(),
            message,
        )))
    };
    if needed_bytes > ceiling.allowed {
        let namespace = id(ended.task).0;
        return impossible(format!(
            "a LimitRange or ResourceQuota in {namespace} allows {allowed}"
        ));
    } else if needed_bytes > ceiling.largest {
        return impossible(format!(
            "the largest node that the job may use has {largest}"
        ));
    }

    let ample_bytes =
        (needed_bytes + needed_bytes / BYTES_PER_SPARE_BYTE).next_multiple_of(STEP_BYTES);
    let sizer = Sizer::new(view);
    let estimate = sizer.bytes(draft.job, &draft.status);
    let available = sizer.available_bytes(draft.job, &draft.status);
    let bytes = ample_bytes
        .max(estimate.unwrap_or(0))
        .min(available.unwrap_or(0))
        .min(ceiling.allowed)
        .max(needed_bytes);
    let raised = &mut draft
        .status
        .model
        .get_or_insert_default()
        .worker_memory_bytes;
    let bytes = *raised.insert(bytes.max(raised.unwrap_or(0)));
    Some(Verdict::Raised(format!(
        "the model does not fit a worker with {} of memory, so the next has {}; to skip this \
         attempt, set spec.resources.memory",
        Size(had_bytes),
        Size(bytes)
    )))
}

/// With no other task running, the job is pending again.
pub fn announce(job: &JobState, draft: &mut Draft, message: &str) {
    if job.live.is_empty() {
        draft.unplace(RAISED, message);
    }
    draft.announce(false, RAISED, message);
}
