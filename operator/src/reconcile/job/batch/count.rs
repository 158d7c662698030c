//! Counts the tasks that have ended into the job's record, and draws the consequences.

use std::sync::Arc;

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use warmset_core::{Disposition, Failure, Range, Reason, Report, Requests, Spans, Step, Usage};
use warmset_crds::{BatchRecord, InferenceJob, InferenceTask, Phase, Published, RangeRetries};

use super::{Batch, End, committed, show};
use crate::executor::write::Write;
use crate::meta::uid;
use crate::reconcile::job::draft::Draft;
use crate::reconcile::job::halt::Halt;
use crate::reconcile::job::{isolation, priority, quality, retry, status};
use crate::reconcile::view::View;
use crate::reconcile::worker::health;

/// Lets the ranges that are cut short commit what they have, before it is published. A worker may
/// take 4 s for each of its two.
const LAST_COMMIT_GRACE: SignedDuration = SignedDuration::from_secs(10);
/// The same, when no range is known to be running.
const STOP_GRACE: SignedDuration = SignedDuration::from_secs(2);

/// `stop` is why the job's spec wants it to end, if it does.
pub fn ended_tasks(draft: &mut Draft, batch: &Batch, stop: Option<&Failure>) {
    let mut counter = Counter {
        done: batch.record.done.iter().copied().collect(),
        record: batch.record.clone(),
        draft,
        batch,
        stop,
        outcome: None,
        outgrown: None,
    };
    if !batch.ended.is_empty() {
        counter.record.counted.clone_from(&batch.counted);
    }
    for (task, end) in &batch.ended {
        if counter.record.counted.len() < BatchRecord::MAX_COUNTED && counter.outcome.is_none() {
            counter.count(task, end);
        }
    }
    if let Some(stop) = stop.filter(|_| !batch.is_answered()) {
        counter.stop(stop.clone());
    }
    counter.finish();
}

/// Ends a job that was to stop, and that cannot publish: its claim has gone, or its pod is refused.
pub fn end_unpublished(view: View, job: &Arc<InferenceJob>, why: &str) -> Option<Write> {
    let Failure { reason, message } = match (&job.batch_record().stopped, Halt::of(view, job)) {
        (Some(stopped), _) => stopped.clone(),
        (None, Some(Halt::Stop(stop))) => stop,
        (None, _) => return None,
    };
    let mut draft = Draft::new(job, view.clock.now);
    show::last_progress(&mut draft);
    draft.status.batch = None;
    draft.fail(
        reason.as_str(),
        &format!("nothing could be published ({why}): {message}"),
    );
    draft.finish()
}

struct Counter<'c, 'd> {
    draft: &'c mut Draft<'d>,
    batch: &'c Batch<'c>,
    record: BatchRecord,
    done: Spans,
    stop: Option<&'c Failure>,
    /// Once the job has one: its last message, or its failure.
    outcome: Option<Result<String, Failure>>,
    /// The failure for which the job goes on to another variant.
    outgrown: Option<Failure>,
}

impl Counter<'_, '_> {
    fn count(&mut self, task: &InferenceTask, end: &End) {
        // A worker runs a tenant's model, so its report is not trusted to be small.
        let report = task.status.clone().unwrap_or_default().bounded();
        // A job that hands out no more ranges needs no record of these answers, only their usage.
        let all = report.requests.done();
        let whole = self.is_ending().then_some(Share { new: all, all });
        let share = self.take_answers(task, &report).or(whole);
        // Its task stays as their record, until the answers adjoin others.
        if share.is_none() && matches!(end, End::Succeeded) {
            return;
        }
        let share = share.unwrap_or_default();
        self.record.failed += share.of(report.requests.failed);
        self.draft.add_usage(Usage {
            prompt_tokens: share.of(report.usage.prompt_tokens),
            completion_tokens: share.of(report.usage.completion_tokens),
            ..report.usage
        });
        if share.of(report.requests.completed) > 0 {
            isolation::note_answer(&mut self.draft.status);
        }
        self.record.counted.push(task.spec.attempt);
        self.draft.note_report(&report, task.gpu());
        show::list_ended(self.draft, task, &report, end);
        match end {
            End::Succeeded => self.succeeded(task, &report),
            End::Failed(failure) if self.may_answer_again(task, &report) => {
                self.answer_again(&report, failure);
            }
            End::Failed(failure) => self.failed(task, &report, failure),
            End::Preempted(message) => {
                let message = priority::note_preempted(self.draft, message);
                if self.batch.live.is_empty() && self.record.stopped.is_none() {
                    self.draft.unplace(Reason::Preempted.as_str(), &message);
                }
            }
            End::Withdrawn(_) if self.is_ending() && task.range().is_some() => {
                self.wait_at_least(LAST_COMMIT_GRACE);
            }
            End::Withdrawn(_) => {}
        }
    }

    /// Whether the job is to publish what was done, and do no more.
    fn is_ending(&self) -> bool {
        self.record.stopped.is_some() || (self.stop.is_some() && !self.batch.is_answered())
    }

    fn wait_at_least(&mut self, wait: SignedDuration) {
        let end = Some(Time(self.draft.now.0 + wait));
        self.record.not_before = self.record.not_before.take().max(end);
    }

    /// Adds what the task committed to what is done, unless the record has no room for it.
    fn take_answers(&mut self, task: &InferenceTask, report: &Report) -> Option<Share> {
        let range = committed(task);
        // The last place is for the first request, from which all the rest are reached in the end.
        let has_room = range.is_empty()
            || range.first == 0
            || self.done.touches(range)
            || self.done.ranges().len() + 1 < BatchRecord::MAX_DONE;
        has_room.then(|| Share {
            new: self.done.insert(range),
            all: report.requests.done(),
        })
    }

    fn succeeded(&mut self, task: &InferenceTask, report: &Report) {
        if std::mem::take(&mut self.record.failures_in_a_row) > 0 {
            self.draft.note_success();
        }
        let said = report.batch.clone().unwrap_or_default();
        match (task.spec.work.batch.as_deref(), said.pinned) {
            (Some(work), _) if matches!(work.step, Step::Finalize { .. }) => {
                self.published(
                    work,
                    report.requests,
                    said.partial,
                    said.first_error.as_deref(),
                );
            }
            (_, Some(pinned)) if task.range().is_none() && self.record.pinned.is_none() => {
                let model = self.draft.status.model.get_or_insert_default();
                model.set_revisions(pinned.revisions());
                self.draft.status.requests.total = pinned.requests;
                let message = format!("the input has {} requests", pinned.requests);
                self.draft.set_state(Phase::Running, "Prepared", &message);
                self.draft.announce(false, "Prepared", &message);
                (self.record.pinned, self.record.retries) = (Some(pinned), 0);
            }
            _ => {}
        }
    }

    fn published(
        &mut self,
        work: &warmset_core::Batch,
        requests: Requests,
        is_partial: bool,
        first_error: Option<&str>,
    ) {
        let uri = if is_partial {
            work.partial_output().to_string()
        } else {
            work.output.to_string()
        };
        let Requests {
            total,
            completed,
            failed,
        } = requests;
        let answered = format!("answered {completed} of {total} requests, in {uri}");
        self.outcome = Some(match &self.record.stopped {
            _ if !is_partial => Ok(answered),
            Some(Failure { reason, message }) => Err(Failure::new(
                reason.clone(),
                format!("{answered}: {message}"),
            )),
            None => {
                let limit = self.batch.cached.object.max_failed_percent();
                let verdict = if requests.has_too_many_failed(limit) {
                    format!("{failed} failed, which is more than maxFailedPercent, {limit}")
                } else {
                    "every request failed".to_owned()
                };
                let first = first_error.unwrap_or("in that file");
                let message = format!("{answered}: {verdict}; the first is {first}");
                Err(Failure::new(Reason::TooManyFailedRequests, message))
            }
        });
        self.draft.status.requests = requests;
        self.draft.status.first_error = first_error.filter(|_| failed > 0).map(str::to_owned);
        self.draft.status.output = Some(Published { uri });
    }

    /// Whether the task was to publish and found lines missing, and the job has a retry left.
    fn may_answer_again(&self, task: &InferenceTask, report: &Report) -> bool {
        super::is_finalize(task)
            && (report.batch.as_ref()).is_some_and(|said| !said.missing.is_empty())
            && self.record.stopped.is_none()
            && self.record.retries < self.batch.cached.object.retry_limit()
    }

    fn answer_again(&mut self, report: &Report, failure: &Failure) {
        let missing = report.batch.iter().flat_map(|said| &said.missing);
        let missing: Spans = missing.copied().collect();
        self.done = (self.done.ranges().flat_map(|done| missing.gaps(done))).collect();
        self.record.failed = self.record.failed.min(self.done.requests());
        self.record.retries += 1;
        let message = format!("answering {} requests again: {failure}", missing.requests());
        self.draft.announce(true, failure.reason.as_str(), &message);
    }

    fn failed(&mut self, task: &InferenceTask, report: &Report, failure: &Failure) {
        let view = self.batch.view;
        if let Some(fault) = health::first_fault(view, view.cache.gpus_of(task)) {
            self.draft.note_failure(&fault);
        }
        self.draft.note_failure(failure);
        let (number, Failure { reason, message }) = (task.spec.attempt, failure);
        let job = &self.batch.cached.object;
        if let Some(range) = task.range()
            && isolation::may_blame_request(job, task, report, reason)
        {
            let first = committed(task).end;
            let was_alone = task.spec.work.isolated && range.len() == 1;
            let unanswered = Range { first, ..range };
            isolation::note_crash(&mut self.draft.status, unanswered, was_alone, reason);
            let wait = retry::back_off(1, reason.as_str());
            return self.go_on_after(wait, reason, &isolation::explain(message));
        }
        let limit = job.retry_limit();
        if !self.may_retry(task, reason, limit) {
            if self.batch.done.requests() == 0
                && !self.is_ending()
                && quality::can_give_way(&self.batch.cached.object, reason)
            {
                self.outgrown = Some(failure.clone());
                return;
            }
            let message = match reason.disposition() {
                Disposition::Retried => {
                    format!("gave up at attempt {number}, since retryLimit is {limit}: {message}")
                }
                _ => message.clone(),
            };
            return self.give_up(task, Failure::new(reason.clone(), message));
        }

        // Tasks that fail together count as one failure.
        self.record.failures_in_a_row = self.batch.record.failures_in_a_row.saturating_add(1);
        let failures = self.failures_since_progress(task);
        let wait = retry::back_off(failures.max(self.record.failures_in_a_row), reason.as_str());
        let message = format!("attempt {number} failed; retrying in {wait:#}: {message}");
        self.go_on_after(wait, reason, &message);
    }

    fn go_on_after(&mut self, wait: SignedDuration, reason: &Reason, message: &str) {
        self.record
            .not_before
            .take_if(|_| self.record.stopped.is_none());
        self.wait_at_least(wait);
        if self.batch.live.is_empty() {
            self.draft.unplace(reason.as_str(), message);
        }
        self.draft.announce(true, reason.as_str(), message);
    }

    /// While other GPUs succeed, one that keeps failing must still be tried less and less often.
    fn failures_since_progress(&self, task: &InferenceTask) -> u32 {
        let worker_stats = &self.batch.view.history.worker_stats;
        let since = worker_stats
            .last_progress_on(uid(&*self.batch.cached.object), task)
            .map(Time);
        let failed = self.draft.status.attempts.iter().filter(|a| a.has_failed());
        let here =
            failed.filter(|attempt| attempt.gpus == task.spec.gpus && attempt.ended_at >= since);
        u32::try_from(here.count()).unwrap_or(u32::MAX)
    }

    /// Spends a retry if the failure costs one.
    fn may_retry(&mut self, task: &InferenceTask, reason: &Reason, limit: u32) -> bool {
        let record = &mut self.record;
        // Giving up would not help: what is done could not be published either.
        let awaits_storage = matches!(
            reason,
            Reason::StorageFull | Reason::StorageUnavailable | Reason::StorageAccessDenied
        );
        if awaits_storage
            && record.pinned.is_some()
            && record.stopped.is_none()
            && self.stop.is_none()
        {
            return true;
        }
        let Some(range) = task.range() else {
            // A job that is to end must, even if its Secret has gone and no worker can start.
            let must_end = record.stopped.is_some() || self.stop.is_some();
            let reason = match reason {
                Reason::WorkerNotStarted if must_end => &Reason::WorkerLost,
                reason => reason,
            };
            let spent = retry::spend(record.retries, limit, reason);
            return spent.inspect(|&spent| record.retries = spent).is_some();
        };
        let first = committed(task).end;
        let range = Range { first, ..range };
        let overlaps = |s: &&RangeRetries| s.range.overlaps(range);
        let before = record
            .range_retries
            .iter()
            .filter(overlaps)
            .map(|s| s.retries);
        let before = before.max().unwrap_or(0);
        let spent = retry::spend(before, limit, reason);
        if let Some(retries) = spent.filter(|&spent| spent > before) {
            (record.range_retries)
                .retain(|s| s.range.first < range.first || s.range.end > range.end);
            record.range_retries.push(RangeRetries { range, retries });
        }
        spent.is_some()
    }

    fn give_up(&mut self, task: &InferenceTask, failure: Failure) {
        match (&self.record.stopped, task.spec.work.batch.as_deref()) {
            (Some(stopped), Some(work)) if matches!(work.step, Step::Finalize { .. }) => {
                let message = format!(
                    "what was done is kept in {}, and could not be published ({failure}): {}",
                    work.working_folder(),
                    stopped.message
                );
                self.outcome = Some(Err(Failure::new(stopped.reason.clone(), message)));
            }
            _ if failure.reason == Reason::WorkerNotStarted => {
                self.stop(self.stop.cloned().unwrap_or(failure));
            }
            _ => self.stop(failure),
        }
    }

    /// The job is to fail, once it has published what was done.
    fn stop(&mut self, failure: Failure) {
        if self.outcome.is_some() || self.record.stopped.is_some() {
            return;
        }
        if self.record.pinned.is_none() {
            self.outcome = Some(Err(failure));
            return;
        }
        let message = format!("about to publish what was done: {failure}");
        self.draft.set_state(Phase::Running, "Stopping", &message);
        // No back-off holds up a job that is to end.
        let latest = Some(Time(self.draft.now.0 + LAST_COMMIT_GRACE));
        self.record
            .not_before
            .take_if(|end| Some(&*end) > latest.as_ref());
        self.wait_at_least(STOP_GRACE);
        (self.record.retries, self.record.failures_in_a_row) = (0, 0);
        self.record.stopped = Some(failure);
    }

    fn finish(self) {
        let (draft, mut record) = (self.draft, self.record);
        let goes_on = self.outcome.is_none() && record.stopped.is_none();
        if let Some(Failure { reason, message }) = self.outgrown.as_ref().filter(|_| goes_on) {
            record.last_task = self.batch.last_task;
            draft.status.batch = Some(record.into());
            return quality::give_way(draft, reason, message);
        }
        if let Some(outcome) = self.outcome {
            show::last_progress(draft);
            draft.status.batch = None;
            return match outcome {
                Ok(message) => status::succeed(draft, &message),
                Err(Failure { reason, message }) => draft.fail(reason.as_str(), &message),
            };
        }
        record.last_task = self.batch.last_task;
        record.done = self.done.ranges().collect();
        // The earliest are handed out first, so a range that always fails does reach its limit.
        (record.range_retries).retain(|setback| !self.done.covers(setback.range));
        record.range_retries.sort_by_key(|setback| setback.range);
        record
            .range_retries
            .truncate(BatchRecord::MAX_RANGE_RETRIES);
        isolation::forget_done(&mut draft.status, |range| self.done.covers(range));
        draft.status.batch = Some(record.into());
    }
}

/// How many of the requests that a report covers were not known to be done. Where two ranges
/// overlap, both reports count the same answers.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub new: u64,
    pub all: u64,
}

impl Share {
    pub fn of(self, count: u64) -> u64 {
        let share = (u128::from(count) * u128::from(self.new)).checked_div(self.all.into());
        share.map_or(0, |share| u64::try_from(share).unwrap_or(u64::MAX))
    }
}
