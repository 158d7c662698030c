//! What the operator has seen happen, and no object stores. All of it is a hint: after a restart
//! decisions are worse for a while, and never wrong.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use warmset_core::{Failure, Policy, Priority, Profile, Reason, Start};
use warmset_crds::{Gpu, InferenceTask};
use warmset_placement::{Learner, Observation};

use crate::cache::Cached;
use crate::crews::Crews;
use crate::facts::{self, CachedJob};
use crate::meta::{created, since_epoch};
use crate::startup::Startups;
use crate::table::{Id, Table, id};
use crate::turns::WorkerTurns;
use crate::worker::{self, State};

/// How long departed workers and namespaces' turns are remembered.
const MEMORY: SignedDuration = SignedDuration::from_hours(1);
/// How long a worker's word on its GPU's memory goes before the device plugin's.
const REFUSAL_MEMORY: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub struct History {
    pub learner: Learner,
    pub crews: Crews,
    pub startups: Startups,
    pub turns: WorkerTurns,
    /// When each namespace was last given a GPU.
    pub last_served: HashMap<String, Timestamp>,
    /// When a namespace's job of each priority was last placed with aged levels.
    pub last_promoted: HashMap<(String, Priority), Timestamp>,
    /// The GPU that `RoundRobin` last chose.
    pub last_in_turn: Option<String>,
    /// How each worker that has lately gone ended, and when.
    departed: Table<(Failure, Timestamp)>,
    /// The workers whose credentials were refused, and when.
    denied: Table<Timestamp>,
    last_ends: HashMap<String, LastEnds>,
    refusals: HashMap<String, Refusal>,
}

/// What a GPU's worker found when it last refused a model. The device plugin cannot always tell
/// the worker's memory from that of other processes, and the worker can.
struct Refusal {
    usable_bytes: u64,
    /// What the plugin said then.
    used_by_others_bytes: u64,
    until: Timestamp,
}

/// When work last ended on a GPU.
#[derive(Clone, Copy, Default)]
pub struct LastEnds {
    pub task: Timestamp,
    /// A prefetch is no job, or guesses alone could keep a worker.
    pub job: Timestamp,
}

impl History {
    pub fn job_arrived(&mut self, cached: &CachedJob, default_policy: Policy) {
        let job = &*cached.object;
        let (Ok(model), false) = (&cached.facts.model, job.phase().is_finished()) else {
            return;
        };
        let is_confined = (job.spec.placement.as_ref()).is_some_and(|placement| {
            !placement.gpus.is_empty() || !placement.node_selector.is_empty()
        });
        let roams = facts::policy(job, default_policy) == Policy::Fastest
            && !is_confined
            && cached.facts.profile.is_plain();
        // A creation time is in whole seconds, and after a restart the first sight comes late.
        let at = (cached.first_seen).min(created(job) + SignedDuration::from_secs(1));
        (self.learner).arrived_for(id(job).0, &model.variant, roams, since_epoch(at));
    }

    /// The task has finished, or has gone without finishing.
    pub fn task_ended(&mut self, task: &InferenceTask, gpu: Option<&Gpu>, now: Timestamp) {
        let (namespace, work) = (id(task).0, &task.spec.work);
        let model = work.model_key();
        if let Some(gpu) = gpu {
            let ends = self.last_ends.entry(id(gpu).1.to_owned()).or_default();
            ends.task = now;
            if !task.is_prefetch() {
                ends.job = now;
            }
        }

        let report = task.status.clone().unwrap_or_default().bounded();
        // Until it has run, an adapter may be what fails or does not fit. Other jobs share the base.
        let has_run = report.is_finished()
            && report.failure.is_none()
            && (work.batch.is_none() || task.range().is_some());
        let tells_of_model = work.adapter.is_none() || has_run;
        if let Some(footprint) = report.footprint.filter(|_| tells_of_model) {
            (self.learner).measured(namespace, &model, footprint, since_epoch(now));
        }
        if let (Some(usable_bytes), Some(gpu)) = (report.usable_bytes, gpu) {
            let refusal = Refusal {
                usable_bytes,
                used_by_others_bytes: used_by_others_bytes(gpu),
                until: now + REFUSAL_MEMORY,
            };
            self.refusals.insert(id(gpu).1.to_owned(), refusal);
        }
        let reason = report.failure.as_ref().map(|failure| &failure.reason);
        if task.spec.profile.secret_name.is_some() && reason.is_some_and(may_be_the_secrets_fault) {
            self.denied.insert((namespace, &task.spec.worker), now);
        }
        if reason == Some(&Reason::Preempted) || !tells_of_model {
            return;
        }
        // The time of any other step says nothing of the model's speed.
        let is_typical =
            (report.batch.as_ref()).is_none_or(|b| task.range().is_some() && b.skipped == 0);
        if !report.is_finished() || report.verdict().is_err() {
            self.learner.failed(namespace, &model);
        } else if is_typical
            && let Some(status) = gpu.and_then(|gpu| gpu.status.as_ref())
            && let (Some(load_seconds), Some(run_seconds)) =
                (report.load_seconds, report.run_seconds())
        {
            let was_cold = report.start == Some(Start::Cold);
            self.learner.finished(&Observation {
                namespace,
                model: &model,
                product: &status.product,
                size: facts::size_of_work(work),
                load: was_cold.then_some((report.loaded_from, load_seconds)),
                run_seconds,
            });
        }
    }

    pub fn worker_changed(
        &mut self,
        old: &Cached<Pod, Profile>,
        new: Option<&Pod>,
        now: Timestamp,
    ) {
        let was_starting = matches!(worker::state(&old.object), State::Unbound | State::Starting);
        match new.map(worker::state) {
            Some(State::Running) if was_starting => {
                let seconds = now.duration_since(old.first_seen).as_secs_f64();
                self.learner.worker_started(seconds.max(0.0));
            }
            Some(_) => {}
            None => (self.departed).insert(id(&*old.object), (worker::last_word(&old.object), now)),
        }
    }

    pub fn gpu_gone(&mut self, gpu: &str) {
        self.last_ends.remove(gpu);
        self.crews.gpu_gone(gpu);
        self.turns.gpu_gone(gpu);
        self.refusals.remove(gpu);
    }

    pub fn last_ends(&self, gpu: &str) -> LastEnds {
        self.last_ends.get(gpu).copied().unwrap_or_default()
    }

    /// The most that the GPU has for a model by its worker's word, and until when that counts.
    pub fn usable_bytes(&self, gpu: &Gpu) -> Option<(u64, Timestamp)> {
        let refusal = self.refusals.get(id(gpu).1)?;
        (used_by_others_bytes(gpu) >= refusal.used_by_others_bytes)
            .then_some((refusal.usable_bytes, refusal.until))
    }

    /// A pod reads its Secret only when it starts, so such a worker would never see it fixed.
    pub fn was_denied(&self, worker: Id) -> bool {
        self.denied.get(worker).is_some()
    }

    pub fn departure(&self, pod: Id) -> Option<&Failure> {
        self.departed.get(pod).map(|(failure, _)| failure)
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        let oldest = now - MEMORY;
        self.departed.retain(|(_, at)| *at > oldest);
        self.denied.retain(|at| *at > oldest);
        self.crews.forget_before(oldest);
        self.startups.forget_before(oldest);
        self.last_served.retain(|_, at| *at > oldest);
        self.last_promoted.retain(|_, at| *at > oldest);
        self.refusals.retain(|_, refusal| refusal.until > now);
    }
}

fn used_by_others_bytes(gpu: &Gpu) -> u64 {
    let memory = gpu.status.as_ref().and_then(|status| status.memory);
    memory.map_or(0, |memory| memory.used_by_others_bytes)
}

fn may_be_the_secrets_fault(reason: &Reason) -> bool {
    matches!(
        reason,
        Reason::ModelNotFound
            | Reason::ModelAccessDenied
            | Reason::InputNotFound
            | Reason::InvalidStorage
            | Reason::StorageAccessDenied
            | Reason::StorageUnavailable
    )
}
