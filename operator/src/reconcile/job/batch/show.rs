//! What a batch's status shows of the work under way.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use warmset_core::{Reason, Report, Requests, Spans, Stage, Step};
use warmset_crds::condition::{COMPLETE, PLACED};
use warmset_crds::{Attempt, BatchProgress, InferenceTask, Phase};

use super::count::Share;
use super::{Batch, End, committed};
use crate::meta::uid;
use crate::reconcile::job::draft::{Draft, round_to_milliseconds};
use crate::reconcile::job::priority;
use crate::reconcile::job::status::{self, State};
use crate::reconcile::worker::progress::Progress;

/// The status lists this many of the latest attempts that failed, and as many of the rest.
const LISTED_OF_EACH: usize = 4;
/// The whole of a failure's message is in its Event.
const MAX_LISTED_MESSAGE_BYTES: usize = 320;

pub fn list_ended(draft: &mut Draft, task: &InferenceTask, report: &Report, end: &End) {
    let (reason, message) = match end {
        End::Succeeded => (status::SUCCEEDED, None),
        End::Failed(failure) => (failure.reason.as_str(), Some(failure.message.as_str())),
        End::Preempted(message) => (Reason::Preempted.as_str(), Some(message.as_str())),
        End::Withdrawn(reason) => (reason.as_str(), None),
    };
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_LISTED_MESSAGE_BYTES)].to_owned();
    let attempt = Attempt {
        ended_at: Some(draft.now.clone()),
        reason: Some(reason.to_owned()),
        message: message.map(cut),
        ..status::attempt(task, report)
    };
    if draft.status.conditions.iter().all(|c| c.type_ != PLACED) {
        status::show_placed(draft, task);
    }
    if draft
        .status
        .attempts
        .iter()
        .all(|a| a.number != attempt.number)
    {
        priority::announce_preempting(draft, task);
    }
    list(&mut draft.status.attempts, attempt);
}

fn list(attempts: &mut Vec<Attempt>, attempt: Attempt) {
    attempts.retain(|listed| listed.number != attempt.number);
    let has_failed = attempt.has_failed();
    let at = attempts.partition_point(|listed| listed.number < attempt.number);
    attempts.insert(at, attempt);
    let is_alike = |listed: &Attempt| listed.has_failed() == has_failed;
    if attempts.iter().filter(|a| is_alike(a)).count() > LISTED_OF_EACH
        && let Some(oldest) = attempts.iter().position(is_alike)
    {
        attempts.remove(oldest);
    }
}

/// Whether the job is doing something else than its status says.
pub fn has_news(batch: &Batch) -> bool {
    let shown = batch.cached.object.condition(COMPLETE);
    foremost(batch).is_some_and(|(_, state)| shown.is_none_or(|c| c.reason != state.reason))
}

/// Call it after the tasks that have ended are counted.
pub fn live_tasks(draft: &mut Draft, batch: &Batch) {
    // A task that vanished has no end to show.
    (draft.status.attempts).retain(|attempt| attempt.ended_at.is_some());
    for (cached, _) in batch.live.iter().rev().take(LISTED_OF_EACH) {
        let report = cached.object.status.clone().unwrap_or_default().bounded();
        let attempt = status::attempt(&cached.object, &report);
        if (batch.cached.object.attempts().iter()).all(|a| a.number != attempt.number) {
            priority::announce_preempting(draft, &cached.object);
        }
        list(&mut draft.status.attempts, attempt);
    }
    if batch.record.pinned.is_some() {
        count_requests(draft, batch);
    }
    if let Some((task, state)) = foremost(batch) {
        if draft.raised(PLACED).is_none() {
            status::show_placed(draft, task);
        }
        state.show(draft);
    }
}

pub fn last_progress(draft: &mut Draft) {
    let status = &mut draft.status;
    status.attempts.retain(|attempt| attempt.ended_at.is_some());
    let percent = percent(status.requests.completed, status.requests.total);
    status.progress = status.progress.take().map(|progress| BatchProgress {
        percent: progress.percent.max(percent),
        ..BatchProgress::default()
    });
}

/// The live task that has come furthest, and what the job is doing by it.
fn foremost<'a>(batch: &Batch<'a>) -> Option<(&'a InferenceTask, State)> {
    let is_loaded =
        |task: &InferenceTask| (task.status.as_ref()).is_some_and(|r| r.stage != Stage::Loading);
    let rank = |task, progress: &Progress| match progress {
        Progress::Working if is_loaded(task) => 0,
        Progress::Working => 1,
        Progress::OutOfContact(_) => 2,
        Progress::Assigned(_) => 3,
        Progress::Stuck(_) => 4,
        Progress::Starting(_) => 5,
        Progress::Queued | Progress::Ended(_) => 6,
    };
    let tasks = batch
        .live
        .iter()
        .map(|(task, progress)| (&*task.object, progress));
    let (task, progress) = tasks.min_by_key(|&(task, progress)| rank(task, progress))?;
    let running = |reason, message: &str| State::new(Phase::Running, reason, message.to_owned());
    let was_generating = || {
        let shown = batch.cached.object.condition(COMPLETE);
        shown.is_some_and(|shown| shown.reason == status::GENERATING)
    };
    let generating = || running(status::GENERATING, "answering the input's requests");
    let state = match (task.step()?, progress) {
        (Step::Prepare {}, Progress::Working | Progress::Assigned(_)) => {
            running("Preparing", "reading the input, and checking the output")
        }
        (Step::Finalize { .. }, Progress::Working | Progress::Assigned(_)) => {
            running("Publishing", "joining the answers into one file")
        }
        (_, Progress::Working) if is_loaded(task) => generating(),
        // The moment between two ranges is not worth a write.
        (_, Progress::Assigned(_)) if was_generating() => generating(),
        _ => State::of(task, progress)?,
    };
    Some((task, state))
}

fn count_requests(draft: &mut Draft, batch: &Batch) {
    let Some(record) = &draft.status.batch else {
        return;
    };
    let mut done: Spans = record.done.iter().copied().collect();
    let mut failed = record.failed;
    let live = batch.live.iter().map(|(task, _)| &*task.object);
    for task in live.chain(batch.ended.iter().map(|&(task, _)| task)) {
        if let Some(Report { requests, .. }) = task.status {
            let (new, all) = (done.insert(committed(task)), requests.done());
            failed += Share { new, all }.of(requests.failed);
        }
    }
    let requests = Requests {
        completed: done.requests().saturating_sub(failed),
        failed,
        ..draft.status.requests
    };

    let ranges = batch
        .live
        .iter()
        .filter(|(task, _)| task.object.range().is_some());
    let gpus: BTreeSet<_> = ranges.map(|(task, _)| task.object.gpu()).collect();
    let live = batch
        .live_ranges()
        .map(|(task, first_seen, _)| (task, first_seen));
    let (stats, job) = (&batch.view.history.worker_stats, uid(&*batch.cached.object));
    let rate = stats.requests_per_second(job, live, batch.view.clock.now);
    let progress = BatchProgress {
        percent: percent(requests.done(), requests.total),
        workers: u32::try_from(gpus.len()).unwrap_or(u32::MAX),
        requests_per_second: (rate > 0.0).then(|| round_to_milliseconds(rate)),
        expected_finish: None,
    };
    // The expected finish moves with the clock, which is no reason for a write.
    let shown = draft.status.progress.clone().map(|shown| BatchProgress {
        expected_finish: None,
        ..shown
    });
    if requests != draft.status.requests || shown.as_ref() != Some(&progress) {
        let left = time_for(requests.total.saturating_sub(requests.done()), rate);
        let finish = left.and_then(|left| draft.now.0.checked_add(left).ok());
        draft.status.requests = requests;
        draft.status.progress = Some(BatchProgress {
            expected_finish: finish.map(Time),
            ..progress
        });
    }
}

#[expect(clippy::cast_precision_loss, reason = "it is an estimate")]
fn time_for(requests: u64, per_second: f64) -> Option<SignedDuration> {
    SignedDuration::try_from_secs_f64(requests as f64 / per_second).ok()
}

fn percent(part: u64, whole: u64) -> u32 {
    let percent = part.saturating_mul(100).checked_div(whole).unwrap_or(0);
    u32::try_from(percent.min(100)).unwrap_or_default()
}
