//! How long jobs wait and models take to load, and how jobs, attempts and writes end.
//!
//! No label here names a namespace, and nearly every series is there from the start, since
//! Prometheus sees no rise in a counter that first appears at 1.

use jiff::{SignedDuration, Timestamp};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Registry, Unit};
use warmset_core::{Priority, Reason, Report, Start, Step, Tier};
use warmset_crds::condition::{COMPLETE, FAILED, SUSPENDED};
use warmset_crds::{Attempt, InferenceJob, InferenceJobStatus, InferenceTask, Phase};

use super::Meter;
use crate::cache::derived::CachedJob;
use crate::executor::write::{Outcome, Write};
use crate::meta::created;

/// Bucket bounds in seconds. They span a warm job to a backlog, and a wake to a large download.
const BUCKETS: [f64; 13] = [
    0.01, 0.05, 0.25, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0,
];
/// Stands for a reason that a worker gave and this release does not know.
const OTHER_REASON: &str = "Other";

type Label = [(&'static str, String); 1];
type Times = Family<Label, Histogram, fn() -> Histogram>;

/// Metrics that differ in one label.
struct By<F> {
    key: &'static str,
    family: F,
}

impl By<Family<Label, Counter>> {
    fn new<'a>(key: &'static str, values: impl IntoIterator<Item = &'a str>) -> Self {
        let family = Family::default();
        for value in values {
            drop(family.get_or_create(&[(key, value.to_owned())]));
        }
        Self { key, family }
    }

    fn count(&self, value: &str) {
        (self.family.get_or_create(&[(self.key, value.to_owned())])).inc();
    }
}

impl By<Times> {
    fn timed(key: &'static str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        let family = Times::new_with_constructor(|| Histogram::new(BUCKETS));
        for value in values {
            drop(family.get_or_create(&[(key, value.to_string())]));
        }
        Self { key, family }
    }

    fn observe(&self, value: &str, seconds: f64) {
        (self.family.get_or_create(&[(self.key, value.to_owned())])).observe(seconds.max(0.0));
    }
}

pub(super) struct Outcomes {
    waits: By<Times>,
    loads: By<Times>,
    starts: By<Family<Label, Counter>>,
    succeeded: Counter,
    failed: By<Family<Label, Counter>>,
    interrupted: By<Family<Label, Counter>>,
    writes: By<Family<Label, Counter>>,
}

impl Outcomes {
    pub fn new(registry: &mut Registry) -> Self {
        let reasons = || Reason::KNOWN.iter().map(Reason::as_str);
        let all = Self {
            waits: By::timed("priority", Priority::ALL),
            loads: By::timed("from", ["Gpu", "Host", "Disk", "Source"]),
            starts: By::new("start", ["Warm", "Cold"]),
            succeeded: Counter::default(),
            failed: By::new("reason", reasons()),
            interrupted: By::new("reason", reasons()),
            writes: By::new("outcome", ["Written", "Stale", "Refused", "Unanswered"]),
        };
        let help = "Time from a job's creation to its first placement";
        registry.register_with_unit("job_wait", help, Unit::Seconds, all.waits.family.clone());
        let help = "Time to fetch and load a model that was not ready on its GPU";
        registry.register_with_unit("model_load", help, Unit::Seconds, all.loads.family.clone());
        registry.register(
            "jobs_succeeded",
            "Jobs that succeeded",
            all.succeeded.clone(),
        );
        for (name, help, counters) in [
            ("job_starts", "Starts of jobs on a worker", &all.starts),
            ("jobs_failed", "Jobs that failed", &all.failed),
            ("attempts_failed", "Attempts cut short", &all.interrupted),
            ("operator_writes", "Writes to the API server", &all.writes),
        ] {
            registry.register(name, help, counters.family.clone());
        }
        all
    }

    fn status_written(&self, old: &InferenceJob, new: &InferenceJobStatus) {
        let had_ended = |attempt: &Attempt| {
            let mut before = old.attempts().iter();
            before.any(|old| old.number == attempt.number && old.ended_at.is_some())
        };
        let failures = (new.attempts.iter()).filter(|a| a.message.is_some() && !had_ended(a));
        for reason in failures.filter_map(|attempt| attempt.reason.as_deref()) {
            self.interrupted.count(known(reason));
        }
        match new.phase {
            _ if old.phase().is_finished() => {}
            Phase::Succeeded => drop(self.succeeded.inc()),
            Phase::Failed => self.failed.count(shown_reason(new).unwrap_or(FAILED)),
            Phase::Pending | Phase::Running | Phase::Suspended => {}
        }
    }
}

impl Meter {
    /// Call it when a job's first task appears.
    pub fn job_placed(&self, job: &CachedJob, priority: Priority, now: Timestamp) {
        // A creation time is stored without its fraction of a second, which the watch supplies.
        let whole = created(&*job.object);
        let arrival = (job.first_seen).clamp(whole, whole + SignedDuration::from_secs(1));
        let waited = now.duration_since(arrival.max(pending_since(&job.object)));
        (self.0.outcomes.waits).observe(&priority.to_string(), waited.as_secs_f64());
    }

    /// Counts a task's load and its start, once its model is ready.
    pub(super) fn count_start(&self, old: Option<&InferenceTask>, new: &InferenceTask) {
        let loaded = |task: &InferenceTask| {
            let report: &Report = task.status.as_ref()?;
            Some((report.start?, report.loaded_from, report.load_seconds?))
        };
        let (None, Some((start, from, seconds))) = (old.and_then(loaded), loaded(new)) else {
            return;
        };
        let outcomes = &self.0.outcomes;
        if start == Start::Cold {
            let from = from.map_or("Source", |tier| match tier {
                Tier::Gpu => "Gpu",
                Tier::Host => "Host",
                Tier::Disk => "Disk",
            });
            outcomes.loads.observe(from, seconds);
        }
        // A batch's later ranges would make any fleet look warm.
        let starts_job = match new.step() {
            None => !new.is_prefetch(),
            Some(step) => matches!(step, Step::Run { range, .. } if range.first == 0),
        };
        if starts_job {
            outcomes.starts.count(match start {
                Start::Warm => "Warm",
                Start::Cold => "Cold",
            });
        }
    }

    /// A status is written only over the one that it was decided from, so nothing counts twice.
    pub fn wrote(&self, write: &Write, outcome: &Outcome) {
        let outcomes = &self.0.outcomes;
        outcomes.writes.count(match outcome {
            Outcome::Written => "Written",
            Outcome::Stale => "Stale",
            Outcome::Refused(_) => "Refused",
            Outcome::Unknown(_) => "Unanswered",
        });
        if let (Write::SetStatus { job, status, .. }, Outcome::Written) = (write, outcome) {
            outcomes.status_written(job, status);
        }
    }
}

/// What a job is doing, or why it waits or failed. No worker can invent a value.
pub fn shown_reason(status: &InferenceJobStatus) -> Option<&str> {
    let shown = status.conditions.iter().find(|c| c.type_ == COMPLETE)?;
    let mut failures = status.attempts.iter().filter(|a| a.has_failed());
    let is_a_workers = failures.any(|attempt| attempt.reason.as_ref() == Some(&shown.reason));
    Some(if is_a_workers {
        known(&shown.reason)
    } else {
        &shown.reason
    })
}

fn known(reason: &str) -> &'static str {
    let mut known = Reason::KNOWN.iter().map(Reason::as_str);
    known.find(|&name| name == reason).unwrap_or(OTHER_REASON)
}

pub fn name(phase: Phase) -> &'static str {
    match phase {
        Phase::Pending => "Pending",
        Phase::Running => "Running",
        Phase::Suspended => "Suspended",
        Phase::Succeeded => "Succeeded",
        Phase::Failed => "Failed",
    }
}

/// When the job was created or resumed, or its last attempt ended.
pub fn pending_since(job: &InferenceJob) -> Timestamp {
    let resumed = (job.condition(SUSPENDED)).map(|shown| &shown.last_transition_time);
    let ends = job.attempts().iter().flat_map(|attempt| &attempt.ended_at);
    (ends.chain(resumed).map(|time| time.0)).fold(created(job), Timestamp::max)
}
