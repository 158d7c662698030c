//! One device's recorded faults, and whether they keep it out of service. It does no I/O and reads no clock.

use std::time::Duration;

use jiff::{Timestamp, TimestampRound, Unit};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use warmset_core::Reason;
use warmset_core::health::{FAILURES_TO_DEGRADE, MAX_RECENT_OOMS, OOM_LIFETIME};
use warmset_core::limits::MAX_QUEUED_TASKS;
use warmset_crds::{InferenceTask, Oom};

use super::blame::Finding;
use super::checks::{Cause, Counters};
use super::options::Timeouts;

/// The reason codes in a `Gpu`'s status that do not come from a [`Cause`].
pub const REPEATED_FAILURES: &str = "RepeatedFailures";
pub const DEVICE_MISSING: &str = "DeviceMissing";

/// A fault this soon after a probe passed is one that the probe cannot find.
const RELAPSE_WINDOW: Duration = Duration::from_hours(24);
/// Each relapse doubles the wait for the first probe, this many times at most.
const MAX_DOUBLINGS: u32 = 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Faults {
    hardware: Option<HardwareFault>,
    /// When a probe last passed.
    recovered: Option<Timestamp>,
    relapses: u32,
    #[serde(flatten)]
    pub(super) counters: Counters,
    /// The failures since the last success or cooldown. With enough of them, the device is Degraded.
    failures: Vec<FailedTask>,
    pub(crate) ooms: Vec<Oom>,
    /// The UIDs of the last tasks that were counted. After a restart, a worker may report them again.
    counted_tasks: Vec<String>,
    /// The last `clearFaultsBefore` that was acted on.
    cleared_before: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HardwareFault {
    /// The first cause that needs a reset, or else the first cause. Later ones are mostly its effects.
    cause: Cause,
    /// The time of `cause`.
    first: Timestamp,
    latest: Timestamp,
    probe_failure: Option<String>,
    /// Worked out again each time that the record is loaded.
    #[serde(skip)]
    has_rebooted: bool,
}

impl HardwareFault {
    fn new(cause: Cause, time: Timestamp) -> Self {
        Self {
            cause,
            first: time,
            latest: time,
            probe_failure: None,
            has_rebooted: false,
        }
    }

    /// Such a GPU may well pass a probe, and then fail under load.
    fn awaits_reset(&self) -> bool {
        self.cause.needs_reset() && !self.has_rebooted
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct FailedTask {
    reason: Reason,
    time: Timestamp,
}

/// Why a device takes no work. Tenants may read the message, so it quotes none of them.
#[derive(Debug, PartialEq, Eq)]
pub struct Outage {
    pub reason: &'static str,
    pub message: String,
    /// Only a Degraded device has a known end to its outage.
    pub until: Option<Timestamp>,
}

impl Faults {
    pub fn outage(&self, timeouts: Timeouts) -> Option<Outage> {
        if let Some(fault) = &self.hardware {
            let HardwareFault { cause, first, .. } = fault;
            let next = match &fault.probe_failure {
                _ if fault.awaits_reset() => "It needs a reset: reboot its node, or reset the GPU \
                                              and then run `kubectl warmset clear` on it"
                    .to_owned(),
                Some(why) => format!("Its last probe failed: {why}"),
                None => "It takes work again when a probe passes, or an admin sets its \
                         spec.clearFaultsBefore"
                    .to_owned(),
            };
            return Some(Outage {
                reason: cause.reason(),
                message: warmset_core::message(&format!("{cause} at {first}. {next}")),
                until: None,
            });
        }
        let until = self.degraded_until(timeouts)?;
        let reasons: Vec<_> = self.failures.iter().map(|f| f.reason.as_str()).collect();
        Some(Outage {
            reason: REPEATED_FAILURES,
            message: format!(
                "{FAILURES_TO_DEGRADE} tasks in a row failed on it ({}), so it takes no work until {until}",
                reasons.join(", ")
            ),
            until: Some(until),
        })
    }

    pub fn takes_work(&self) -> bool {
        self.hardware.is_none() && self.degrading_failure().is_none()
    }

    fn degrading_failure(&self) -> Option<&FailedTask> {
        self.failures.get(FAILURES_TO_DEGRADE as usize - 1)
    }

    /// A status holds whole seconds, and the cooldown must not be cut short.
    fn degraded_until(&self, timeouts: Timeouts) -> Option<Timestamp> {
        let end = after(self.degrading_failure()?.time, timeouts.degraded);
        Some(floor(after(end, Duration::from_millis(999)), Unit::Second))
    }

    /// The times at which [`Self::advance`] will drop something.
    pub fn expiries(&self, timeouts: Timeouts) -> impl Iterator<Item = Timestamp> {
        let ooms = self.ooms.iter().map(|oom| after(oom.time.0, OOM_LIFETIME));
        ooms.chain(self.degraded_until(timeouts))
    }

    /// Drops the failures and the out-of-memory errors that have expired.
    pub fn advance(&mut self, now: Timestamp, timeouts: Timeouts) {
        // If the clock is set back, no wait grows longer than it was meant to be.
        let failures = self.failures.iter_mut().map(|failure| &mut failure.time);
        let fault = self.hardware.iter_mut().map(|fault| &mut fault.latest);
        for time in failures.chain(fault).filter(|time| **time > now) {
            *time = floor(now, Unit::Second);
        }
        if self.degraded_until(timeouts).is_some_and(|end| now >= end) {
            self.failures.clear();
        }
        (self.ooms).retain(|oom| now < after(oom.time.0, OOM_LIFETIME));
    }

    /// A success on a device with a clean record changes nothing, and so costs no write.
    pub fn task_ended(&mut self, task: &InferenceTask, finding: Finding, now: Timestamp) {
        let (uid, before) = (task.uid().unwrap_or_default(), self.clone());
        if !self.counted_tasks.contains(&uid) {
            self.count(task, finding, now);
        }
        if *self != before {
            self.counted_tasks.insert(0, uid);
            self.counted_tasks.truncate(MAX_QUEUED_TASKS);
        }
    }

    fn count(&mut self, task: &InferenceTask, finding: Finding, now: Timestamp) {
        let (namespace, model) = (task.worker().0, task.spec.work.model_key());
        let time = floor(now, Unit::Millisecond);
        let failure = match finding {
            Finding::Nothing => return,
            Finding::Success => {
                (self.ooms).retain(|oom| oom.namespace != namespace || oom.model != model);
                if self.takes_work() {
                    self.failures.clear();
                }
                return;
            }
            Finding::Failure(reason) => Some(reason),
            Finding::OutOfMemory {
                footprint_bytes,
                is_devices_fault,
            } => {
                let surplus = (self.ooms.len() + 1).saturating_sub(MAX_RECENT_OOMS);
                self.ooms.drain(..surplus);
                self.ooms.push(Oom {
                    namespace: namespace.to_owned(),
                    model,
                    footprint_bytes,
                    time: MicroTime(time),
                });
                is_devices_fault.then_some(Reason::CudaOutOfMemory)
            }
        };
        if let Some(reason) = failure.filter(|_| self.takes_work()) {
            self.failures.push(FailedTask { reason, time });
        }
    }

    pub fn raise(&mut self, cause: Cause, time: Timestamp) {
        // In whole seconds, a storm of alarms changes the record only once a second.
        let time = floor(time, Unit::Second);
        if let Some(fault) = &mut self.hardware {
            let latest = fault.latest.max(time);
            if cause.needs_reset() && !fault.awaits_reset() {
                *fault = HardwareFault::new(cause, time);
            }
            fault.latest = latest;
            return;
        }
        let is_relapse = (self.recovered.take()).is_some_and(|at| time < after(at, RELAPSE_WINDOW));
        self.relapses = if is_relapse {
            self.relapses.saturating_add(1)
        } else {
            0
        };
        self.failures.clear();
        self.hardware = Some(HardwareFault::new(cause, time));
    }

    /// A GPU whose fault is older than `boot_time` has been reset since.
    pub fn note_boot(&mut self, boot_time: Timestamp) {
        if let Some(fault) = &mut self.hardware {
            fault.has_rebooted = fault.first < boot_time;
        }
    }

    /// When an Unhealthy GPU has been quiet for long enough to be probed. One that awaits a reset is
    /// not probed.
    pub fn probe_from(&self, timeouts: Timeouts) -> Option<Timestamp> {
        let wait = timeouts.probe * 2u32.pow(self.relapses.min(MAX_DOUBLINGS));
        let fault = (self.hardware.as_ref()).filter(|fault| !fault.awaits_reset())?;
        Some(after(fault.latest, wait))
    }

    pub fn probed(&mut self, verdict: Result<(), String>, now: Timestamp) {
        match (&mut self.hardware, verdict) {
            (None, _) => {}
            (Some(fault), Err(why)) => fault.probe_failure = Some(why),
            (Some(_), Ok(())) => (self.hardware, self.recovered) = (None, Some(now)),
        }
    }

    /// Acts on an admin's `clearFaultsBefore`, once for each value. It holds whole seconds.
    pub fn clear_before(&mut self, limit: Timestamp) {
        if self.cleared_before.replace(limit) == Some(limit) {
            return;
        }
        let is_cleared = |time: Timestamp| time.as_second() <= limit.as_second();
        self.hardware.take_if(|fault| is_cleared(fault.latest));
        self.recovered.take_if(|time| is_cleared(*time));
        self.failures.retain(|failure| !is_cleared(failure.time));
        self.ooms.retain(|oom| !is_cleared(oom.time.0));
    }
}

fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

fn floor(time: Timestamp, unit: Unit) -> Timestamp {
    let down = TimestampRound::new().mode(jiff::RoundMode::Floor);
    time.round(down.smallest(unit)).unwrap_or(time)
}
