//! When a job's status is worth a write.

use jiff::{SignedDuration, Timestamp};
use warmset_crds::{BatchRecord, Phase};

use super::live_status;
use super::state::{End, Ended, JobState};

/// A new job or task is left alone for this long, so that a quick job's only status is its last.
pub const QUIET_START: SignedDuration = SignedDuration::from_millis(200);
/// The progress of ranges is written at most this often.
const PROGRESS_INTERVAL: SignedDuration = SignedDuration::from_secs(2);

/// Whether the job's next step depends on a write. Only ranges can go on without one.
pub fn is_blocked_on_write(job: &JobState) -> bool {
    let blocks = |it: &Ended| it.task.range().is_none() || matches!(it.end, End::Failed(_));
    job.ended.iter().any(blocks)
        || job.has_lost_task()
        || job.stop().is_some()
        || job.is_suspended() != (job.cached.object.phase() == Phase::Suspended)
}

/// When to show the progress of the job's live tasks. `None` if it has none.
pub fn progress_due(job: &JobState) -> Option<Timestamp> {
    let (oldest, _) = job.live.first()?;
    if job.uncounted_tasks().all(|task| task.range().is_none()) {
        return Some(oldest.first_seen + QUIET_START);
    }
    let has_news = !job.ended.iter().all(Ended::has_succeeded)
        || job.ended.len() >= BatchRecord::MAX_COUNTED
        || live_status::has_new_activity(job);
    let interval = if has_news {
        QUIET_START
    } else {
        PROGRESS_INTERVAL
    };
    Some(job.cached.last_changed + interval)
}
