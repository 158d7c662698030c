//! Which of a job's inline prompts go in its next task.
//!
//! A job keeps its results when it is preempted and while it isolates a prompt, so a task may have only
//! some of the prompts. The results and the suspects change only in the write that ends an attempt, so
//! the status always says which prompts the current task has.

use warmset_core::{Range, Revisions};
use warmset_crds::InferenceJob;

use super::crash_isolation;

/// The prompts that have no result yet, with their indices.
pub fn remaining(job: &InferenceJob) -> impl Iterator<Item = (u64, &String)> {
    let mut kept = job.results().iter().map(|result| result.index).peekable();
    let prompts = (0..).zip(&job.spec.input.prompts);
    prompts.filter(move |(index, _)| kept.next_if_eq(index).is_none())
}

/// The remaining prompts without the deferred ones, unless no others are left. The job's task has the
/// first of these.
pub fn runnable(job: &InferenceJob) -> impl Iterator<Item = (u64, &String)> {
    let is_deferred = |index| crash_isolation::deferred(job).any(|range| range.first == index);
    let has_others = remaining(job).any(|(index, _)| !is_deferred(index));
    remaining(job).filter(move |&(index, _)| !(has_others && is_deferred(index)))
}

/// The prompts for the job's next task.
pub fn next_group(job: &InferenceJob) -> impl Iterator<Item = (u64, &String)> {
    let first = runnable(job).next().map_or(0, |(index, _)| index);
    let end = crash_isolation::group_end(crash_isolation::suspects(job), first);
    runnable(job).take_while(move |&(index, _)| index < end)
}

/// The range from the first of `prompts` to the last.
pub fn span<'a>(mut prompts: impl Iterator<Item = (u64, &'a String)>) -> Option<Range> {
    let (first, _) = prompts.next()?;
    let end = prompts.last().map_or(first, |(last, _)| last) + 1;
    Some(Range { first, end })
}

/// The model revisions that gave the job's results so far, and that must give the rest.
pub fn revisions(job: &InferenceJob) -> Option<Revisions> {
    (job.model_status()?.revisions()).filter(|_| !job.results().is_empty())
}
