//! What would change a job's lot, judged from its status and the GPUs.

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;
use warmset_core::Start;
use warmset_crds::condition::{DEGRADED, OUT_OF_MEMORY, PRIORITY_CAPPED};
use warmset_crds::{Attempt, Gpu, GpuState, InferenceJob, Phase};
use warmset_placement::{Obstacle, Warmth};

use super::manual;
use crate::results::state;
use crate::terminal::{age, some_of};

/// The conditions that qualify a job's state while they are true.
pub const NOTABLE: [&str; 3] = [OUT_OF_MEMORY, DEGRADED, PRIORITY_CAPPED];

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Advice {
    pub about: String,
    /// The GPUs that it concerns, where they are known, each with what it is doing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    pub fix: String,
}

impl Advice {
    fn new(about: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            about: about.into(),
            gpus: Vec::new(),
            fix: fix.into(),
        }
    }

    fn from_manual(reason: &str) -> Option<Self> {
        Some(Self::new(reason, manual::fix(reason)?))
    }

    pub fn words(&self) -> String {
        match &self.gpus[..] {
            [] => format!("{}: {}", self.about, self.fix),
            gpus => format!("{} [{}]: {}", self.about, some_of(gpus), self.fix),
        }
    }
}

/// The most pressing comes first. `gpus` is empty for someone who may not read them.
pub fn for_job(job: &InferenceJob, gpus: &[Gpu], now: Timestamp) -> Vec<Advice> {
    let (reason, message) = state(job);
    let mut all = match reason {
        _ if job.status.is_none() => vec![Advice::new(
            "no status",
            "if it lasts, the operator is not at work: `kubectl warmset doctor` says why",
        )],
        "NoGpuAvailable" => obstacles(job, message, gpus, now),
        "Suspended" => vec![Advice::new(
            reason,
            "`kubectl warmset resume` lets it go on",
        )],
        "Generating" => Vec::new(),
        _ => Advice::from_manual(reason).into_iter().collect(),
    };
    let raised = NOTABLE
        .iter()
        .filter_map(|it| job.condition(it))
        .filter(|it| it.status == "True");
    let setbacks = job
        .attempts()
        .iter()
        .rev()
        .filter(|it| it.message.is_some());
    let reasons = raised
        .map(|it| &it.reason)
        .chain(setbacks.filter_map(|it| it.reason.as_ref()));
    for advice in reasons.filter_map(|reason| Advice::from_manual(reason)) {
        if !all.contains(&advice) {
            all.push(advice);
        }
    }
    if let (Some(attempt), Phase::Running | Phase::Succeeded) = (job.attempts().last(), job.phase())
    {
        all.extend(cold_start(attempt));
        all.push(choice(job));
    }
    all
}

/// One for each count in the planner's message, as in "0 of 3 GPUs can take the job: 2 busy, 1 unhealthy".
fn obstacles(job: &InferenceJob, message: &str, gpus: &[Gpu], now: Timestamp) -> Vec<Advice> {
    let Some((_, counts)) = message.split_once("can take the job: ") else {
        return vec![Advice::new(
            "no GPUs",
            "`kubectl warmset doctor` says why there are none",
        )];
    };
    let pins = job.spec.placement.as_ref().map_or(&[][..], |it| &it.gpus);
    let allowed = || {
        gpus.iter()
            .filter(|gpu| pins.is_empty() || pins.contains(&gpu.name_any()))
    };
    let counts = counts.split(';').next().unwrap_or_default().split(", ");
    let advise = |counted: &str| {
        let (count, words) = counted.split_once(' ')?;
        let obstacle = Obstacle::ALL
            .into_iter()
            .find(|it| it.to_string() == words)?;
        let found: Vec<_> = allowed()
            .filter_map(|gpu| sign_of(obstacle, gpu, now))
            .collect();
        Some(Advice {
            about: counted.to_owned(),
            // Otherwise some of them count under a cause that a Gpu does not show.
            gpus: if count.parse() == Ok(found.len()) { found } else { Vec::new() },
            fix: match obstacle {
                Obstacle::Unschedulable => "an admin can lift that with `kubectl warmset uncordon`".to_owned(),
                Obstacle::Unhealthy => {
                    "wait for a probe to pass, or have an admin fix it and run `kubectl warmset clear`".to_owned()
                }
                _ => manual::fix(words)?,
            },
        })
    };
    counts.filter_map(advise).collect()
}

/// The GPU's name and its trouble, if it shows this obstacle and none that is checked earlier.
fn sign_of(obstacle: Obstacle, gpu: &Gpu, now: Timestamp) -> Option<String> {
    let (name, status) = (gpu.name_any(), gpu.status.as_ref()?);
    let reason = || format!("{name}: {}", status.reason.as_deref().unwrap_or_default());
    let (shown, words) = match status.state {
        GpuState::Unhealthy => (Obstacle::Unhealthy, reason()),
        _ if gpu.spec.unschedulable => (Obstacle::Unschedulable, name),
        GpuState::Degraded => (Obstacle::Degraded, reason()),
        GpuState::Generating => {
            let (holder, since) = (gpu.spec.holder.as_ref()?, status.active_since.as_ref()?);
            (
                Obstacle::Busy,
                format!("{name}: {} for {}", holder.namespace, age(since.0, now)),
            )
        }
        GpuState::Idle => return None,
    };
    (shown == obstacle).then_some(words)
}

/// An attempt's `why` ends with what its GPU had to offer.
fn cold_start(attempt: &Attempt) -> Option<Advice> {
    let had = |warmth: Warmth| attempt.why.ends_with(&warmth.to_string());
    let fix = if attempt.start != Some(Start::Cold) {
        return None;
    } else if had(Warmth::OtherNamespace) {
        "a worker serves one namespace, so teams that take turns on a GPU each start cold: keep them apart with placement.nodeSelector"
    } else if had(Warmth::OtherProfile) {
        "give jobs the same secretName, serviceAccountName and claims, and they share a worker"
    } else if had(Warmth::OtherModel) || had(Warmth::Parked) {
        "the next job for this model starts warm, unless it is evicted first: an admin can raise worker.maxResidentModels"
    } else {
        "the next job for this model starts warm, if it comes within worker.idleSeconds"
    };
    Some(Advice::new("the cold start", fix))
}

fn choice(job: &InferenceJob) -> Advice {
    let placement = job.spec.placement.clone().unwrap_or_default();
    let fix = match (
        placement.gpus.is_empty(),
        placement.node_selector.is_empty(),
    ) {
        (false, _) => "placement.gpus allows only those that it names: widen it, or leave it out",
        (_, false) => {
            "placement.nodeSelector allows only some nodes: widen it, or set another placement.policy"
        }
        _ => {
            "set placement.policy to choose in another way, or placement.gpus or placement.nodeSelector to narrow the choice"
        }
    };
    Advice::new("the choice of GPU", fix)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{A_MINUTE_AGO, NOW, attempt, condition, gpu, job};

    fn words(spec: &Value, status: &Value, gpus: &[Gpu]) -> Vec<String> {
        for_job(&job(spec, status), gpus, NOW)
            .iter()
            .map(Advice::words)
            .collect()
    }

    #[track_caller]
    fn assert_begin(words: &[String], starts: &[&str]) {
        let agree = words
            .iter()
            .zip(starts)
            .all(|(it, start)| it.starts_with(start));
        assert!(agree && words.len() == starts.len(), "{words:#?}");
    }

    #[test]
    fn a_waiting_job_gets_a_fix_for_each_count_and_the_gpus_that_are_sure() {
        let message = "0 of 5 GPUs can take the job: 1 busy, 1 marked unschedulable, 1 unhealthy, \
                       2 not in placement.gpus; it preempts nothing, yet";
        let status =
            json!({"conditions": [condition("Complete", "False", "NoGpuAvailable", message)]});
        let cordoned = json!({"unschedulable": true});
        let gpus = [
            gpu(
                "a.0",
                &json!({"holder": {"namespace": "other", "pod": "w"}}),
                &json!({"state": "Generating", "activeSince": A_MINUTE_AGO}),
            ),
            gpu("a.1", &cordoned, &json!({})),
            gpu(
                "a.2",
                &cordoned,
                &json!({"state": "Unhealthy", "reason": "XidError"}),
            ),
            gpu("b.0", &cordoned, &json!({})),
        ];
        let pinned = json!({"placement": {"gpus": ["a.0", "a.1", "a.2"]}});
        assert_begin(
            &words(&pinned, &status, &gpus),
            &[
                "1 busy [a.0: other for 60s]: wait, raise `priority`",
                "1 marked unschedulable [a.1]: an admin can",
                "1 unhealthy [a.2: XidError]: wait for a probe",
                "2 not in placement.gpus: edit",
            ],
        );
        assert!(words(&json!({}), &status, &gpus)[1].starts_with("1 marked unschedulable: "));
    }

    #[test]
    fn a_job_that_ran_is_told_of_its_setbacks_once_its_cold_start_and_its_choice() {
        let oom = json!({"reason": "CudaOutOfMemory", "message": "full"});
        let why = format!(
            "Fastest: it should finish in 1.0 s; {}",
            Warmth::OtherProfile
        );
        let status = json!({
            "phase": "Succeeded",
            "conditions": [
                condition("Complete", "True", "Succeeded", ""),
                condition("PriorityCapped", "True", "PriorityCapped", ""),
                condition("Degraded", "False", "GpuDegraded", ""),
            ],
            "attempts": [attempt(1, &oom), attempt(2, &oom), attempt(3, &json!({"start": "Cold", "why": why}))],
        });
        assert_begin(
            &words(&json!({"placement": {"gpus": ["a.0"]}}), &status, &[]),
            &[
                "PriorityCapped: lower",
                "CudaOutOfMemory: lower",
                "the cold start: give jobs the same secretName",
                "the choice of GPU: placement.gpus allows only",
            ],
        );
    }

    #[test]
    fn a_job_with_no_status_or_no_gpus_is_sent_to_the_doctor() {
        let none = condition(
            "Complete",
            "False",
            "NoGpuAvailable",
            "the cluster has no Gpu objects",
        );
        let mut job = job(&json!({}), &json!({"conditions": [none]}));
        assert!(for_job(&job, &[], NOW)[0].fix.contains("doctor"));
        job.status = None;
        assert!(for_job(&job, &[], NOW)[0].fix.contains("operator"));
    }
}
