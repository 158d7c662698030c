//! Finds a request that crashes or hangs its worker, so that it costs one error line.
//!
//! The unanswered requests of a task whose worker crashed become suspects, and run again in smaller
//! and smaller groups. One that crashes two workers while it runs alone is rejected. Every crash
//! narrows the search, so the search ends, and it spends no retry.
//!
//! A stalled volume or a faulty GPU hangs every request. So a request that hangs a worker alone is
//! deferred, and gets its second try only once another has been answered or no other is left.

use warmset_core::{Failure, Range, Reason, Report};
use warmset_crds::{InferenceJob, InferenceJobStatus, InferenceTask, Isolation, Suspect};

use super::fallback;
use crate::reconcile::view::View;

/// A crash costs a pod's start and a model's load, and a group that passes costs only a task.
const GROUPS: u64 = 8;
/// A single crash may have another cause.
const CRASHES_TO_REJECT: u32 = 2;
/// After this many rejections with no answer in between, the requests are unlikely to be the cause.
const MAX_REJECTED_IN_A_ROW: u32 = 32;
/// The same for a job that has never had an answer.
const MAX_REJECTED_WITH_NO_ANSWER: u32 = 4;
/// When this many requests are deferred, the requests are unlikely to be the cause of the hangs.
const MAX_DEFERRED: usize = 6;

pub fn suspects(job: &InferenceJob) -> &[Suspect] {
    let isolation = job.status.as_ref().and_then(|it| it.isolation.as_ref());
    isolation.map_or(&[], |isolation| &isolation.suspects)
}

/// The requests that have hung a worker, and that wait until others have run.
pub fn deferred(job: &InferenceJob) -> impl Iterator<Item = Range> {
    let deferred = suspects(job).iter().filter(|it| it.deferred);
    deferred.map(|it| it.range)
}

pub fn is_crash(reason: &Reason) -> bool {
    matches!(
        reason,
        Reason::WorkerCrashed | Reason::WorkerHung | Reason::HostOutOfMemory
    )
}

/// Whether one of the task's requests may be why it failed.
pub fn may_blame_request(
    view: View,
    job: &InferenceJob,
    task: &InferenceTask,
    report: &Report,
    reason: &Reason,
) -> bool {
    let status = job.status.as_ref();
    let has_answers = status.is_some_and(|status| status.requests.completed > 0);
    let rejected = status.and_then(|it| Some(it.isolation.as_ref()?.rejected_in_a_row));
    let most_rejected = if has_answers {
        MAX_REJECTED_IN_A_ROW
    } else {
        MAX_REJECTED_WITH_NO_ANSWER
    };
    // A job that has no answer yet tries its smaller variants first, which a rejection would rule out.
    let has_fallback = report.requests.done() == 0
        && status.is_none_or(|status| status.requests.done() == 0)
        && fallback::can_fall_back(view, job, reason);
    // An external runtime's worker reports this only when a single request does not fit. If other
    // requests have been answered, the model itself fits.
    let is_too_large =
        *reason == Reason::CudaOutOfMemory && task.spec.work.runtime.is_some() && has_answers;
    (is_crash(reason) || is_too_large)
        && report.load_seconds.is_some()
        && task.spec.work.rejection.is_none()
        && rejected.unwrap_or(0) < most_rejected
        && deferred(job).count() < MAX_DEFERRED
        && !has_fallback
}

/// Marks the `unanswered` requests of a task that crashed as suspects. `was_alone` means that the task
/// was isolated and had one request. Returns that request's error if this crash rejects it.
pub fn note_crash(
    status: &mut InferenceJobStatus,
    unanswered: Range,
    was_alone: bool,
    reason: &Reason,
) -> Option<Failure> {
    let isolation = status.isolation.get_or_insert_default();
    let suspects = &mut isolation.suspects;
    let earlier = suspects.extract_if(.., |it| it.range == unanswered).last();
    let crashes = earlier.map_or(0, |it| it.crashes) + u32::from(was_alone);
    let suspect = Suspect {
        range: unanswered,
        crashes,
        deferred: was_alone && *reason == Reason::WorkerHung && crashes < CRASHES_TO_REJECT,
        reason: reason.clone(),
    };
    let error = error_of(&suspect);
    suspects.push(suspect);
    // The earliest suspects run first and the narrowest set the group size, so those are kept.
    suspects.sort_by_key(|it| (it.range.end, it.range.len()));
    suspects.truncate(Isolation::MAX_SUSPECTS);
    isolation.rejected_in_a_row += u32::from(error.is_some());
    error
}

/// An answer shows that workers are healthy, so deferred requests get their second try.
pub fn note_answer(status: &mut InferenceJobStatus) {
    if let Some(isolation) = &mut status.isolation {
        isolation.rejected_in_a_row = 0;
        for suspect in &mut isolation.suspects {
            suspect.deferred = false;
        }
    }
}

/// Forgets the suspects whose requests all have an answer or an error.
pub fn forget_done(isolation: &mut Option<Isolation>, is_done: impl Fn(Range) -> bool) {
    if let Some(isolation) = isolation {
        isolation.suspects.retain(|it| !is_done(it.range));
    }
    isolation.take_if(|it| *it == Isolation::default());
}

/// The position at which a task that starts at request `first` must end, at the latest.
pub fn group_end(suspects: &[Suspect], first: u64) -> u64 {
    let ends = suspects.iter().filter_map(|&Suspect { range, .. }| {
        if first < range.first {
            return Some(range.first);
        }
        (first < range.end).then(|| range.end.min(first + range.len().div_ceil(GROUPS)))
    });
    ends.min().unwrap_or(u64::MAX)
}

pub fn has_suspect(job: &InferenceJob, range: Range) -> bool {
    suspects(job).iter().any(|it| it.range.overlaps(range))
}

/// The error that a range gets in place of an answer, if it is one rejected request.
pub fn rejection(job: &InferenceJob, range: Range) -> Option<Failure> {
    error_of(suspects(job).iter().find(|it| it.range == range)?)
}

/// What a job is told of a crash that spends no retry.
pub fn explain(message: &str) -> String {
    format!("a request may be the cause, so the unanswered ones run in smaller groups: {message}")
}

fn error_of(suspect: &Suspect) -> Option<Failure> {
    let (what, fix) = match suspect.reason {
        Reason::HostOutOfMemory => ("ran out of memory", ", or give the worker more memory"),
        Reason::CudaOutOfMemory => ("ran out of GPU memory", ", or use a larger GPU"),
        Reason::WorkerHung => ("hung", ""),
        _ => ("crashed", ""),
    };
    (suspect.crashes >= CRASHES_TO_REJECT).then(|| {
        let message = format!(
            "the worker {what} each time that it ran this request alone; shorten or simplify the \
             request{fix}"
        );
        Failure::new(Reason::RequestCrashedWorker, message)
    })
}
