//! All that the operator knows: what the watches have shown, and what it has written since.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node, ObjectReference, Pod, ResourceQuota};
use kube::{Resource, ResourceExt};
use warmset_core::Profile;
use warmset_crds::{Gpu, InferenceJob, InferenceRuntime, InferenceTask};

use crate::cache::{Cache, Cached, Delta, Transition};
use crate::facts::{GpuFacts, JobFacts, NodeFacts};
use crate::history::History;
use crate::ledger::{Ledger, Outcome};
use crate::meta::{created, since_epoch};
use crate::metrics::{Meter, Metrics};
use crate::room::{Neighbour, Occupancy};
use crate::settings::Settings;
use crate::startup::check_pod;
use crate::strikes::Strikes;
use crate::table::id;
use crate::volumes::{Volume, VolumeClaim};
use crate::write::{Decided, Event, Kind, Target, Write};

pub enum Change {
    Job(Delta<InferenceJob>),
    Task(Delta<InferenceTask>),
    Gpu(Delta<Gpu>),
    Runtime(Delta<InferenceRuntime>),
    Pod(Delta<Pod>),
    Node(Delta<Node>),
    Neighbour(Delta<Neighbour>),
    VolumeClaim(Delta<VolumeClaim>),
    Volume(Delta<Volume>),
    Quota(Delta<ResourceQuota>),
    Settings(Delta<ConfigMap>),
}

#[derive(Default)]
pub struct World {
    /// Only the unfinished, and those that have a TTL.
    pub jobs: Cache<InferenceJob, JobFacts>,
    pub tasks: Cache<InferenceTask>,
    pub gpus: Cache<Gpu, GpuFacts>,
    pub runtimes: Cache<InferenceRuntime>,
    /// Only workers and their check pods.
    pub pods: Cache<Pod, Profile>,
    pub nodes: Cache<Node, NodeFacts>,
    neighbours: Cache<Neighbour>,
    pub occupancy: Occupancy,
    pub volume_claims: Cache<VolumeClaim>,
    pub volumes: Cache<Volume>,
    pub quotas: Cache<ResourceQuota>,
    config_maps: Cache<ConfigMap>,
    pub settings: Settings,
    /// Warnings about the settings that have not been given yet.
    pub complaints: Vec<(ObjectReference, Event)>,
    pub strikes: Strikes,
    pub ledger: Ledger,
    pub history: History,
    pub meter: Meter,
}

impl World {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            meter: Meter(metrics),
            ..Self::default()
        }
    }

    pub fn apply(&mut self, change: Change, now: Timestamp) {
        let (ledger, history) = (&mut self.ledger, &mut self.history);
        // What the first list shows was used in another leader's time.
        let is_metered = self.tasks.is_listed();
        match change {
            Change::Job(delta) => self.jobs.apply(delta, now, |Transition { id, old, new }| {
                ledger.confirm(&Target::new(Kind::Job, id));
                (self.meter).job_changed(old.map(|old| &*old.object), new.map(|new| &new.object));
                if let (None, Some(job)) = (old, new) {
                    history.job_arrived(job, self.settings.default_policy);
                }
            }),
            Change::Task(delta) => self.tasks.apply(delta, now, |Transition { id, old, new }| {
                ledger.confirm(&Target::new(Kind::Task, id));
                if let Some(new) = new.filter(|_| is_metered) {
                    (self.meter).task_changed(old.map(|old| &*old.object), &new.object, now);
                    let owner = new.object.owner_references().first();
                    let job = owner.and_then(|owner| self.jobs.cached((id.0, &owner.name)));
                    if let (None, 1, Some(job)) = (old, new.object.spec.attempt, job) {
                        (self.meter).job_placed(job, self.settings.priority(&job.object), now);
                    }
                }
                match (old, new) {
                    (_, Some(task)) => {
                        history.crews.task_seen(&task.object, old.is_none(), now);
                        history.turns.task_seen(&task.object, old.is_none(), now);
                    }
                    (Some(task), None) => history.crews.task_gone(&task.object),
                    (None, None) => {}
                }
                let is_finished = |task: &Cached<InferenceTask>| task.object.is_finished();
                let has_ended = !old.is_some_and(is_finished) && new.is_none_or(is_finished);
                if has_ended && let Some(Cached { object: task, .. }) = new.or(old) {
                    let gpu = self.gpus.get(("", task.gpu()));
                    history.task_ended(task, gpu.map(Arc::as_ref), now);
                }
            }),
            Change::Gpu(delta) => self.gpus.apply(delta, now, |Transition { id, old, new }| {
                ledger.confirm(&Target::new(Kind::Gpu, id));
                let [before, after] = [old, new].map(|gpu| {
                    let status = gpu.and_then(|gpu| gpu.object.status.as_ref());
                    status.map_or(&[][..], |status| &status.recent_ooms)
                });
                self.strikes.replace(id.1, before, after, now);
                if new.is_none() {
                    history.gpu_gone(id.1);
                }
            }),
            Change::Pod(delta) => self.pods.apply(delta, now, |Transition { id, old, new }| {
                // An earlier change must not make a worker that is being deleted look usable.
                let target = Target::new(Kind::Pod, id);
                let lives = new.is_some_and(|pod| !crate::worker::is_terminating(&pod.object));
                if !(lives && ledger.is_deleting_pod(&target)) {
                    ledger.confirm(&target);
                }
                (history.startups).pod_changed(old, new, self.settings.worker_start, now);
                if let Some(old) = old.filter(|old| !check_pod::is_check(&old.object)) {
                    history.worker_changed(old, new.map(|new| &*new.object), now);
                }
            }),
            Change::Runtime(delta) => self.runtimes.apply(delta, now, |_| {}),
            Change::Node(delta) => self.nodes.apply(delta, now, |_| {}),
            Change::Neighbour(delta) => self.neighbours.apply(delta, now, |change| {
                let [old, new] = [change.old, change.new].map(|pod| pod.map(|pod| &*pod.object));
                self.occupancy.replace(old, new);
            }),
            Change::VolumeClaim(delta) => self.volume_claims.apply(delta, now, |_| {}),
            Change::Volume(delta) => self.volumes.apply(delta, now, |_| {}),
            Change::Quota(delta) => self.quotas.apply(delta, now, |_| {}),
            Change::Settings(delta) => self.config_maps.apply(delta, now, |change| {
                let Some(Cached { object: map, .. }) = change.new else {
                    return;
                };
                let complaints = self.settings.update(map).into_iter();
                let events = complaints.map(|note| Event::new(true, "InvalidSetting", &note));
                (self.complaints).extend(events.map(|event| (map.object_ref(&()), event)));
            }),
        }
    }

    /// Records the writes that are about to be made.
    pub fn begin(&mut self, decided: Decided, now: Timestamp) -> Vec<Arc<Write>> {
        if self.is_listed() {
            let gpus = self.gpus.iter().map(|gpu| &*gpu.object);
            (self.meter).note_idle(gpus, self.tasks.iter().map(|task| &*task.object), now);
            self.meter.decided(decided.fleet);
        }
        let history = &mut self.history;
        history.last_in_turn = decided.last_in_turn.or(history.last_in_turn.take());
        let writes: Vec<_> = decided.writes.into_iter().map(Arc::new).collect();
        for write in &writes {
            if let Write::CreateTask(task) = &**write
                && !task.is_prefetch()
            {
                let namespace = id(&**task).0;
                history.last_served.insert(namespace.to_owned(), now);
                let owner = task.owner_references().first();
                if let Some(job) = owner.and_then(|owner| self.jobs.get((namespace, &owner.name))) {
                    let priority = self.settings.priority(job);
                    if task.spec.aged_levels.is_some() {
                        (history.last_promoted).insert((namespace.to_owned(), priority), now);
                    }
                    // A batch's ranges have no place in the order of its namespace's jobs.
                    if task.range().is_none() {
                        (history.learner).placed(namespace, priority, since_epoch(created(&**job)));
                    }
                }
            }
            if let Write::CreatePod(pod) = &**write
                && self.quotas.has_any_in(id(&**pod).0)
            {
                history.startups.forget_acceptances(id(&**pod).0);
            }
            self.ledger.begin(write.clone());
        }
        writes
    }

    /// Records how one of them ended.
    pub fn finish(&mut self, write: &Write, outcome: Outcome, now: Timestamp) {
        self.meter.wrote(write, &outcome);
        let startups = &mut self.history.startups;
        match (write, &outcome) {
            (Write::DryRun(pod, tolerations), _) => {
                startups.answered(pod, tolerations, outcome.complaint(), now);
                // No watch will show it.
                self.ledger.confirm(&write.target());
            }
            (Write::CreatePod(pod), Outcome::Refused(_)) if check_pod::is_check(pod) => {
                startups.check_refused(pod, now);
            }
            (Write::CreatePod(pod), Outcome::Refused(why)) => {
                let mut tasks = self.tasks.iter().map(|task| &*task.object);
                if let Some(task) =
                    tasks.find(|task| id(&**pod) == (id(*task).0, &task.spec.worker))
                {
                    startups.worker_refused(pod, task, why, now);
                }
            }
            _ => {}
        }
        self.ledger.finish(&write.target(), outcome, now);
    }

    /// Until every kind is listed, an object's absence means nothing.
    pub fn is_listed(&self) -> bool {
        self.jobs.is_listed()
            && self.tasks.is_listed()
            && self.gpus.is_listed()
            && self.runtimes.is_listed()
            && self.pods.is_listed()
            && self.nodes.is_listed()
            && self.neighbours.is_listed()
            && self.volume_claims.is_listed()
            && self.volumes.is_listed()
            && self.quotas.is_listed()
            && self.config_maps.is_listed()
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.ledger.forget_old(now);
        self.history.forget_old(now);
        self.strikes.forget_old(self.settings.oom_cooldown, now);
    }
}
