//! What must hold of the sets of GPUs that tasks and workers have.

use std::collections::{HashMap, HashSet};

use jiff::SignedDuration;
use serde_json::{Value, json};
use warmset_crds::{Allocation, InferenceJob, InferenceJobStatus, InferenceTask, Phase};

use super::device::Device;
use super::process::SMALL;
use super::run::Run;
use crate::meta::{Id, controller_uid, id, uid};
use crate::pod::check_pod::is_check;
use crate::pod::pod_status;

/// The longest that a wide job may wait behind narrow jobs that arrived after it.
const MAX_WAIT: SignedDuration = SignedDuration::from_mins(30);
const ROUND: SignedDuration = SignedDuration::from_secs(10);
const WIDE_JOB: Id = ("y", "wide");

/// A job that is pinned to `gpus`, and is deleted soon after its end.
fn spec(name: &str, prompts: usize, width: usize, gpus: &[String]) -> Value {
    let prompts: Vec<_> = (0..prompts).map(|n| format!("{name} {n}")).collect();
    json!({
        "model": {"uri": SMALL},
        "input": {"prompts": prompts},
        "placement": {"gpus": gpus},
        "gpusPerWorker": width,
        "ttlSecondsAfterFinished": 1,
    })
}

impl Run {
    /// A new task names as many different GPUs of one node as its job needs.
    pub fn check_set(&self, task: &InferenceTask) {
        let (name, width) = (id(task).1, task.spec.profile.gpu_count());
        let gpus = (self.cached_gpus(task)).filter(|gpu| gpu.spec.node == task.spec.node);
        let gpus: HashSet<_> = gpus.map(id).collect();
        assert_eq!(
            [gpus.len(), task.spec.gpus.len()],
            [width; 2],
            "{name} has the wrong GPUs"
        );
        let job = self.cluster.operator.state.cache.job_of(task);
        let asked = job.and_then(|job| job.spec.gpus_per_worker);
        assert!(
            asked.is_none_or(|it| it as usize == width),
            "{name} ignores gpusPerWorker"
        );
    }

    /// A task preempts only on its own GPUs, and leaves no running task of another worker on any.
    pub fn check_set_is_cleared(&self, task: &InferenceTask, victims: &[&InferenceTask]) {
        let (cache, name) = (&self.cluster.operator.state.cache, id(task).1);
        let is_in_the_way = |other: &InferenceTask| {
            (cache.gpus_of(other)).any(|gpu| task.spec.gpus.iter().any(|own| own == gpu))
        };
        for victim in victims {
            assert!(
                is_in_the_way(victim),
                "{name} needs no GPU of {}",
                id(*victim).1
            );
        }
        let tasks = || cache.tasks.iter().map(|other| &*other.object);
        for other in tasks().filter(|it| it.status.is_some() && is_in_the_way(it)) {
            let goes_on = (cache.job_of(other)).is_some_and(|job| {
                let mut attempts = job.attempts().iter();
                controller_uid(other) == Some(uid(&**job))
                    && job.phase() == Phase::Running
                    && ![job.spec.suspend, job.spec.cancel].contains(&Some(true))
                    && attempts.any(|it| it.number == other.spec.attempt && it.ended_at.is_none())
            });
            let is_stopped = tasks().chain([task]).any(|it| it.stops(other).is_some());
            assert!(
                is_stopped || !goes_on || self.is_given_up(other),
                "{name} preempts in vain, since {} stays",
                id(other).1
            );
        }
    }

    /// No GPU has two pods, and a worker is given a task only if it has exactly the GPUs for it.
    pub fn check_workers(&mut self, host: usize) {
        let (cluster, host) = (&self.cluster, &self.hosts[host]);
        for device in &host.devices {
            let pods = cluster.pods.iter().filter(|pod| device.has(cluster, pod));
            let pods = pods.filter(|pod| pod_status::occupies_gpu(pod) && !is_check(pod));
            // A deleted object takes its lease with it, and kubelet is then the only guard.
            assert!(
                pods.count() <= 1 || self.truth.deleted_gpus.contains(&device.name),
                "{} has two workers",
                device.name
            );
            let Some(process) = &device.process else {
                continue;
            };
            let gpus = || process.slots.iter().map(|&slot| &host.devices[slot].name);
            for task in cluster.tasks.iter().filter(|it| process.holds(uid(*it))) {
                let job = (cluster.jobs.iter()).find(|job| Some(uid(*job)) == controller_uid(task));
                let pins = job.and_then(|job| Some(&job.spec.placement.as_ref()?.gpus));
                let is_pinned = |gpu| pins.is_none_or(|pins| pins.is_empty() || pins.contains(gpu));
                assert!(
                    gpus().count() == task.spec.gpus.len()
                        && gpus().all(|gpu| is_pinned(gpu) && task.may_use(gpu)),
                    "{} runs on slots {:?} of {}",
                    id(task).1,
                    process.slots,
                    host.name
                );
                if task.spec.gpus.len() > 1 {
                    (self.truth.reached).insert(format!("wide: {:?}", host.allocation));
                }
            }
        }
    }

    /// Call it once the operator has settled. kubelet's choice may not all show in shared allocation.
    pub fn check_no_set_is_half_held(&self) {
        let mut held = HashMap::<_, usize>::new();
        let gpus = (self.cluster.gpus.iter()).filter(|gpu| gpu.allocation() != Allocation::Shared);
        for holder in gpus.filter_map(|gpu| gpu.spec.holder.as_ref()) {
            *held.entry(holder.worker()).or_default() += 1;
        }
        for (worker, count) in held {
            let pod = self.cluster.pods.get(worker);
            assert!(
                pod.is_some_and(|pod| {
                    pod_status::is_terminating(pod) || pod_status::gpus_of(pod).count() == count
                }),
                "{} keeps {count} leases that it cannot use",
                worker.1
            );
        }
    }

    /// Narrow jobs keep coming for every GPU of a node, and a job that needs them all runs all the same.
    pub fn check_wide_job_does_not_starve(&mut self) {
        self.cluster.set("teams", "{}");
        let gpus: Vec<_> = (self.hosts[0].devices.iter().map(|it| it.name.clone())).collect();
        let namespace = self.fate.pick(&["x", "y"]);
        let (start, mut submitted) = (self.cluster.now, 0);
        for round in 0.. {
            let is_narrow = |job: &&InferenceJob| id(*job).1.starts_with("narrow");
            for _ in self.cluster.jobs.iter().filter(is_narrow).count()..4 * gpus.len() {
                submitted += 1;
                let name = format!("narrow-{submitted}");
                let spec = spec(&name, 1 + self.fate.below(6), 1, &gpus);
                self.cluster.submit_with((namespace, &name), &spec);
            }
            if round == 10 {
                self.note("user", format_args!("submits a wide job among narrow ones"));
                (self.cluster).submit_with(WIDE_JOB, &spec(WIDE_JOB.1, 1, gpus.len(), &gpus));
            }
            self.round();
            self.settle_operator();
            let job = self.cluster.jobs.get(WIDE_JOB);
            if job.is_some_and(|job| job.phase() == Phase::Succeeded) {
                return;
            }
            self.cluster.now += ROUND;
            assert!(self.cluster.now < start + MAX_WAIT, "a wide job starves");
        }
    }

    /// An XID on any one GPU of a busy worker moves its job to a set without that GPU.
    pub fn check_xid_moves_wide_job(&mut self) {
        self.cluster.set("teams", "{}");
        let gpus: Vec<_> = (self.hosts[0].devices.iter().map(|it| it.name.clone())).collect();
        (self.cluster).submit_with(WIDE_JOB, &spec(WIDE_JOB.1, 20, 2, &gpus));
        let phase = |run: &Self| run.cluster.jobs.get(WIDE_JOB).unwrap().phase();
        let working = |run: &Self| run.hosts[0].devices.iter().position(Device::is_working);
        self.run_until("the wide job never starts", |run| working(run).is_some());
        let process = self.hosts[0].devices[working(self).unwrap()]
            .process
            .as_ref();
        let slot = self.fate.pick(&process.unwrap().slots);
        self.note(&gpus[slot], format_args!("meets an XID"));
        self.hosts[0].devices[slot].card.is_faulty = true;
        self.truth.harmed_nodes.insert(self.hosts[0].name);

        self.run_until("the wide job never ends", |run| phase(run).is_finished());
        let attempts = &self.cluster.status(WIDE_JOB).attempts;
        let ends: Vec<_> = (attempts.iter())
            .map(|it| (it.reason.as_deref().unwrap(), it.gpus.contains(&gpus[slot])))
            .collect();
        assert_eq!(ends, [("GpuUnhealthy", true), ("Succeeded", false)]);
        self.fix_all();
    }

    fn run_until(&mut self, complaint: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.cluster.now + MAX_WAIT;
        while !is_done(self) {
            assert!(self.cluster.now < deadline, "{complaint}");
            self.round();
            self.cluster.now += SignedDuration::from_secs(1);
        }
    }

    /// Records how the attempts on several GPUs have ended.
    pub fn note_wide_attempts(&mut self, job: &InferenceJob, status: &InferenceJobStatus) {
        for attempt in status.attempts.iter().filter(|it| it.gpus.len() > 1) {
            let all = [
                attempt.reason.as_deref(),
                attempt.preempting.then_some("Preempting"),
                job.spec.gpus_per_worker.is_none().then_some("width chosen"),
            ];
            (self.truth.reached).extend(all.iter().flatten().map(|it| format!("wide: {it}")));
        }
    }
}
