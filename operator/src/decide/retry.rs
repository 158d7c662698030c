//! How often, and how soon, a job is tried again.

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Disposition, Reason};
use warmset_crds::{Attempt, InferenceJob};

const RETRY_LIMIT: usize = 3;
/// An eviction or a pod that never started is no retry, but a job cannot go on for ever.
const MAX_ATTEMPTS: usize = Attempt::MAX_LISTED;
const MAX_BACK_OFF_SECONDS: i64 = 60;

pub fn has_open_attempt(job: &InferenceJob) -> bool {
    (job.attempts().last()).is_some_and(|attempt| attempt.ended_at.is_none())
}

/// The number of the attempt under way, or else of the next.
pub fn current_attempt(job: &InferenceJob) -> u32 {
    let last = job.attempts().last().map_or(0, |attempt| attempt.number);
    last.saturating_add(u32::from(!has_open_attempt(job)))
}

/// Whether another attempt follows `attempts`, the last of which failed for `reason`.
pub fn is_allowed(attempts: &[Attempt], reason: &Reason) -> bool {
    let free = [Reason::WorkerEvicted, Reason::WorkerNotStarted];
    let is_free = |a: &Attempt| free.iter().any(|r| a.reason.as_deref() == Some(r.as_str()));
    reason.disposition() == Disposition::Retried
        && attempts.len() < MAX_ATTEMPTS
        && attempts.iter().filter(|attempt| !is_free(attempt)).count() <= RETRY_LIMIT
}

/// The wait after `attempts` have failed.
pub fn back_off(attempts: &[Attempt]) -> SignedDuration {
    let seconds = 1_i64 << attempts.len().min(MAX_ATTEMPTS);
    SignedDuration::from_secs(seconds.min(MAX_BACK_OFF_SECONDS))
}

/// Worked out from the status, so that a restart forgets no back-off.
pub fn not_before(job: &InferenceJob) -> Timestamp {
    let ended = job.attempts().last().and_then(|a| a.ended_at.as_ref());
    let due = ended.and_then(|ended| ended.0.checked_add(back_off(job.attempts())).ok());
    due.unwrap_or(Timestamp::UNIX_EPOCH)
}
