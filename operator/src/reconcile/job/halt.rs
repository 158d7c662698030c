//! What a job's own spec does to hold it or to end it: suspend, cancel and the deadline.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Failure, Reason};
use warmset_crds::condition::{PLACED, SUSPENDED};
use warmset_crds::{InferenceJob, Phase};

use super::draft::Draft;
use crate::meta::created;
use crate::reconcile::view::View;
use crate::reconcile::worker::health;

const RESUMED: &str = "Resumed";

pub enum Halt {
    Suspend,
    Stop(Failure),
}

impl Halt {
    pub fn of(view: View, job: &InferenceJob) -> Option<Self> {
        if job.spec.cancel == Some(true) {
            let failure = Failure::new(Reason::Cancelled, "the job was cancelled");
            Some(Self::Stop(failure))
        } else if job.spec.suspend == Some(true) {
            Some(Self::Suspend)
        } else {
            missed_deadline(view, job).map(Self::Stop)
        }
    }

    /// How an attempt that it cuts short has ended.
    pub fn reason(&self) -> &str {
        match self {
            Self::Suspend => SUSPENDED,
            Self::Stop(failure) => failure.reason.as_str(),
        }
    }
}

/// As for a `batch/v1` Job, a job's time starts afresh when it is resumed.
pub fn active_since(job: &InferenceJob) -> Timestamp {
    (job.condition(SUSPENDED)).map_or_else(|| created(job), |shown| shown.last_transition_time.0)
}

fn missed_deadline(view: View, job: &InferenceJob) -> Option<Failure> {
    let seconds = job.spec.active_deadline_seconds?;
    if job.phase() == Phase::Suspended {
        return None;
    }
    // The time is stored without its fraction of a second, and no job may end early.
    let allowed = SignedDuration::from_secs(i64::from(seconds) + 1);
    let end = active_since(job).checked_add(allowed).ok()?;
    view.clock.has_reached(end).then(|| {
        let limit = health::words(Duration::from_secs(seconds.into()));
        let message = format!("the job was not done within activeDeadlineSeconds, {limit}");
        Failure::new(Reason::DeadlineExceeded, message)
    })
}

/// Brings the phase and the `Suspended` condition into line.
pub fn show_suspension(draft: &mut Draft, is_suspended: bool) {
    let was_suspended = draft.raised(SUSPENDED).is_some();
    if is_suspended {
        let message = "set spec.suspend to false to go on";
        draft.set_condition(SUSPENDED, true, SUSPENDED, message);
        draft.set_condition(PLACED, false, SUSPENDED, message);
        draft.set_state(Phase::Suspended, SUSPENDED, message);
        if !was_suspended {
            draft.announce(false, SUSPENDED, message);
        }
    } else if was_suspended {
        let message = "the job is no longer suspended";
        draft.set_condition(SUSPENDED, false, RESUMED, message);
        draft.unplace(RESUMED, message);
        draft.announce(false, RESUMED, message);
    }
}
