//! What a job needs next, as plain data for the scheduler.

use jiff::Timestamp;
use warmset_core::{Pinned, Spans, Step};
use warmset_crds::InferenceTask;

use crate::cache::derived::CachedJob;

pub struct Demand<'a> {
    pub job: &'a CachedJob,
    /// The highest number that a task of the job has had.
    pub last_task: u32,
    /// It has no answer, no task and no reason to stop, so it could still change its variant.
    pub is_untouched: bool,
    pub next: Next<'a>,
}

pub enum Next<'a> {
    /// One task for these inline prompts, numbered `last_task + 1`.
    Prompts,
    /// One task: Prepare or Finalize.
    Step(Step),
    /// Ranges of the input.
    Ranges(Box<Ranges<'a>>),
    /// Its next step waits for a status write; this task has just succeeded and its worker is idle.
    AwaitingStatus(&'a InferenceTask),
}

pub struct Ranges<'a> {
    pub pinned: &'a Pinned,
    pub done: Spans,
    /// Live range tasks and those being created, in order of number: the task, when it was first
    /// seen, and whether its Progress is Working or Assigned.
    pub live: Vec<(&'a InferenceTask, Timestamp, bool)>,
    /// Range tasks that have succeeded and are not counted yet.
    pub succeeded: Vec<&'a InferenceTask>,
}
