//! Whether, and how soon, work is tried again.

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Disposition, Reason};
use warmset_crds::{InferenceJob, InferenceJobStatus};

use super::isolation;

const MAX_BACK_OFF: SignedDuration = SignedDuration::from_mins(1);
/// A refusal that the planner could not foresee may recur for good, and each may replace a worker.
const MAX_BACK_OFF_AFTER_REFUSAL: SignedDuration = SignedDuration::from_mins(10);

pub fn has_open_attempt(job: &InferenceJob) -> bool {
    (job.attempts().last()).is_some_and(|attempt| attempt.ended_at.is_none())
}

/// The number of the attempt under way, or else of the next.
pub fn current_attempt(job: &InferenceJob) -> u32 {
    let last = job.attempts().last().map_or(0, |attempt| attempt.number);
    last.saturating_add(u32::from(!has_open_attempt(job)))
}

/// How many retries are spent once work that had spent `spent` of `limit` is tried again after
/// failing for `reason`. `None` if it is not tried again.
pub fn spend(spent: u32, limit: u32, reason: &Reason) -> Option<u32> {
    match reason.disposition() {
        Disposition::UserFault | Disposition::Final => None,
        Disposition::Retried => (spent < limit).then(|| spent + 1),
        Disposition::Free => Some(spent),
    }
}

/// The wait after so many failures in a row, the last for `reason`.
pub fn back_off(failures: u32, reason: &str) -> SignedDuration {
    let longest = if reason == Reason::InsufficientGpuMemory.as_str() {
        MAX_BACK_OFF_AFTER_REFUSAL
    } else {
        MAX_BACK_OFF
    };
    SignedDuration::from_secs(1 << failures.min(16)).min(longest)
}

/// How many of a job's attempts, up to that of this number, were not preempted. The crashes that
/// isolate a prompt are expected, so they do not add up.
pub fn failures(status: &InferenceJobStatus, number: u32) -> u32 {
    let reason = status.attempts.last().and_then(|last| last.reason.clone());
    if status.isolation.is_some() && reason.is_some_and(|it| isolation::is_crash(&it.into())) {
        return 1;
    }
    number.saturating_sub(status.preemptions.unwrap_or(0))
}

/// Worked out from the status, so that a restart forgets no back-off.
pub fn not_before(job: &InferenceJob) -> Timestamp {
    if job.is_batch() {
        let time = job.batch_record().not_before.as_ref();
        return time.map_or(Timestamp::UNIX_EPOCH, |time| time.0);
    }
    let failed = job.attempts().last().filter(|last| last.has_failed());
    let due = failed.and_then(|last| {
        let wait = back_off(
            failures(job.status.as_ref()?, last.number),
            last.reason.as_ref()?,
        );
        last.ended_at.as_ref()?.0.checked_add(wait).ok()
    });
    due.unwrap_or(Timestamp::UNIX_EPOCH)
}
