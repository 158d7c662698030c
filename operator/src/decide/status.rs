//! A job's next status, and the Event that goes with it.
//!
//! Each function gives `None` if the status is already so. Usage is added only in the write that
//! ends its attempt, and an attempt that has ended is never folded again, so nothing counts twice.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use warmset_core::limits::MAX_RESULT_BYTES;
use warmset_core::{Disposition, Failure, Report, Requests, Stage, message};
use warmset_crds::condition::{COMPLETE, FAILED, PLACED};
use warmset_crds::{Attempt, InferenceJob, InferenceJobStatus, InferenceTask, Phase};
use warmset_placement::Wait;

use super::progress::Progress;
use super::retry;
use crate::clock::Clock;
use crate::facts::CachedJob;
use crate::meta::created;
use crate::write::{Event, Write};

pub const INVALID_REQUEST: &str = "InvalidRequest";
pub const QUEUED: &str = "Queued";
const SUCCEEDED: &str = "Succeeded";
/// A new job or task is left alone for this long, so that a quick job's only status is its last.
pub const QUIET_START: SignedDuration = SignedDuration::from_millis(200);
/// A waiting job's message is refreshed no oftener than this, or a flapping node would rewrite the
/// whole queue again and again.
const RECOUNT_INTERVAL: SignedDuration = SignedDuration::from_secs(5);
/// A long queue is refreshed more slowly still, at one job in this time.
const RECOUNT_INTERVAL_PER_JOB: SignedDuration = SignedDuration::from_millis(50);

/// The job stays pending, as one of `queued`.
pub fn wait(cached: &CachedJob, wait: &Wait, queued: usize, clock: &Clock) -> Option<Write> {
    let job = &cached.object;
    let reason = match wait {
        Wait::RuledOut(_) => "NoGpuAvailable",
        Wait::Sooner { .. } | Wait::Behind { .. } => "AwaitingBetterGpu",
        Wait::UnknownGpu { .. } => "UnknownGpu",
    };
    // Every queued job comes here on every decision, so leave before making any text.
    let shown = (job.condition(COMPLETE)).filter(|shown| {
        shown.reason == reason && shown.observed_generation == job.metadata.generation
    });
    let due = if shown.is_some() {
        let spread = RECOUNT_INTERVAL_PER_JOB * i32::try_from(queued).unwrap_or(i32::MAX);
        cached.last_changed + RECOUNT_INTERVAL.max(spread)
    } else {
        cached.last_changed + QUIET_START
    };
    if !clock.has_reached(due) {
        return None;
    }
    let message = match wait {
        Wait::RuledOut(tally) if tally.total() == 0 => {
            "the cluster has no Gpu objects: label a node warmset.dev/enabled=true, \
             and read its device plugin's log"
                .to_owned()
        }
        _ => wait.to_string(),
    };
    if shown.is_some_and(|shown| shown.message == message) {
        return None;
    }
    let mut draft = Draft::new(job, clock.now);
    draft.unplace(reason, &message);
    // Queueing is no news.
    if !wait.clears_by_itself() {
        draft.warn_once();
    }
    draft.finish()
}

pub fn task_refused(job: &Arc<InferenceJob>, refusal: &str, now: Timestamp) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    let message = format!("the API server refused the job's task: {refusal}");
    draft.unplace("TaskRefused", &message);
    draft.warn_once();
    draft.finish()
}

/// The job cannot run as written.
pub fn reject(
    job: &Arc<InferenceJob>,
    reason: &str,
    message: &str,
    now: Timestamp,
) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    draft.unplace(reason, message);
    draft.fail(reason, message);
    draft.finish()
}

/// The attempt under way has lost its task.
pub fn abandon(job: &Arc<InferenceJob>, failure: Failure, now: Timestamp) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    draft.end_attempt(Report::default(), Err(failure));
    draft.finish()
}

/// Brings the job up to date with the task of its current attempt.
pub fn fold(
    job: &Arc<InferenceJob>,
    task: &InferenceTask,
    progress: Progress,
    now: Timestamp,
) -> Option<Write> {
    // A worker runs a tenant's model, so its report is not trusted to be small.
    let report = task.status.clone().unwrap_or_default().bounded();
    let gpus = task.spec.gpus.join(", ");
    let mut draft = Draft::new(job, now);
    draft.record_attempt(task, &report);
    let placed = format!("placed on {gpus}: {}", task.spec.why);
    draft.set_condition(PLACED, true, PLACED, &placed);
    if !retry::has_open_attempt(job) {
        draft.announce(false, PLACED, &placed);
    }

    match progress {
        Progress::Starting(why) => draft.set_state(Phase::Pending, "StartingWorker", &why),
        Progress::Stuck(why) => {
            draft.set_state(Phase::Pending, "WorkerStuck", &why);
            draft.warn_once();
        }
        Progress::Assigned(why) => draft.set_state(Phase::Running, "Assigned", &why),
        Progress::Queued => {
            let message = format!("waiting for the tasks ahead of it on {gpus}");
            draft.set_state(Phase::Pending, QUEUED, &message);
        }
        Progress::OutOfContact(why) => {
            draft.set_state(Phase::Running, "OutOfContact", &why);
            draft.warn_once();
        }
        Progress::Working if report.stage == Stage::Loading => {
            let message = format!("fetching and loading the model on {gpus}");
            draft.set_state(Phase::Running, "LoadingModel", &message);
        }
        Progress::Working => {
            draft.set_state(
                Phase::Running,
                "Generating",
                &format!("generating on {gpus}"),
            );
        }
        Progress::Ended(verdict) => draft.end_attempt(report, verdict.map_err(Failure::bounded)),
    }
    draft.finish()
}

struct Draft<'a> {
    job: &'a Arc<InferenceJob>,
    status: InferenceJobStatus,
    event: Option<Event>,
    now: Time,
}

impl<'a> Draft<'a> {
    fn new(job: &'a Arc<InferenceJob>, now: Timestamp) -> Self {
        let mut status = job.status.clone().unwrap_or_default();
        status.requests.total = job.spec.input.prompts.len() as u64;
        Self {
            job,
            status,
            event: None,
            now: Time(now),
        }
    }

    fn finish(self) -> Option<Write> {
        (self.job.status.as_ref() != Some(&self.status)).then(|| Write::SetStatus {
            job: self.job.clone(),
            status: Box::new(self.status),
            event: self.event,
        })
    }

    fn record_attempt(&mut self, task: &InferenceTask, report: &Report) {
        let status = &mut self.status;
        status.attempts.retain(|attempt| attempt.ended_at.is_some());
        status.attempts.push(Attempt {
            number: task.spec.attempt,
            gpus: task.spec.gpus.clone(),
            worker: task.spec.worker.clone(),
            why: task.spec.why.clone(),
            start: report.start,
            load_seconds: report.load_seconds.map(round_to_milliseconds),
            placed_at: Time(created(task)),
            ended_at: None,
            reason: None,
            message: None,
        });
        status.model = report.model.clone().or(status.model.take());
        status.requests.completed = report.requests.completed;
        status.requests.failed = report.requests.failed;
    }

    fn end_attempt(&mut self, report: Report, verdict: Result<(), Failure>) {
        let (usage, used) = (&mut self.status.usage, report.usage);
        usage.prompt_tokens = usage.prompt_tokens.saturating_add(used.prompt_tokens);
        usage.completion_tokens = (usage.completion_tokens).saturating_add(used.completion_tokens);
        usage.gpu_seconds = round_to_milliseconds(usage.gpu_seconds + used.gpu_seconds);
        if let Some(attempt) = self.status.attempts.last_mut() {
            let failure = verdict.as_ref().err();
            attempt.ended_at = Some(self.now.clone());
            attempt.reason = Some(failure.map_or(SUCCEEDED, |f| f.reason.as_str()).to_owned());
            attempt.message = failure.map(|failure| failure.message.clone());
        }

        let attempts = self.status.attempts.len();
        match verdict {
            Ok(()) => {
                self.status.results = report.results;
                self.succeed();
            }
            Err(Failure { reason, message })
                if retry::is_allowed(&self.status.attempts, &reason) =>
            {
                let wait = retry::back_off(&self.status.attempts);
                let message = format!("attempt {attempts} failed; retrying in {wait:#}: {message}");
                self.unplace(reason.as_str(), &message);
                self.announce(true, reason.as_str(), &message);
                (self.status.requests.completed, self.status.requests.failed) = (0, 0);
            }
            Err(Failure {
                reason,
                mut message,
            }) => {
                if reason.disposition() == Disposition::Retried {
                    message = format!("gave up after {attempts} attempts: {message}");
                }
                self.status.results = report.results;
                self.fail(reason.as_str(), &message);
            }
        }
    }

    fn succeed(&mut self) {
        let Requests {
            total, completed, ..
        } = self.status.requests;
        let answered = format!("answered {completed} of {total} prompts");
        let message = match self.status.results.iter().filter(|r| r.truncated).count() {
            0 => answered,
            cut => format!(
                "{answered}, but cut {cut} answers to keep within {} KiB: \
                 split the prompts over several jobs",
                MAX_RESULT_BYTES / 1024
            ),
        };
        self.set_state(Phase::Succeeded, SUCCEEDED, &message);
        self.announce(false, SUCCEEDED, &message);
    }

    fn fail(&mut self, reason: &str, message: &str) {
        self.set_state(Phase::Failed, reason, message);
        self.set_condition(FAILED, true, reason, message);
        self.announce(true, reason, message);
    }

    fn unplace(&mut self, reason: &str, message: &str) {
        self.set_condition(PLACED, false, reason, message);
        self.set_state(Phase::Pending, reason, message);
    }

    fn set_state(&mut self, phase: Phase, reason: &str, message: &str) {
        self.status.phase = phase;
        self.set_condition(COMPLETE, phase == Phase::Succeeded, reason, message);
    }

    fn set_condition(&mut self, type_: &str, holds: bool, reason: &str, text: &str) {
        let mut new = Condition {
            type_: type_.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message(text),
            last_transition_time: self.now.clone(),
            observed_generation: self.job.metadata.generation,
        };
        match self.status.conditions.iter_mut().find(|c| c.type_ == type_) {
            Some(old) => {
                if old.status == new.status {
                    new.last_transition_time = old.last_transition_time.clone();
                }
                *old = new;
            }
            None => self.status.conditions.push(new),
        }
    }

    /// A write has one Event, so the last announcement wins.
    fn announce(&mut self, warning: bool, reason: &str, note: &str) {
        self.event = Some(Event::new(warning, reason, note));
    }

    /// Warns of the state just set, unless the job was in it already.
    fn warn_once(&mut self) {
        let before = self.job.condition(COMPLETE).map(|c| &c.reason);
        let mut conditions = self.status.conditions.iter();
        let entered = conditions.find(|c| c.type_ == COMPLETE && Some(&c.reason) != before);
        if let Some(Condition {
            reason, message, ..
        }) = entered.cloned()
        {
            self.announce(true, &reason, &message);
        }
    }
}

/// Few digits read well, and survive JSON exactly, so that an unchanged status compares equal.
fn round_to_milliseconds(seconds: f64) -> f64 {
    (seconds * 1000.0).round() / 1000.0
}
