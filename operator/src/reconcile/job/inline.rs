//! The store for inline prompts, whose results go in the job's own status.
//!
//! The job has one task at a time, and its last attempt says which. A task that succeeds, is preempted
//! or fails for good leaves its results in the status. After any other end they are answered again.

use std::collections::BTreeMap;

use warmset_core::limits::MAX_RESULT_BYTES;
use warmset_core::{Failure, PromptResult, Range, Reason, Report, Requests};
use warmset_crds::{Attempt, InferenceJob, InferenceTask};

use super::demand::Next;
use super::draft::Draft;
use super::result_store::{Added, ResultStore};
use super::state::{End, Ended, JobState, bounded_report};
use super::{crash_isolation, prompts, retry};
use crate::reconcile::worker::progress::Progress;

pub struct Inline;

impl ResultStore for Inline {
    fn is_counted(&self, job: &InferenceJob, number: u32) -> bool {
        number != current_attempt(job)
    }

    fn judge(&self, job: &JobState, task: &InferenceTask, progress: &Progress) -> Option<End> {
        let (Progress::Ended(verdict), job) = (progress, &*job.cached.object) else {
            return None;
        };
        let report = whole_report(job, task);
        let is_answered = report.results.len() == job.spec.input.prompts.len();
        Some(match verdict.as_ref().map_err(|failure| &failure.reason) {
            Err(reason @ Reason::ModelChanged) if prompts::revisions(job).is_some() => {
                End::Withdrawn(reason.to_string())
            }
            Err(reason) if *reason != Reason::Preempted || !is_answered => return None,
            // The share of failed prompts is judged only once the last group has run.
            _ if is_answered || !is_group(job, task) => {
                let verdict = report.verdict_within(job.max_failed_percent());
                verdict.map_or_else(End::Failed, |()| End::Succeeded)
            }
            _ if report.results.len() > job.results().len() => End::Succeeded,
            _ => End::half_done(task),
        })
    }

    /// An attempt is listed only once its task has been seen, so a missing task is not a late watch.
    fn note_deleted_tasks(&self, job: &JobState, draft: &mut Draft) {
        let (reason, failures) = (Reason::WorkerEvicted, retry::failed_attempts(&draft.status));
        let cause = "the job's task was deleted, as by `helm uninstall`";
        if let Some(lost) = (draft.status.attempts.last_mut()).filter(|_| job.has_lost_task()) {
            lost.ended_at = Some(draft.now.clone());
            (lost.reason, lost.message) = (Some(reason.to_string()), Some(cause.to_owned()));
            let wait = retry::back_off(failures, reason.as_str());
            let message = retry::explain(lost.number, wait, cause);
            retry::announce(job, draft, &reason, &message);
        }
    }

    fn add_results(&self, _: &JobState, draft: &mut Draft, ended: &Ended) -> Option<Added> {
        if matches!(ended.end, End::Succeeded | End::Preempted(_)) {
            draft.status.results = whole_report(draft.job, ended.task).results;
        }
        let [before, after] = [draft.job.results(), &draft.status.results].map(count);
        Some(Added {
            usage: ended.report.usage,
            has_answers: after.completed > before.completed,
        })
    }

    fn advance(&self, _: &JobState, draft: &mut Draft, ended: &Ended) -> bool {
        match &ended.end {
            End::Succeeded if is_group(draft.job, ended.task) && !is_answered(draft) => {
                let message = "some prompts are answered, and the next group is about to run";
                draft.unplace("IsolatingRequest", message);
            }
            End::Succeeded => succeed(draft),
            // All of a job's answers must come from one revision of its model.
            End::Withdrawn(reason) if reason == Reason::ModelChanged.as_str() => {
                let message =
                    "the model changed between two attempts, so every prompt is answered again";
                draft.unplace(reason, message);
                draft.announce(true, reason, message);
                draft.status.results.clear();
            }
            _ => return false,
        }
        true
    }

    fn unanswered(&self, job: &InferenceJob, ended: &Ended) -> Option<Range> {
        let has_answered = ended.report.is_finished() && ended.report.failure.is_none();
        let prompts = prompts::runnable(job).take(ended.task.spec.work.prompts.len());
        prompts::span(prompts).filter(|_| !has_answered)
    }

    fn reject(&self, draft: &mut Draft, result: PromptResult, crash: &Failure) {
        draft.status.results.push(result);
        draft.status.results.sort_by_key(|result| result.index);
        if !is_answered(draft) {
            return;
        }
        let report = Report {
            requests: count(&draft.status.results),
            results: draft.status.results.clone(),
            ..Report::default()
        };
        match report.verdict_within(draft.job.max_failed_percent()) {
            Ok(()) => succeed(draft),
            // With no answer at all, the worker is as likely a cause as the prompts.
            Err(_) if report.requests.completed == 0 => draft.fail(crash),
            Err(failure) => draft.fail(&failure),
        }
    }

    fn retries<'d>(&self, draft: &'d mut Draft, _: &InferenceTask) -> &'d mut u32 {
        draft.status.retries.get_or_insert(0)
    }

    fn count_failure(&self, _: &JobState, draft: &mut Draft, _: &InferenceTask) -> u32 {
        retry::failed_attempts(&draft.status)
    }

    fn give_up(&self, _: &JobState, draft: &mut Draft, task: &InferenceTask, failure: Failure) {
        draft.status.results = whole_report(draft.job, task).results;
        draft.fail(&failure);
    }

    fn stop(&self, draft: &mut Draft, failure: Failure) {
        draft.unplace(failure.reason.as_str(), &failure.message);
        draft.fail(&failure);
    }

    fn finish(&self, job: &JobState, draft: &mut Draft) {
        let mut requests = count(&draft.status.results);
        if let Some(task) = job.live_tasks().next() {
            let report = whole_report(draft.job, task);
            draft.note_report(&report, &job.gpus(task));
            requests = report.requests;
        }
        let status = &mut draft.status;
        (status.requests.completed, status.requests.failed) = (requests.completed, requests.failed);
        status.retries.take_if(|retries| *retries == 0);
        let unlisted = status.attempts.len().saturating_sub(Attempt::MAX_LISTED);
        status.attempts.drain(..unlisted);
        let has_result = |index| status.results.iter().any(|result| result.index == index);
        let is_done = |range: Range| (range.first..range.end).all(has_result);
        crash_isolation::forget_done(&mut status.isolation, is_done);
    }

    /// An outdated task may still have the next number, and with it the next task's name.
    fn next<'a>(&self, job: &JobState<'a>) -> Option<Next<'a>> {
        let is_number_free = job.last_task < current_attempt(&job.cached.object);
        (job.is_idle() && is_number_free).then_some(Next::Prompts)
    }
}

/// The number of the attempt that is running, or else of the next one.
fn current_attempt(job: &InferenceJob) -> u32 {
    let last = job.attempts().last();
    last.map_or(1, |it| {
        it.number.saturating_add(it.ended_at.is_some().into())
    })
}

/// Whether the task has only some of the prompts that are left, as it does during isolation.
fn is_group(job: &InferenceJob, task: &InferenceTask) -> bool {
    task.spec.work.prompts.len() < prompts::remaining(job).count()
}

fn is_answered(draft: &Draft) -> bool {
    draft.status.results.len() == draft.job.spec.input.prompts.len()
}

/// The task's results and counts together with those that the job has kept, as if the task had had
/// every prompt. It leaves out the task's own failure.
fn whole_report(job: &InferenceJob, task: &InferenceTask) -> Report {
    let mut report = bounded_report(task);
    let indices: Vec<_> = prompts::runnable(job).map(|(index, _)| index).collect();
    let fresh = report.results.drain(..).filter_map(|result| {
        let index = *indices.get(usize::try_from(result.index).ok()?)?;
        Some(PromptResult { index, ..result })
    });
    // A worker is not trusted to report each prompt once, or in order.
    let all = job.results().iter().cloned().chain(fresh);
    let ordered: BTreeMap<_, _> = all.map(|result| (result.index, result)).collect();
    (report.results, report.failure) = (ordered.into_values().collect(), None);

    let kept = count(job.results());
    report.requests.total += kept.total;
    report.requests.completed += kept.completed;
    report.requests.failed += kept.failed;
    report.bounded()
}

fn count(results: &[PromptResult]) -> Requests {
    let total = results.len() as u64;
    let failed = results.iter().filter(|r| r.error.is_some()).count() as u64;
    Requests {
        total,
        completed: total - failed,
        failed,
    }
}

fn succeed(draft: &mut Draft) {
    let (results, total) = (&draft.status.results, draft.status.requests.total);
    let answered = format!("answered {} of {total} prompts", count(results).completed);
    draft.succeed(&match results.iter().filter(|r| r.truncated).count() {
        0 => answered,
        cut => format!(
            "{answered}, but cut {cut} answers to keep within {} KiB: \
             put the prompts in a file, and name it in input.uri",
            MAX_RESULT_BYTES / 1024
        ),
    });
}
