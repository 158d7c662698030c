//! Where a job's results go. This is all that differs between one kind of job and another.

use jiff::SignedDuration;
use warmset_core::{Disposition, Failure, PromptResult, Range, Usage};
use warmset_crds::{InferenceJob, InferenceTask};

use super::demand::Next;
use super::draft::Draft;
use super::state::{End, Ended, JobState};
use crate::reconcile::worker::progress::Progress;

/// A store keeps no state of its own: it reads the [`JobState`] and writes to the [`Draft`]. It also
/// keeps the job's retry counters, because they are per unit of work, and the store defines that unit.
///
/// The methods are in the order in which a cycle calls them.
pub trait ResultStore {
    /// Whether the status needs nothing more from the task with this number.
    fn is_counted(&self, job: &InferenceJob, number: u32) -> bool;

    /// How the task has ended, judging by its results. `None` leaves that to its progress.
    fn judge(&self, job: &JobState, task: &InferenceTask, progress: &Progress) -> Option<End>;

    /// Updates the status for the tasks that have been deleted.
    fn note_deleted_tasks(&self, job: &JobState, draft: &mut Draft);

    /// Adds the task's results to the job's. `None` if the task must wait for a later write.
    fn add_results(&self, job: &JobState, draft: &mut Draft, ended: &Ended) -> Option<Added>;

    /// Moves the job to its next step, or ends it, once a task is counted. Returns `false` if the
    /// store has no answer to the way in which the task ended.
    fn advance(&self, job: &JobState, draft: &mut Draft, ended: &Ended) -> bool;

    /// The requests that a failed task left without a result.
    fn unanswered(&self, job: &InferenceJob, ended: &Ended) -> Option<Range>;

    /// Gives an error in place of an answer to the request that caused `crash`. By default the
    /// request's next task carries the error, and its worker stores it.
    fn reject(&self, _draft: &mut Draft, _result: PromptResult, _crash: &Failure) {}

    /// Whether the task's failure is retried, and whether that costs a retry.
    fn disposition(&self, _: &JobState, _: &Draft, _: &Ended, failure: &Failure) -> Disposition {
        failure.reason.disposition()
    }

    /// The number of retries that the task's work has cost.
    fn retries<'d>(&self, draft: &'d mut Draft, task: &InferenceTask) -> &'d mut u32;

    /// Counts a failure that is retried, and returns the number that sets the back-off.
    fn count_failure(&self, job: &JobState, draft: &mut Draft, task: &InferenceTask) -> u32;

    /// Keeps the job from taking another GPU for this long. By default nothing is stored, and
    /// [`not_before`](super::retry::not_before) derives the time from the last attempt.
    fn postpone(&self, _draft: &mut Draft, _wait: SignedDuration) {}

    /// Fails the job because this task's work cannot be retried.
    fn give_up(&self, job: &JobState, draft: &mut Draft, task: &InferenceTask, failure: Failure);

    /// Fails the job, at once or after it has published the results that it has.
    fn stop(&self, draft: &mut Draft, failure: Failure);

    /// Completes the status: it updates the request counts, and bounds what has grown.
    fn finish(&self, job: &JobState, draft: &mut Draft);

    /// What the job needs a GPU for, if anything.
    fn next<'a>(&self, job: &JobState<'a>) -> Option<Next<'a>>;
}

/// What a task has added to its job.
pub struct Added {
    pub usage: Usage,
    pub has_answers: bool,
}
