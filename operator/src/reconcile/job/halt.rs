//! Stage 4: how a job's own spec holds it or ends it, by suspension, cancellation or a deadline.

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
    /// The job was cancelled, or has missed its deadline.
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

    /// How the job fails, unless it is only suspended.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Suspend => None,
            Self::Stop(failure) => Some(failure),
        }
    }

    /// The reason that is recorded for an attempt which is cut short.
    pub fn reason(&self) -> &str {
        self.failure().map_or(SUSPENDED, |it| it.reason.as_str())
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
    has_elapsed(view, active_since(job), seconds).then(|| {
        let limit = health::words(Duration::from_secs(seconds.into()));
        let message = format!("the job was not done within activeDeadlineSeconds, {limit}");
        Failure::new(Reason::DeadlineExceeded, message)
    })
}

/// Whether `seconds` have passed since a time that was stored without its fraction of a second. It errs
/// on the late side, so that no job ends or is deleted early.
pub fn has_elapsed(view: View, since: Timestamp, seconds: u32) -> bool {
    let end = since.checked_add(SignedDuration::from_secs(i64::from(seconds) + 1));
    end.is_ok_and(|end| view.clock.has_reached(end))
}

pub fn show_suspended(draft: &mut Draft) {
    let message = "set spec.suspend to false to go on";
    if draft.raised(SUSPENDED).is_none() {
        draft.announce(false, SUSPENDED, message);
    }
    draft.set_condition(SUSPENDED, true, SUSPENDED, message);
    draft.set_condition(PLACED, false, SUSPENDED, message);
    draft.set_state(Phase::Suspended, SUSPENDED, message);
}

/// Does nothing unless the status says that the job is suspended.
pub fn show_resumed(draft: &mut Draft) {
    if draft.raised(SUSPENDED).is_some() {
        let message = "the job is no longer suspended";
        draft.set_condition(SUSPENDED, false, RESUMED, message);
        draft.unplace(RESUMED, message);
        draft.announce(false, RESUMED, message);
    }
}
