//! Tells a job that has no task why it waits.
//!
//! Each function returns `None` if the status already says so, or if a write is not due yet.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use warmset_core::{Failure, Reason};
use warmset_crds::InferenceJob;
use warmset_crds::condition::{COMPLETE, DEGRADED, OUT_OF_MEMORY};
use warmset_placement::{Obstacle, Wait};

use super::draft::Draft;
use super::pace::QUIET_START;
use crate::cache::derived::CachedJob;
use crate::cache::ooms::Cooldown;
use crate::executor::write::Write;
use crate::reconcile::clock::Clock;
use crate::reconcile::view::View;
use crate::reconcile::worker::health;

pub const INVALID_REQUEST: &str = "InvalidRequest";
pub const AT_POOL_LIMIT: &str = "AtPoolLimit";
pub const WAITING_FOR_NODE: &str = "WaitingForNode";
pub const GPU_QUOTA_EXCEEDED: &str = "GpuQuotaExceeded";
pub const WORKER_REFUSED: &str = "WorkerRefused";
/// A waiting job's message is refreshed at most this often. Otherwise a flapping node would rewrite
/// the whole queue again and again.
const REFRESH_INTERVAL: SignedDuration = SignedDuration::from_secs(5);
/// A long queue is refreshed more slowly: one job in this time, on average.
const REFRESH_INTERVAL_PER_JOB: SignedDuration = SignedDuration::from_millis(200);
/// A queued job may pass from one of these to another each time that a GPU comes free.
const QUEUE_REASONS: [&str; 7] = [
    NO_GPU,
    AWAITING_GPU,
    AT_GPU_LIMIT,
    AT_POOL_LIMIT,
    WAITING_FOR_NODE,
    GPU_QUOTA_EXCEEDED,
    WORKER_REFUSED,
];
const NO_GPU: &str = "NoGpuAvailable";
const AWAITING_GPU: &str = "AwaitingBetterGpu";
const AT_GPU_LIMIT: &str = "AtGpuLimit";

/// The planner has no GPU for the job. Here and below, `queued` is the number of waiting jobs.
pub fn wait(cached: &CachedJob, wait: &Wait, queued: usize, clock: &Clock) -> Option<Write> {
    let reason = match wait {
        Wait::RuledOut(tally) if tally.fits_nowhere() => Reason::InsufficientGpuMemory.as_str(),
        Wait::RuledOut(_) => NO_GPU,
        Wait::Sooner { .. } | Wait::Behind { .. } => AWAITING_GPU,
        Wait::AtLimit { .. } | Wait::WiderThanLimit { .. } => AT_GPU_LIMIT,
        Wait::OverQuota(_) | Wait::ShortOfQuota { .. } => GPU_QUOTA_EXCEEDED,
        Wait::UnknownGpu { .. } => "UnknownGpu",
    };
    // Every queued job comes here in every cycle, so return before formatting any text.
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
    // Waiting in the queue is normal, and needs no warning.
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

/// The job waits in the normal course of things, so there is no warning.
pub fn in_queue(
    cached: &CachedJob,
    reason: &str,
    message: impl FnOnce() -> String,
    queued: usize,
    clock: &Clock,
) -> Option<Write> {
    is_due(cached, reason, queued, clock).then_some(())?;
    let message = message();
    if shown(&cached.object, reason).is_some_and(|shown| shown.message == message) {
        return None;
    }
    let mut draft = Draft::new(&cached.object, clock.now);
    draft.unplace(reason, &message);
    draft.finish()
}

/// The job cannot run until someone fixes the cause that `message` names.
pub fn blocked(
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

/// The job's model ran out of memory on two GPUs, and is not placed until its cooldown ends.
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

/// Whether it is time to write, or to refresh, the message that the job waits for `reason`.
fn is_due(cached: &CachedJob, reason: &str, queued: usize, clock: &Clock) -> bool {
    let shows = |reason: &&str| shown(&cached.object, reason).is_some();
    let spread = REFRESH_INTERVAL_PER_JOB * i32::try_from(queued).unwrap_or(i32::MAX);
    let interval = if shows(&reason) {
        REFRESH_INTERVAL.max(spread)
    } else if QUEUE_REASONS.contains(&reason) && QUEUE_REASONS.iter().any(shows) {
        QUIET_START.max(spread)
    } else {
        QUIET_START
    };
    clock.has_reached(cached.last_changed + interval)
}

/// The job backs off. One of its last GPUs may have shown a fault since the attempt was counted.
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

/// Fails a job that cannot run as written.
pub fn reject(
    job: &Arc<InferenceJob>,
    reason: &str,
    message: &str,
    now: Timestamp,
) -> Option<Write> {
    let mut draft = Draft::new(job, now);
    draft.unplace(reason, message);
    draft.fail(&Failure::new(reason.to_owned().into(), message));
    draft.finish()
}
