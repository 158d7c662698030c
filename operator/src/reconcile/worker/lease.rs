//! Gives each worker the GPUs that its tasks name, and takes them back from one that is of no use.
//!
//! ```text
//! set holders ─▶ create pod ─▶ seal ─▶ bind ─▶ … ─▶ delete pod ─▶ pod gone ─▶ next holder, or none
//! ```
//!
//! Each step waits until the watches show the one before, on all of the worker's GPUs. A pod is bound
//! only once each `Gpu` is sealed with the pod's UID, and a holder changes only once the API server
//! has no such pod. The seal and the change are conditional on the `Gpu`'s version, so whoever
//! changes the holder has seen the seal and looked for the pod after it. So a GPU never has two
//! workers, however stale a cache is, even while two operators run.
//!
//! A worker takes its leases only when it is next on all of its GPUs and all of them are free. They
//! are separate objects, so it may still end up with only some, and it gives those back if it loses
//! that place. The tasks are in the same order on every GPU, so two workers never wait for each other.
//!
//! kube-scheduler binds a pod that has PVCs or a claim, so its last step removes its scheduling gate.
//! In shared allocation it is kubelet that gives a GPU to one pod at a time. There the holder is
//! whichever worker kubelet chose, and the steps before "delete pod" are those of [`shared`].

use std::collections::HashSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use warmset_crds::{Allocation, Gpu, HOLDER_UID_ANNOTATION, Holder, InferenceTask};

use super::occupant::{self, Occupant};
use super::{health, launch, shared};
use crate::executor::write::{Kind, Target, Write};
use crate::meta::{Id, created, id, uid};
use crate::pod::pod_status::{self, State};
use crate::pod::{check_pod, gpu_request};
use crate::reconcile::reservations::{Reservation, Reservations};
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

pub fn reconcile<'a>(view: View<'a>, reservations: &Reservations<'a>, writes: &mut WriteQueue) {
    let leases = Leases {
        view,
        reservations,
        occupied: remove_strays(view, reservations, writes),
    };
    for gpu in view.cache.gpus.iter().map(|cached| &cached.object) {
        if let Some(holder) = &gpu.spec.holder {
            let held = view.cache.held_by(holder.worker());
            // A worker takes its step once, when its first GPU comes up.
            if held.first().is_some_and(|first| Arc::ptr_eq(first, gpu)) {
                leases.advance(holder.worker(), held, writes);
            }
        } else if leases.next_holder(gpu).is_some() {
            writes.push(leases.hand_over(gpu));
        }
        // An autoscaler may remove an empty node, so a placeholder stays until the worker's pod exists.
        if let Occupant::Placeholder(placeholder) = occupant::of(view, gpu)
            && (leases.next_on(gpu))
                .is_some_and(|next| view.cache.pods.get(next.task.worker()).is_some())
        {
            shared::delete(placeholder, writes);
        }
    }
    shared::reconcile(view, reservations, &leases.occupied, writes);
}

struct Leases<'r, 'a> {
    view: View<'a>,
    reservations: &'r Reservations<'a>,
    /// The GPUs that a worker with no lease may still be using.
    occupied: HashSet<&'a str>,
}

impl<'a> Leases<'_, 'a> {
    /// The task whose worker is to hold the GPU next. No worker starts or stops for a task that is
    /// still being created.
    fn next_on(&self, gpu: &Gpu) -> Option<&Reservation<'a>> {
        let name = id(gpu).1;
        let mut queue = self.reservations.on(name).iter();
        queue.find(|next| next.exists() && !self.occupied.contains(name))
    }

    fn next_holder(&self, gpu: &Gpu) -> Option<Holder> {
        match (gpu.allocation(), occupant::of(self.view, gpu)) {
            (Allocation::Shared, Occupant::Worker(worker)) => Some(worker.clone()),
            (Allocation::Shared, _) => None,
            _ => (self.next_on(gpu).map(|next| next.task))
                .filter(|task| self.may_lease_all(task))
                .map(InferenceTask::holder),
        }
    }

    /// Whether the task's worker is next on each of its GPUs, and no other worker's pod is on any.
    fn may_lease_all(&self, task: &InferenceTask) -> bool {
        let cache = self.view.cache;
        let is_in_the_way = |holder: &Holder| {
            let pod = cache.pods.get(holder.worker());
            holder.worker() != task.worker()
                && pod.is_some_and(|pod| !pod_status::is_as_good_as_gone(pod))
        };
        task.spec.gpus.iter().all(|name| {
            cache.gpus.get(("", name)).is_some_and(|gpu| {
                (self.next_on(gpu)).is_some_and(|next| next.task.worker() == task.worker())
                    && !gpu.spec.holder.as_ref().is_some_and(is_in_the_way)
            })
        })
    }

    fn hand_over(&self, gpu: &Arc<Gpu>) -> Write {
        Write::SetHolder(gpu.clone(), self.next_holder(gpu))
    }

    fn advance(&self, worker: Id<'a>, held: &[Arc<Gpu>], writes: &mut WriteQueue) {
        let (view, pod_target) = (self.view, Target::new(Kind::Pod, worker));
        let is_unsettled = |target: &Target| view.expectations.is_unsettled(target, view.clock.now);
        if is_unsettled(&pod_target)
            || (held.iter()).any(|gpu| is_unsettled(&Target::new(Kind::Gpu, id(&**gpu))))
        {
            return;
        }
        let (pod, queue) = (view.cache.pods.get(worker), self.reservations.of(worker));
        // A new pod of the same name could be given another GPU.
        let has_left = pod.is_none() && held[0].allocation() == Allocation::Shared;
        if let Some(first) = queue.first().filter(|_| !has_left) {
            let is_held = |name| held.iter().any(|gpu| id(&**gpu).1 == name);
            if !first.exists() {
                // It may yet be refused.
            } else if view.cache.gpus_of(first.task).all(is_held) {
                start(view, held, pod, queue, writes);
            } else if pod.is_none() && !self.may_lease_all(first.task) {
                writes.extend(held.iter().map(|gpu| self.hand_over(gpu)));
            }
        } else if let Some(pod) = pod.filter(|pod| !pod_status::is_as_good_as_gone(pod)) {
            // A deletion that had no clear answer is sent again.
            let must_go = held.iter().any(|gpu| self.next_on(gpu).is_some())
                || view.expectations.is_deleting_pod(&pod_target)
                || !health::is_worth_keeping(view, pod);
            if must_go && !pod_status::is_terminating(pod) {
                writes.push(Write::DeletePod(pod.clone()));
            }
        } else {
            writes.extend(held.iter().map(|gpu| self.hand_over(gpu)));
        }
    }
}

/// Takes the next step toward the pod that the worker's tasks need.
fn start(
    view: View,
    held: &[Arc<Gpu>],
    pod: Option<&Arc<Pod>>,
    queue: &[Reservation],
    writes: &mut WriteQueue,
) {
    let Some(pod) = pod else {
        let gpus: Vec<_> = held.iter().map(Arc::as_ref).collect();
        writes.push(launch::create_pod(view, &gpus, queue));
        return;
    };
    if pod_status::state(pod) != State::Unbound {
        return launch::add_tolerations(view, pod, queue, writes);
    }
    let is_sealed = |gpu: &Arc<Gpu>| {
        (gpu.annotations().get(HOLDER_UID_ANNOTATION)).is_some_and(|seal| seal == uid(&**pod))
    };
    if !held.iter().all(is_sealed) {
        let unsealed = held.iter().filter(|gpu| !is_sealed(gpu));
        writes.extend(unsealed.map(|gpu| Write::SealLease(gpu.clone(), uid(&**pod).to_owned())));
    } else if pod_status::is_gated(pod) {
        writes.push(Write::UngatePod(pod.clone()));
    } else {
        writes.push(Write::BindPod {
            pod: pod.clone(),
            node: queue[0].task.spec.node.clone(),
        });
    }
}

/// Deletes each worker that has lost a lease, as when its `Gpu` was deleted or created again.
/// Returns the GPUs that such workers may still be using.
fn remove_strays<'a>(
    view: View<'a>,
    reservations: &Reservations<'a>,
    writes: &mut WriteQueue,
) -> HashSet<&'a str> {
    let mut occupied = HashSet::new();
    let pods = view.cache.pods.iter().map(|cached| &cached.object);
    for pod in pods.filter(|pod| !check_pod::is_check(pod) && is_stray(view, reservations, pod)) {
        // In shared allocation, kubelet keeps other pods off its GPU.
        let is_shared = gpu_request::allocation_of(pod) == Allocation::Shared;
        if !is_shared && !pod_status::is_as_good_as_gone(pod) {
            occupied.extend(pod_status::gpus_of(pod));
        }
        if !pod_status::is_terminating(pod) {
            writes.push(Write::DeletePod(pod.clone()));
        }
    }
    occupied
}

fn is_stray(view: View, reservations: &Reservations, pod: &Pod) -> bool {
    if gpu_request::allocation_of(pod) != Allocation::Shared {
        let held = view.cache.held_by(id(pod));
        return !pod_status::gpus_of(pod).all(|name| held.iter().any(|gpu| id(&**gpu).1 == name));
    }
    match view.cache.leases.chosen_for(id(pod)) {
        [] => reservations.of(id(pod)).is_empty(),
        // A `Gpu` that was created again has a new socket, which the worker cannot reach.
        chosen => chosen.iter().any(|gpu| created(&**gpu) > created(pod)),
    }
}
