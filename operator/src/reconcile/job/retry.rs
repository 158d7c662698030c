//! How soon failed work is tried again, and what its job is told.

use jiff::{SignedDuration, Timestamp};
use warmset_core::Reason;
use warmset_crds::{InferenceJob, InferenceJobStatus};

use super::crash_isolation;
use super::draft::Draft;
use super::state::JobState;

const MAX_BACK_OFF: SignedDuration = SignedDuration::from_mins(1);
/// A refusal that the planner could not foresee may recur for good, and each may replace a worker.
const MAX_BACK_OFF_AFTER_REFUSAL: SignedDuration = SignedDuration::from_mins(10);

/// Spends a retry, and returns whether there was one left.
pub fn spend(spent: &mut u32, limit: u32) -> bool {
    let has_one = *spent < limit;
    *spent += u32::from(has_one);
    has_one
}

/// The wait after this many failures in a row, the last of them for `reason`.
pub fn back_off(failures: u32, reason: &str) -> SignedDuration {
    let longest = if reason == Reason::InsufficientGpuMemory.as_str() {
        MAX_BACK_OFF_AFTER_REFUSAL
    } else {
        MAX_BACK_OFF
    };
    SignedDuration::from_secs(1 << failures.min(16)).min(longest)
}

/// The failures of a job that runs one task at a time: all its attempts that were not preempted. The
/// crashes that isolate a request are expected, so they do not add up.
pub fn failed_attempts(status: &InferenceJobStatus) -> u32 {
    let last = status.attempts.last();
    let reason = last.and_then(|last| last.reason.clone());
    if status.isolation.is_some() && reason.is_some_and(|it| crash_isolation::is_crash(&it.into()))
    {
        return 1;
    }
    let attempts = last.map_or(0, |last| last.number);
    attempts.saturating_sub(status.preemptions.unwrap_or(0))
}

/// When the job may take another GPU. It comes from the status, so a restart forgets no back-off.
pub fn not_before(job: &InferenceJob) -> Timestamp {
    let time = || {
        let status = job.status.as_ref()?;
        if let Some(record) = &status.batch {
            return Some(record.not_before.as_ref()?.0);
        }
        let last = status.attempts.last().filter(|last| last.has_failed())?;
        let wait = back_off(failed_attempts(status), last.reason.as_ref()?);
        last.ended_at.as_ref()?.0.checked_add(wait).ok()
    };
    time().unwrap_or(Timestamp::UNIX_EPOCH)
}

pub fn explain(attempt: u32, wait: SignedDuration, cause: &str) -> String {
    format!("attempt {attempt} failed; retrying in {wait:#}: {cause}")
}

/// Warns of a failure that the job survives. With no other task running, the job is pending again.
pub fn announce(job: &JobState, draft: &mut Draft, reason: &Reason, message: &str) {
    if job.live.is_empty() {
        draft.unplace(reason.as_str(), message);
    }
    draft.announce(true, reason.as_str(), message);
}
