//! A job's next status, and the Events that go with it.
//!
//! Each function gives `None` if the status is already so. Usage is added only in the write that
//! ends its attempt, and an attempt that has ended is never folded again, so nothing counts twice.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use warmset_core::{Failure, Reason, Report, Stage, Step, Workload};
use warmset_crds::condition::{COMPLETE, DEGRADED, OUT_OF_MEMORY, PLACED};
use warmset_crds::{Attempt, InferenceJob, InferenceTask, Phase};
use warmset_placement::{Obstacle, Wait};

use super::draft::{Draft, round_to_milliseconds};
use super::ending::{end_attempt, end_task, start_again};
use super::halt::{self, Halt};
use super::{priority, resume, retry};
use crate::cache::derived::CachedJob;
use crate::cache::ooms::Cooldown;
use crate::executor::write::Write;
use crate::meta::created;
use crate::reconcile::clock::Clock;
use crate::reconcile::view::View;
use crate::reconcile::worker::health;
use crate::reconcile::worker::progress::Progress;

pub const INVALID_REQUEST: &str = "InvalidRequest";
pub const QUEUED: &str = "Queued";
pub const GENERATING: &str = "Generating";
pub const WORKER_REFUSED: &str = "WorkerRefused";
pub const SUCCEEDED: &str = "Succeeded";
/// A new job or task is left alone for this long, so that a quick job's only status is its last.
pub const QUIET_START: SignedDuration = SignedDuration::from_millis(200);
/// A waiting job's message is refreshed no oftener than this, or a flapping node would rewrite the
/// whole queue again and again.
const RECOUNT_INTERVAL: SignedDuration = SignedDuration::from_secs(5);
/// A long queue is refreshed more slowly still, at one job in this time.
const RECOUNT_INTERVAL_PER_JOB: SignedDuration = SignedDuration::from_millis(200);
/// A queued job may pass from one of these to another each time that a GPU comes free.
const QUEUE_REASONS: [&str; 4] = [NO_GPU, AWAITING_GPU, AT_GPU_LIMIT, WORKER_REFUSED];
const NO_GPU: &str = "NoGpuAvailable";
const AWAITING_GPU: &str = "AwaitingBetterGpu";
const AT_GPU_LIMIT: &str = "AtGpuLimit";

/// The job stays pending, as one of `queued`.
pub fn wait(cached: &CachedJob, wait: &Wait, queued: usize, clock: &Clock) -> Option<Write> {
    let reason = match wait {
        Wait::RuledOut(tally) if tally.fits_nowhere() => Reason::InsufficientGpuMemory.as_str(),
        Wait::RuledOut(_) => NO_GPU,
        Wait::Sooner { .. } | Wait::Behind { .. } => AWAITING_GPU,
        Wait::AtLimit { .. } => AT_GPU_LIMIT,
        Wait::UnknownGpu { .. } => "UnknownGpu",
    };
    // Every queued job comes here on every decision, so leave before making any text.
    if !is_due(cached, reason, queued, clock) {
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
    if shown(&cached.object, reason).is_some_and(|shown| shown.message == message) {
        return None;
    }
    let mut draft = Draft::new(&cached.object, clock.now);
    draft.unplace(reason, &message);
    // Queueing is no news.
    if !wait.clears_by_itself() {
        draft.warn_once();
        if let (Wait::RuledOut(tally), None) = (wait, draft.raised(DEGRADED)) {
            if tally.count(Obstacle::Degraded) > 0 {
                draft.raise(DEGRADED, Reason::GpuDegraded.as_str(), &message);
            } else if tally.count(Obstacle::Unhealthy) > 0 {
                draft.raise(DEGRADED, Reason::GpuUnhealthy.as_str(), &message);
            }
        }
    }
    draft.finish()
}

/// The job stays pending until someone fixes something, as one of `queued`.
pub fn hinder(
    cached: &CachedJob,
    reason: &str,
    message: &str,
    queued: usize,
    clock: &Clock,
) -> Option<Write> {
    if !is_due(cached, reason, queued, clock) {
        return None;
    }
    let mut draft = Draft::new(&cached.object, clock.now);
    draft.unplace(reason, message);
    draft.warn_once();
    draft.finish()
}

/// The job stays pending until its model has cooled down, as one of `queued`.
pub fn cool_down(
    cached: &CachedJob,
    cooldown: Cooldown,
    queued: usize,
    clock: &Clock,
) -> Option<Write> {
    const REASON: &str = "ModelCoolingDown";
    if !is_due(cached, REASON, queued, clock) {
        return None;
    }
    let Cooldown {
        gpus: [first, second],
        end,
    } = cooldown;
    let seconds = clock.now.duration_until(end).as_secs_f64().ceil();
    let message = format!(
        "the model ran out of memory on {first} and {second}, so it is not placed for another \
         {seconds} s, until {end:.0}: use a smaller variant of it, or a lower model.contextLength"
    );
    let mut draft = Draft::new(&cached.object, clock.now);
    draft.unplace(REASON, &message);
    draft.raise(OUT_OF_MEMORY, REASON, &message);
    draft.finish()
}

fn shown<'a>(job: &'a InferenceJob, reason: &str) -> Option<&'a Condition> {
    (job.condition(COMPLETE)).filter(|shown| {
        shown.reason == reason && shown.observed_generation == job.metadata.generation
    })
}

/// Whether it is time to say, or to say afresh, that the job waits for `reason`.
fn is_due(cached: &CachedJob, reason: &str, queued: usize, clock: &Clock) -> bool {
    let shows = |reason: &&str| shown(&cached.object, reason).is_some();
    let spread = RECOUNT_INTERVAL_PER_JOB * i32::try_from(queued).unwrap_or(i32::MAX);
    let interval = if shows(&reason) {
        RECOUNT_INTERVAL.max(spread)
    } else if QUEUE_REASONS.contains(&reason) && QUEUE_REASONS.iter().any(shows) {
        QUIET_START.max(spread)
    } else {
        QUIET_START
    };
    clock.has_reached(cached.last_changed + interval)
}

/// The job backs off. Its last GPU may have turned out to be sick since the attempt was folded.
pub fn back_off(view: View, job: &Arc<InferenceJob>) -> Option<Write> {
    let gpus = job.attempts().last()?.gpus.iter().map(String::as_str);
    let fault = health::first_fault(view, gpus)?;
    let mut draft = Draft::new(job, view.clock.now);
    draft.note_failure(&fault);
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

/// Holds, ends or resumes a job with inline prompts. Its task, if it has one, is cut short.
pub fn halt(
    job: &Arc<InferenceJob>,
    task: Option<&InferenceTask>,
    halt: Option<&Halt>,
    now: Timestamp,
) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    if let Some(task) = task {
        let report = resume::whole_report(job, task);
        record_attempt(&mut draft, task, &report);
        draft.add_usage(report.usage);
    }
    let status = &mut draft.status;
    if let Some(open) = status.attempts.last_mut().filter(|a| a.ended_at.is_none()) {
        open.ended_at = Some(Time(now));
        open.reason = halt.map(|halt| halt.reason().to_owned());
    }
    status.requests = resume::count(&status.results, status.requests.total);
    halt::show_suspension(&mut draft, matches!(halt, Some(Halt::Suspend)));
    if let Some(Halt::Stop(Failure { reason, message })) = halt {
        draft.unplace(reason.as_str(), message);
        draft.fail(reason.as_str(), message);
    }
    draft.finish()
}

/// The attempt under way has lost its task.
pub fn abandon(job: &Arc<InferenceJob>, failure: Failure, now: Timestamp) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    let report = Report {
        results: resume::kept(job).to_vec(),
        ..Report::default()
    };
    end_attempt(&mut draft, job.retry_limit(), report, Err(failure));
    draft.finish()
}

/// Brings the job up to date with the task of its current attempt.
pub fn fold(
    view: View,
    job: &Arc<InferenceJob>,
    task: &InferenceTask,
    progress: Progress,
) -> Option<Write> {
    let mut report = resume::whole_report(job, task);
    let mut draft = Draft::new(job, view.clock.now);
    record_attempt(&mut draft, task, &report);
    if !retry::has_open_attempt(job) {
        priority::announce_preempting(&mut draft, task);
        show_placed(&mut draft, task);
    }
    draft.note_report(&report, &task.spec.gpus.join(", "));
    if resume::is_of_other_revision(job, &report) {
        start_again(&mut draft, &report);
    } else if let Progress::Ended(mut verdict) = progress {
        let is_answered = report.results.len() == job.spec.input.prompts.len();
        if is_answered
            && verdict
                .as_ref()
                .is_err_and(|f| f.reason == Reason::Preempted)
        {
            (verdict, report.failure) = (Ok(()), None);
        }
        if verdict.is_err()
            && let Some(fault) = health::first_fault(view, view.cache.gpus_of(task))
        {
            draft.note_failure(&fault);
        }
        let verdict = verdict.map_err(Failure::bounded);
        end_task(&mut draft, task, report, verdict);
    } else if let Some(state) = State::of(task, &progress) {
        state.show(&mut draft);
    }
    draft.finish()
}

pub fn show_placed(draft: &mut Draft, task: &InferenceTask) {
    let placed = format!("placed on {}: {}", task.spec.gpus.join(", "), task.spec.why);
    draft.set_condition(PLACED, true, PLACED, &placed);
    draft.announce(false, PLACED, &placed);
}

/// What a job with a task is doing.
pub struct State {
    phase: Phase,
    pub reason: &'static str,
    message: String,
    is_trouble: bool,
}

impl State {
    pub fn new(phase: Phase, reason: &'static str, message: String) -> Self {
        Self {
            phase,
            reason,
            message,
            is_trouble: false,
        }
    }

    /// `None` if the task has ended.
    pub fn of(task: &InferenceTask, progress: &Progress) -> Option<Self> {
        let gpus = task.spec.gpus.join(", ");
        let is_loading = (task.status.as_ref()).is_none_or(|report| report.stage == Stage::Loading);
        let (phase, reason, message) = match progress {
            Progress::Starting(why) => (Phase::Pending, "StartingWorker", why.clone()),
            Progress::Stuck(why) => (Phase::Pending, "WorkerStuck", why.clone()),
            Progress::Assigned(why) => (Phase::Running, "Assigned", why.clone()),
            Progress::Queued => {
                let message = format!("waiting for the tasks ahead of it on {gpus}");
                (Phase::Pending, QUEUED, message)
            }
            Progress::OutOfContact(why) => (Phase::Running, "OutOfContact", why.clone()),
            Progress::Working if is_loading => {
                let message = format!("fetching and loading the model on {gpus}");
                (Phase::Running, "LoadingModel", message)
            }
            Progress::Working if task.spec.work.workload == Workload::Embedding => {
                (Phase::Running, GENERATING, format!("embedding on {gpus}"))
            }
            Progress::Working => (Phase::Running, GENERATING, format!("generating on {gpus}")),
            Progress::Ended(_) => return None,
        };
        Some(Self {
            is_trouble: matches!(progress, Progress::Stuck(_) | Progress::OutOfContact(_)),
            ..Self::new(phase, reason, message)
        })
    }

    pub fn show(&self, draft: &mut Draft) {
        draft.set_state(self.phase, self.reason, &self.message);
        if self.is_trouble {
            draft.warn_once();
        }
    }
}

/// The task as an attempt that has not ended.
pub fn attempt(task: &InferenceTask, report: &Report) -> Attempt {
    Attempt {
        number: task.spec.attempt,
        step: task.step().map(|step| match step {
            Step::Prepare {} => "Prepare".to_owned(),
            Step::Run { range, .. } => format!("Run {range}"),
            Step::Finalize { .. } => "Finalize".to_owned(),
        }),
        gpus: task.spec.gpus.clone(),
        worker: task.spec.worker.clone(),
        why: task.spec.why.clone(),
        preempting: task.spec.preempts.is_some(),
        start: report.start,
        in_place: report.in_place,
        load_seconds: report.load_seconds.map(round_to_milliseconds),
        placed_at: Time(created(task)),
        ended_at: None,
        reason: None,
        message: None,
    }
}

fn record_attempt(draft: &mut Draft, task: &InferenceTask, report: &Report) {
    let status = &mut draft.status;
    status.attempts.retain(|attempt| attempt.ended_at.is_some());
    status.attempts.push(attempt(task, report));
    let unlisted = status.attempts.len().saturating_sub(Attempt::MAX_LISTED);
    status.attempts.drain(..unlisted);
    status.requests.completed = report.requests.completed;
    status.requests.failed = report.requests.failed;
}

pub fn succeed(draft: &mut Draft, message: &str) {
    draft.note_success();
    draft.set_state(Phase::Succeeded, SUCCEEDED, message);
    draft.announce(false, SUCCEEDED, message);
}
