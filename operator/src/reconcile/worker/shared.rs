//! Starts workers in shared allocation, where kubelet chooses the GPU.
//!
//! A worker's pod is created once its planned GPU is free. kubelet then gives it any free GPU of the
//! node, and may make the same choice every time. So if a free GPU would not do, because it is
//! unhealthy or the job is pinned to another, that choice is taken away first:
//!
//! ```text
//! a blocker takes each free GPU ─▶ those on suitable GPUs go ─▶ the worker starts ─▶ the rest go
//! ```
//!
//! A worker with several GPUs starts once all of them are free. Until then no other worker should get
//! those that are free already, so they count as unsuitable for the others.
//!
//! A blocker is a placeholder pod, so it counts against no team's quota and any pod preempts it. The
//! blockers only make a good choice likely. It is the task's own list of GPUs that rules out a bad one.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Pod, Toleration};
use kube::ResourceExt;
use warmset_crds::{Gpu, InferenceTask, Withheld};

use super::occupant::{self, Occupant};
use super::{health, launch};
use crate::executor::write::{Kind, Target, Write};
use crate::meta::{Id, digest, id};
use crate::pod::{binding, placeholder, pod_status};
use crate::reconcile::reservations::{Reservation, Reservations};
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

const BLOCKER_PREFIX: &str = "warmset-blocker-";
/// A worker that has waited this long takes its chance, since its blockers may never start.
const BLOCKING_LIMIT: SignedDuration = SignedDuration::from_mins(1);
/// How long after its grace period kubelet may take to report that a pod has stopped.
const KILL_TIME: SignedDuration = SignedDuration::from_secs(3);

/// A worker that has tasks and no GPU yet. It is given as its tasks.
type Start<'r, 'a> = &'r [Reservation<'a>];

/// `occupied` are the GPUs that a worker with no lease may still be using.
pub fn reconcile<'a>(
    view: View<'a>,
    reservations: &Reservations<'a>,
    occupied: &HashSet<&str>,
    writes: &mut WriteQueue,
) {
    let mut nodes = BTreeMap::<&str, Node>::new();
    for start in reservations.queues().filter(|it| awaits_gpu(view, it)) {
        (nodes.entry(&start[0].task.spec.node).or_default().starts).push(start);
    }
    for gpu in view.cache.gpus.iter().map(|cached| &*cached.object) {
        if let Some(node) = nodes.get_mut(&*gpu.spec.node) {
            node.gpus.push(gpu);
        }
    }
    let placeholders = view.cache.placeholders.iter().map(|cached| &cached.object);
    for blocker in placeholders.filter(|pod| is_blocker(pod)) {
        match binding::node_of(blocker).and_then(|node| nodes.get_mut(node)) {
            Some(node) => node.blockers.push(blocker),
            None => delete(blocker, writes),
        }
    }
    for node in nodes.values_mut() {
        (node.starts).sort_by_key(|start| (start[0].first_seen, start[0].task.worker()));
        node.advance(view, reservations, occupied, writes);
    }
}

/// Whether the worker is in shared allocation, and kubelet has not chosen all its GPUs yet.
pub fn awaits_gpu(view: View, start: Start) -> bool {
    let task = start[0].task;
    view.cache.whole_choice(task).is_empty() && occupant::is_shared(view, task)
}

pub fn is_blocker(pod: &Pod) -> bool {
    id(pod).1.starts_with(BLOCKER_PREFIX)
}

#[derive(Default)]
struct Node<'r, 'a> {
    starts: Vec<Start<'r, 'a>>,
    gpus: Vec<&'a Gpu>,
    blockers: Vec<&'a Arc<Pod>>,
    /// The tasks whose workers need several GPUs, and cannot start yet.
    gathering: Vec<&'a InferenceTask>,
}

impl<'a> Node<'_, 'a> {
    fn advance(
        &mut self,
        view: View<'a>,
        reservations: &Reservations,
        occupied: &HashSet<&str>,
        writes: &mut WriteQueue,
    ) {
        let has_its_gpus = |node: &Self, start: Start| {
            let is_next_on = |gpu: &&Gpu| {
                let (name, next) = (id(*gpu).1, reservations.on(id(*gpu).1).first());
                is_vacant(view, gpu)
                    && !occupied.contains(name)
                    && next.is_some_and(|next| next.task.worker() == start[0].task.worker())
            };
            start[0].exists()
                && node.planned(start).filter(is_next_on).count() == start[0].task.spec.gpus.len()
        };
        let gathering = self.starts.iter().filter(|start| {
            start[0].task.spec.gpus.len() > 1
                && !has_pod(view, start[0].task)
                && !(has_its_gpus(self, start) && self.may_start(view, start))
        });
        self.gathering = gathering.map(|start| start[0].task).collect();

        let (mut is_choosing, mut first_blocked) = (false, None);
        for &start in &self.starts {
            if has_pod(view, start[0].task) {
                if let Some(pod) = view.cache.pods.get(start[0].task.worker()) {
                    launch::add_tolerations(view, pod, start, writes);
                }
                is_choosing = true;
            } else if !has_its_gpus(self, start) {
                // It waits for the workers that it replaces.
            } else if self.may_start(view, start)
                || view.clock.has_reached(start[0].first_seen + BLOCKING_LIMIT)
            {
                let planned: Vec<_> = self.planned(start).collect();
                is_choosing |= writes.push(launch::create_pod(view, &planned, start));
            } else if self.is_freeing_unsuitable(view, start) {
                // Until that GPU is free, nothing shows how many blockers are needed.
                is_choosing = true;
            } else {
                first_blocked.get_or_insert(start);
            }
        }
        match first_blocked {
            // A change to the blockers now could take the GPU that was freed for a worker.
            _ if is_choosing => {}
            Some(start) => self.block(view, start, writes),
            None => self
                .blockers
                .iter()
                .for_each(|blocker| delete(blocker, writes)),
        }
    }

    fn planned(&self, start: Start) -> impl Iterator<Item = &'a Gpu> {
        let names = &start[0].task.spec.gpus;
        (self.gpus.iter().copied()).filter(|gpu| names.iter().any(|name| name == id(*gpu).1))
    }

    fn suits(&self, gpu: &Gpu, start: Start) -> bool {
        let name = id(gpu).1;
        let is_planned = |task: &InferenceTask| task.spec.gpus.iter().any(|it| it == name);
        health::state(gpu).takes_work()
            && !gpu.spec.unschedulable
            && gpu.withheld().is_none()
            && start.iter().all(|it| it.task.may_use(name))
            && (is_planned(start[0].task) || !self.gathering.iter().copied().any(is_planned))
    }

    fn may_start(&self, view: View<'a>, start: Start) -> bool {
        self.is_safe(view, start) && !self.is_freeing_unsuitable(view, start)
    }

    /// The GPUs that kubelet could give the worker, now or once their placeholders go, and should not.
    fn unsuitable(&self, view: View<'a>, start: Start) -> impl Iterator<Item = &'a Gpu> {
        (self.gpus.iter().copied())
            .filter(move |gpu| is_vacant(view, gpu) && !self.suits(gpu, start))
    }

    /// Whether a worker is leaving a GPU that would not do, as one does after the GPU's fault.
    fn is_freeing_unsuitable(&self, view: View<'a>, start: Start) -> bool {
        (self.gpus.iter()).any(|gpu| !self.suits(gpu, start) && is_being_freed(view, gpu))
    }

    /// The blockers that kubelet has not given a GPU yet.
    fn pending_blockers(&self, view: View) -> impl Iterator<Item = &'a Arc<Pod>> {
        let is_pending =
            move |pod: &&Arc<Pod>| view.cache.leases.chosen_for(id(&***pod)).is_empty();
        self.blockers.iter().copied().filter(is_pending)
    }

    /// Whether the worker would get a suitable GPU if its pod were created now.
    fn is_safe(&self, view: View<'a>, start: Start) -> bool {
        let unsuitable: Vec<_> = self.unsuitable(view, start).collect();
        // If its own GPU is not free, kube-scheduler may preempt any placeholder for it.
        unsuitable.is_empty()
            || (!unsuitable.iter().any(|gpu| is_free(view, gpu))
                && self.planned(start).all(|gpu| is_free(view, gpu))
                && self.pending_blockers(view).next().is_none())
    }

    /// Takes the next step toward [`Self::is_safe`].
    fn block(&self, view: View<'a>, start: Start, writes: &mut WriteQueue) {
        if self.unsuitable(view, start).any(|gpu| is_free(view, gpu)) {
            let free = self.gpus.iter().filter(|gpu| is_free(view, gpu)).count();
            let missing = free.saturating_sub(self.pending_blockers(view).count());
            let (task, is_unused) = (start[0].task, |name: &String| {
                self.blockers.iter().all(|pod| pod.name_any() != *name)
            });
            let names = (0..).map(|number| blocker_name(task.worker(), number));
            let pods = (names.filter(is_unused).take(missing))
                .map(|name| blocker(view, name, &task.spec.node));
            return writes.extend(pods.map(|pod| Write::CreatePod(pod.into())));
        }
        self.pending_blockers(view)
            .for_each(|pod| delete(pod, writes));
        for &gpu in self.gpus.iter().filter(|gpu| self.suits(gpu, start)) {
            if let Occupant::Placeholder(pod) = occupant::of(view, gpu)
                && (is_blocker(pod) || self.planned(start).any(|it| std::ptr::eq(it, gpu)))
            {
                delete(pod, writes);
            }
        }
    }
}

/// Whether kubelet can give the GPU to a pod that has a higher priority than a placeholder.
fn is_vacant(view: View, gpu: &Gpu) -> bool {
    gpu.spec.holder.is_none()
        && gpu.withheld() != Some(Withheld::NotAllocatable)
        && matches!(
            occupant::of(view, gpu),
            Occupant::Nobody | Occupant::Placeholder(_)
        )
}

/// A pod that outlasts its grace period may hang for ever on a broken GPU, so it does not count.
fn is_being_freed(view: View, gpu: &Gpu) -> bool {
    let worker = match occupant::of(view, gpu) {
        Occupant::Worker(worker) => worker,
        Occupant::Nobody => return gpu.spec.holder.is_some(),
        Occupant::Placeholder(_) | Occupant::OtherPod => return false,
    };
    let pod = view.cache.pods.get(worker.worker());
    let deadline = pod.and_then(|pod| pod.metadata.deletion_timestamp.as_ref());
    deadline.is_some_and(|deadline| !view.clock.has_reached(deadline.0 + KILL_TIME))
}

fn is_free(view: View, gpu: &Gpu) -> bool {
    is_vacant(view, gpu) && occupant::of(view, gpu) == Occupant::Nobody
}

/// Whether the task's worker has a pod, or may have one that the watch does not show.
fn has_pod(view: View, task: &InferenceTask) -> bool {
    let worker = task.worker();
    view.cache.pods.get(worker).is_some()
        || (view.expectations).is_unsettled(&Target::new(Kind::Pod, worker), view.clock.now)
        || !view.cache.leases.chosen_for(worker).is_empty()
}

/// A `Gpu` names its last pod for a moment after that has gone, so each worker has its own names.
fn blocker_name((namespace, worker): Id, number: u32) -> String {
    format!(
        "{BLOCKER_PREFIX}{}",
        digest(&format!("{namespace}/{worker}/{number}"))
    )
}

fn blocker(view: View, name: String, node: &str) -> Pod {
    let mut pod = placeholder::new(view.template, name);
    let spec = pod.spec.get_or_insert_default();
    binding::leave_to_kube_scheduler(spec, node);
    spec.tolerations = Some(vec![Toleration {
        operator: Some("Exists".to_owned()),
        ..Toleration::default()
    }]);
    pod
}

pub fn delete(placeholder: &Arc<Pod>, writes: &mut WriteQueue) {
    if !pod_status::is_terminating(placeholder) {
        writes.push(Write::DeletePod(placeholder.clone()));
    }
}
