//! Keeps a job whose worker may not start from taking anything from other jobs.
//!
//! | what is known                           | the job may have                 | until                  |
//! | --------------------------------------- | -------------------------------- | ---------------------- |
//! | a pod did not start on its node         | its own workers                  | a check pod starts     |
//! | the API server refuses the pod          | its own workers                  | a dry run is accepted  |
//! | its namespace's pods fill a quota       | its namespace's workers' GPUs    | the same               |
//! | starts keep failing, whatever was shown | its own workers, and empty GPUs  | a growing pause ends   |
//!
//! Any other job evicts a worker only just after a dry run of its own pod was accepted.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use warmset_core::{Profile, Toleration};
use warmset_crds::{Gpu, Holder, InferenceTask};
use warmset_placement::{Job, Scope, Snapshot};

use super::mounts::Hindrance;
use super::runtimes;
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::history::startups::{Admission, Fault, Record};
use crate::meta::{Id, created, digest, id};
use crate::pod::check_pod;
use crate::pod::worker_pod::{self, State};
use crate::reconcile::job::halt::Halt;
use crate::reconcile::job::priority::{self, MAX_FALSE_STARTS};
use crate::reconcile::job::status::WORKER_REFUSED;
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

const WORKER_STUCK: &str = "WorkerStuck";
/// A check that has failed is made afresh this often. kubelet retries some faults sooner by itself.
const CHECK_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
/// The time between two checks in which a worker that waits for quota can take it.
const QUOTA_GAP: SignedDuration = SignedDuration::from_secs(5);
/// Each look for a node to check on goes through every GPU.
const MAX_PLACEMENTS_TRIED: usize = 16;
const FIRST_PAUSE: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(30);
/// The longest that a namespace with a quota waits for one new pod before it evicts for another.
const CREATION_LIMIT: SignedDuration = SignedDuration::from_secs(30);

enum Hold<'a> {
    Fault(&'a Fault),
    Refused(&'a Admission),
    /// Until this time.
    Paused(Timestamp),
}

/// One decision's dry runs and checks.
pub struct Startup<'a> {
    view: View<'a>,
    /// The namespaces that have a quota, and a worker whose pod is yet to be created. A dry run does
    /// not count that pod.
    creating: HashSet<&'a str>,
    /// The PVCs that a worker is about to mount, and that a check pod could keep from it.
    awaited_claims: HashSet<Id<'a>>,
    dry_runs: HashSet<(&'a str, &'a Profile, &'a [Toleration])>,
}

impl<'a> Startup<'a> {
    pub fn new(view: View<'a>, reservations: &Reservations<'a>) -> Self {
        let is_creating = |task: &&InferenceTask| {
            let namespace = id(*task).0;
            view.cache.quotas.has_any_in(namespace)
                && (view.cache.pods.get((namespace, &task.spec.worker))).is_none()
                && (task.metadata.uid.is_none()
                    || !view.clock.has_reached(created(*task) + CREATION_LIMIT))
        };
        let awaited_claims = (reservations.tasks())
            .filter(|task| !task.spec.profile.pvcs.is_empty())
            .filter(|task| priority::is_unstarted(view, task))
            .flat_map(|task| view.cache.exclusive_pvcs(id(task).0, &task.spec.profile));
        Self {
            view,
            awaited_claims: awaited_claims.collect(),
            creating: (reservations
                .tasks()
                .filter(is_creating)
                .map(|task| id(task).0))
            .collect(),
            dry_runs: HashSet::new(),
        }
    }

    /// The GPUs that the job may have. A refusal is put to the test again when that is due.
    pub fn scope(&mut self, job: &'a CachedJob, writes: &mut WriteQueue) -> Scope {
        match self.hold(job) {
            Some(Hold::Fault(_)) => Scope::OwnWorkers,
            Some(Hold::Refused(admission)) => {
                if self.view.clock.has_reached(admission.recheck_at())
                    && let Some(gpu) = self.view.cache.gpus.iter().next()
                {
                    self.dry_run(job, &gpu.object, writes);
                }
                let must_end = self.must_end(job);
                if admission.awaits_quota() && (must_end || self.pause(job).is_none()) {
                    Scope::OwnNamespace
                } else if must_end {
                    Scope::OwnWorkersOrEmpty
                } else {
                    Scope::OwnWorkers
                }
            }
            Some(Hold::Paused(_)) => Scope::OwnWorkersOrEmpty,
            None if self.creating.contains(id(&*job.object).0) => Scope::OwnWorkersOrEmpty,
            None => Scope::Any,
        }
    }

    /// Why the job may not start a worker wherever it likes.
    pub fn hindrance(&self, job: &'a CachedJob) -> Option<Hindrance> {
        Some(match self.hold(job)? {
            Hold::Fault(Fault { why, .. }) => {
                let check = check_pod::name(&job.derived.profile);
                let message = format!("waiting without a GPU until pod {check} starts: {why}");
                (WORKER_STUCK, message)
            }
            Hold::Refused(admission) => {
                let why = admission.refusal.as_ref()?;
                let message = format!("the API server refuses the job's worker pod: {why}");
                (WORKER_REFUSED, message)
            }
            Hold::Paused(end) => {
                let last = job.object.attempts().last();
                let why = last.and_then(|attempt| attempt.message.as_deref());
                let message = format!(
                    "workers keep failing to start, so until {end:.0} the job replaces no other: {}",
                    why.unwrap_or("see the attempts of the namespace's other jobs")
                );
                (WORKER_STUCK, message)
            }
        })
    }

    /// Whether the job may now evict a worker to start its own on `gpu`. If that is not known yet,
    /// a dry run finds out for a later decision.
    pub fn may_evict(&mut self, job: &'a CachedJob, gpu: &Gpu, writes: &mut WriteQueue) -> bool {
        // Under a full quota it replaces only its namespace's workers, which frees their share.
        let awaits_quota = matches!(self.hold(job), Some(Hold::Refused(it)) if it.awaits_quota());
        if awaits_quota {
            return true;
        }
        if self.creating.contains(id(&*job.object).0) {
            return false;
        }
        let now = self.view.clock.now;
        let is_accepted = self
            .admission(job)
            .is_some_and(|it| it.allows_eviction(now));
        if !is_accepted {
            self.dry_run(job, gpu, writes);
        }
        is_accepted
    }

    /// Whether the job's pod has long been refused, and no worker's going would change that.
    pub fn is_refusal_lasting(&self, job: &'a CachedJob) -> bool {
        let has_pods = self.view.cache.pods.has_any_in(id(&*job.object).0);
        matches!(self.hold(job), Some(Hold::Refused(admission))
            if admission.is_lasting() && !(admission.awaits_quota() && has_pods))
    }

    /// Whether no pod has left the namespace since the job's was last refused.
    pub fn is_refusal_current(&self, job: &'a CachedJob) -> bool {
        self.admission(job).is_some_and(Admission::is_current)
    }

    pub fn note_new_worker(&mut self, namespace: &'a str) {
        if self.view.cache.quotas.has_any_in(namespace) {
            self.creating.insert(namespace);
        }
    }

    /// Keeps one check pod for each fault that holds a job up, and deletes the rest. `jobs` has the
    /// job that each of the snapshot's stands for.
    pub fn tend_checks(
        &self,
        snapshot: &Snapshot<'a>,
        jobs: impl Iterator<Item = &'a CachedJob>,
        writes: &mut WriteQueue,
    ) {
        let mut held = HashMap::<_, (&Fault, Vec<(&CachedJob, &Job)>)>::new();
        for (cached, job) in jobs.zip(&snapshot.jobs) {
            if job.scope == Scope::OwnWorkers
                && let Some(Hold::Fault(fault)) = self.hold(cached)
                && self
                    .view
                    .cache
                    .exclusive_pvcs(job.namespace, job.profile)
                    .all(|claim| !self.awaited_claims.contains(&claim))
            {
                let key = (job.namespace, job.profile);
                let (_, jobs) = held.entry(key).or_insert((fault, Vec::new()));
                if jobs.len() < MAX_PLACEMENTS_TRIED
                    && jobs.iter().all(|(_, like)| like.placement != job.placement)
                {
                    jobs.push((cached, job));
                }
            }
        }
        for cached in self.view.cache.pods.iter() {
            let pod = &cached.object;
            if check_pod::is_check(pod) {
                let is_wanted = held.remove(&(id(&**pod).0, &cached.derived)).is_some();
                if !worker_pod::is_terminating(pod) && (!is_wanted || self.has_expired(pod)) {
                    writes.push(Write::DeletePod(pod.clone()));
                }
            }
        }
        let checks = (held.values()).filter_map(|(fault, jobs)| self.check(snapshot, fault, jobs));
        let mut checks: Vec<_> = checks.collect();
        checks.sort_by(|a, b| id(a).cmp(&id(b)));
        writes.extend(checks.into_iter().map(|pod| Write::CreatePod(pod.into())));
    }

    fn has_expired(&self, check: &Pod) -> bool {
        let end = match worker_pod::state(check) {
            _ if worker_pod::has_started(check) => return true,
            State::Stuck { .. } | State::Ended(_) => created(check) + CHECK_INTERVAL,
            _ => created(check) + self.view.settings.worker_start,
        };
        self.view.clock.has_reached(end)
    }

    /// Where the fault may be a node's, checks go round the nodes that the jobs could use.
    fn check(
        &self,
        snapshot: &Snapshot,
        fault: &Fault,
        jobs: &[(&CachedJob, &Job)],
    ) -> Option<Pod> {
        let (first, cache) = (jobs.first()?.0, self.view.cache);
        if cache.quotas.has_any_in(id(&*first.object).0)
            && !(self.view.clock).has_reached(self.record(first)?.check_left + QUOTA_GAP)
        {
            return None;
        }
        let last = cache.gpus.get(("", &fault.gpu));
        let jobs: Vec<_> = (jobs.iter())
            .map(|&(cached, job)| {
                let scope = Scope::Any;
                (
                    cached,
                    Job {
                        scope,
                        ..job.clone()
                    },
                )
            })
            .collect();
        let usable = snapshot.gpus.iter().filter_map(|gpu| {
            let node = &snapshot.nodes[gpu.node];
            let (job, _) = jobs.iter().find(|(_, job)| job.may_use(gpu, node))?;
            let is_same_node = last.is_some_and(|last| last.spec.node == node.name);
            let rank = (
                is_same_node == fault.try_another_node,
                *gpu.name <= *fault.gpu,
            );
            (gpu.out_of_service(node).is_none()).then_some((rank, gpu.name, *job))
        });
        let (_, gpu, job) = usable.min_by_key(|&(rank, ..)| rank)?;
        let gpu = cache.gpus.get(("", gpu))?;
        let pod = self.pod(job, gpu, check_pod::name(&job.derived.profile));
        Some(check_pod::from_worker(pod, gpu))
    }

    fn dry_run(&mut self, job: &'a CachedJob, gpu: &Gpu, writes: &mut WriteQueue) {
        let (profile, tolerations) = (&job.derived.profile, tolerations(job));
        if (self.dry_runs).insert((id(&*job.object).0, profile, tolerations)) {
            let identity = digest(&json!([profile, tolerations]).to_string());
            let pod = self.pod(job, gpu, format!("warmset-worker-{identity}"));
            writes.push(Write::DryRun(pod.into(), tolerations.to_vec()));
        }
    }

    fn pod(&self, job: &CachedJob, gpu: &Gpu, name: String) -> Pod {
        let holder = Holder {
            namespace: id(&*job.object).0.to_owned(),
            pod: name,
        };
        let runtime = runtimes::of_job(self.view, &job.object);
        let (profile, tolerations) = (&job.derived.profile, tolerations(job).iter());
        (self.view.template).worker(
            &gpu.spec.node,
            &[gpu],
            &holder,
            profile,
            runtime,
            tolerations,
        )
    }

    fn hold(&self, job: &'a CachedJob) -> Option<Hold<'a>> {
        let fault = self.record(job).and_then(|record| record.fault.as_ref());
        let refused = self.admission(job).filter(|it| it.refusal.is_some());
        let hold = (fault.map(Hold::Fault).or(refused.map(Hold::Refused)))
            .or_else(|| self.pause(job).map(Hold::Paused))?;
        if self.must_end(job) {
            refused.map(Hold::Refused)
        } else {
            Some(hold)
        }
    }

    /// The job's own count covers a restart, and a node that fails only the jobs pinned to it.
    fn pause(&self, job: &'a CachedJob) -> Option<Timestamp> {
        let shared = self.record(job).map(|it| (it.failures, it.failed_at));
        let counts = shared
            .into_iter()
            .chain(priority::false_starts(&job.object));
        let ends = counts.filter_map(|(failures, last)| {
            let doublings = failures.checked_sub(MAX_FALSE_STARTS)?.min(16);
            Some(last + (FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE))
        });
        ends.max().filter(|&end| !self.view.clock.has_reached(end))
    }

    /// A batch that is to stop spends its retries on failed starts, so that it ends all the same.
    fn must_end(&self, job: &CachedJob) -> bool {
        job.object.batch_record().stopped.is_some()
            || matches!(Halt::of(self.view, &job.object), Some(Halt::Stop(_)))
    }

    fn record(&self, job: &CachedJob) -> Option<&'a Record> {
        (self.view.history.startups).of(id(&*job.object).0, &job.derived.profile)
    }

    fn admission(&self, job: &CachedJob) -> Option<&'a Admission> {
        self.record(job)?.admission(tolerations(job))
    }
}

fn tolerations(job: &CachedJob) -> &[Toleration] {
    (job.object.spec.placement.as_ref()).map_or(&[], |placement| &placement.tolerations)
}
