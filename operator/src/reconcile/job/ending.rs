//! What the end of an attempt means for a job with inline prompts.

use warmset_core::limits::MAX_RESULT_BYTES;
use warmset_core::{Disposition, Failure, PromptResult, Range, Reason, Report, Requests};
use warmset_crds::{InferenceJobStatus, InferenceTask};

use super::draft::Draft;
use super::status::{SUCCEEDED, succeed};
use super::{isolation, priority, quality, resume, retry};

/// `verdict` is the task's own. The job's failed prompts are judged once all have a result.
pub fn end_task(
    draft: &mut Draft,
    task: &InferenceTask,
    mut report: Report,
    verdict: Result<(), Failure>,
) {
    let (job, work) = (draft.job, &task.spec.work);
    let own = resume::span(resume::runnable(job).take(work.prompts.len()));
    let is_group = work.prompts.len() < resume::remaining(job).count();
    match (&verdict, own) {
        (Ok(()), _) if is_group && report.results.len() > resume::kept(job).len() => {
            if report.requests.completed > resume::count(resume::kept(job), 0).completed {
                isolation::note_answer(&mut draft.status);
            }
            let message = "some prompts are answered, and the next group is about to run";
            draft.unplace(isolation::ISOLATING, message);
        }
        (Err(failure), Some(own))
            if isolation::may_blame_request(job, task, &report, &failure.reason) =>
        {
            let Failure { reason, message } = failure;
            let was_alone = work.isolated && own.len() == 1;
            let error = isolation::note_crash(&mut draft.status, own, was_alone, reason);
            report.results = resume::kept(job).to_vec();
            (report.results).extend(error.map(|error| PromptResult::failed(own.first, error)));
            report.results.sort_by_key(|result| result.index);
            draft.note_failure(failure);
            draft.unplace(reason.as_str(), &isolation::explain(message));
            draft.announce(true, reason.as_str(), &isolation::explain(message));
        }
        _ => {
            let verdict = verdict.and_then(|()| report.verdict_within(job.max_failed_percent()));
            return end_attempt(draft, job.retry_limit(), report, verdict);
        }
    }
    close_attempt(draft, &report, verdict.as_ref().err());
    report.requests = resume::count(&report.results, draft.status.requests.total);
    (draft.status.requests, report.failure) = (report.requests, None);
    let has_result = |index| report.results.iter().any(|result| result.index == index);
    let is_done = |range: Range| (range.first..range.end).all(has_result);
    isolation::forget_done(&mut draft.status, is_done);
    draft.status.results.clone_from(&report.results);
    // The last prompt has been rejected.
    if report.requests.done() == report.requests.total {
        match (report.verdict_within(job.max_failed_percent()), verdict) {
            (Ok(()), _) => succeed(draft, &answered(&draft.status)),
            // With no answer at all, the worker is as likely a cause as the prompts.
            (Err(_), Err(crash)) if report.requests.completed == 0 => {
                draft.fail(crash.reason.as_str(), &crash.message);
            }
            (Err(Failure { reason, message }), _) => draft.fail(reason.as_str(), &message),
        }
    }
}

/// Ends the attempt and drops the kept answers, so that all of the job's come from one revision.
pub fn start_again(draft: &mut Draft, report: &Report) {
    let reason = Reason::ModelChanged.as_str();
    let message = "the model changed between two attempts, so every prompt is answered again";
    draft.add_usage(report.usage);
    draft.unplace(reason, message);
    draft.announce(true, reason, message);
    let status = &mut draft.status;
    if let Some(attempt) = status.attempts.last_mut() {
        attempt.ended_at = Some(draft.now.clone());
        attempt.reason = Some(reason.to_owned());
    }
    status.results.clear();
    status.requests = resume::count(&[], status.requests.total);
}

/// Records how the attempt ended and what it used, and returns its number.
fn close_attempt(draft: &mut Draft, report: &Report, failure: Option<&Failure>) -> u32 {
    draft.add_usage(report.usage);
    let Some(attempt) = draft.status.attempts.last_mut() else {
        return 0;
    };
    attempt.ended_at = Some(draft.now.clone());
    attempt.reason = Some(failure.map_or(SUCCEEDED, |f| f.reason.as_str()).to_owned());
    attempt.message = failure.map(|failure| failure.message.clone());
    attempt.number
}

pub fn end_attempt(
    draft: &mut Draft,
    retry_limit: u32,
    report: Report,
    verdict: Result<(), Failure>,
) {
    let number = close_attempt(draft, &report, verdict.as_ref().err());
    let Err(failure) = verdict else {
        draft.status.results = report.results;
        let message = answered(&draft.status);
        return succeed(draft, &message);
    };

    draft.note_failure(&failure);
    let Failure {
        reason,
        mut message,
    } = failure;
    let spent = draft.status.retries.unwrap_or(0);
    if reason == Reason::Preempted {
        let message = priority::note_preempted(draft, &message);
        draft.unplace(reason.as_str(), &message);
        draft.status.results = report.results;
    } else if let Some(spent) = retry::spend(spent, retry_limit, &reason) {
        let wait = retry::back_off(retry::failures(&draft.status, number), reason.as_str());
        let message = format!("attempt {number} failed; retrying in {wait:#}: {message}");
        draft.unplace(reason.as_str(), &message);
        draft.announce(true, reason.as_str(), &message);
        draft.status.retries = (spent > 0).then_some(spent);
    } else if quality::can_give_way(draft.job, &reason) {
        quality::give_way(draft, &reason, &message);
    } else {
        if reason.disposition() == Disposition::Retried {
            message = format!(
                "gave up at attempt {number}, since retryLimit is {retry_limit}: {message}"
            );
        }
        draft.status.results = report.results;
        return draft.fail(reason.as_str(), &message);
    }
    let status = &mut draft.status;
    status.requests = resume::count(&status.results, status.requests.total);
}

fn answered(status: &InferenceJobStatus) -> String {
    let Requests {
        total, completed, ..
    } = status.requests;
    let answered = format!("answered {completed} of {total} prompts");
    match status.results.iter().filter(|r| r.truncated).count() {
        0 => answered,
        cut => format!(
            "{answered}, but cut {cut} answers to keep within {} KiB: \
             put the prompts in a file, and name it in input.uri",
            MAX_RESULT_BYTES / 1024
        ),
    }
}
