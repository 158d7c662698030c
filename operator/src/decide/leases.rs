//! Gives each GPU the worker that its task names, and takes it back from one that is of no use.
//!
//! ```text
//! set holder ─▶ create pod ─▶ seal ─▶ bind ─▶ … ─▶ delete pod ─▶ pod gone ─▶ next holder, or none
//! ```
//!
//! Each step waits until the watches show the one before. A pod is bound only once the `Gpu` is
//! sealed with its UID, and the holder changes only once the API server has no such pod. The seal
//! and the change are conditional on the `Gpu`'s version, so whoever changes the holder has seen the
//! seal and looked for the pod after it. So a GPU never has two workers, however stale a cache is,
//! even while two operators run. For a pod with claims, the removal of its scheduling gate takes the
//! binding's place.

use std::collections::HashSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use warmset_crds::{Gpu, HOLDER_UID_ANNOTATION, Holder};

use super::claims::Claim;
use super::{Claims, View, Writes, health, mounts};
use crate::meta::uid;
use crate::startup::check_pod;
use crate::table::id;
use crate::tolerations;
use crate::worker::{self, State};
use crate::write::{Kind, Target, Write};

pub fn tend(view: View, claims: &Claims, writes: &mut Writes) {
    let occupied = remove_strays(view, writes);
    for cached in view.world.gpus.iter() {
        let name = id(&*cached.object).1;
        let tasks = claims.on(name);
        let step = next_step(view, &cached.object, tasks, occupied.contains(name));
        writes.extend(step);
    }
}

/// The worker of a GPU with no task, once it has been idle for too long.
pub fn overstayed<'a>(view: View<'a>, gpu: &Gpu) -> Option<&'a Arc<Pod>> {
    let (world, holder) = (view.world, gpu.spec.holder.as_ref()?);
    let pod = world.pods.cached((&holder.namespace, &holder.pod))?;
    let idle_since = (pod.first_seen).max(world.history.last_ends(id(gpu).1).job);
    let mut stay = world.settings.worker_idle;
    if !pod.facts.pvcs.is_empty() {
        stay = stay.min(world.settings.claim_idle);
    }
    // A claim cannot be deleted while a pod mounts it.
    let is_due = view.clock.has_reached(idle_since + stay)
        || !mounts::are_usable(view, &holder.namespace, &pod.facts);
    // Any other has been deleted already.
    (is_due && health::is_worth_keeping(view, gpu, &pod.object)).then_some(&pod.object)
}

/// Deletes each worker that holds no lease, as when its `Gpu` was deleted or made anew. Returns the
/// GPUs that such workers may still be using.
fn remove_strays<'a>(view: View<'a>, writes: &mut Writes) -> HashSet<&'a str> {
    let mut occupied = HashSet::new();
    for pod in view.world.pods.iter().map(|cached| &cached.object) {
        let name = worker::gpu_of(pod).unwrap_or_default();
        let holder = (view.world.gpus.get(("", name))).and_then(|gpu| gpu.spec.holder.as_ref());
        if check_pod::is_check(pod)
            || holder.is_some_and(|holder| id(&**pod) == (&holder.namespace, &holder.pod))
        {
            continue;
        }
        if !worker::is_as_good_as_gone(pod) {
            occupied.insert(name);
        }
        if !worker::is_terminating(pod) {
            writes.extend([Write::DeletePod(pod.clone())]);
        }
    }
    occupied
}

fn next_step(view: View, gpu: &Arc<Gpu>, line: &[Claim], occupied: bool) -> Option<Write> {
    let (world, now) = (view.world, view.clock.now);
    let is_unsettled = |kind, id| world.ledger.is_unsettled(&Target::new(kind, id), now);
    // No worker starts or stops for a task that is only reserved.
    let next = line.iter().find(|claim| claim.exists() && !occupied);
    let next_holder = || next.map(|claim| claim.task.holder());

    let Some(holder) = &gpu.spec.holder else {
        return next_holder().map(|holder| Write::SetHolder(gpu.clone(), Some(holder)));
    };
    let pod_id = (holder.namespace.as_str(), holder.pod.as_str());
    if is_unsettled(Kind::Gpu, id(&**gpu)) || is_unsettled(Kind::Pod, pod_id) {
        return None;
    }
    let pod = world.pods.get(pod_id);
    match (line.iter().find(|claim| claim.task.is_for(gpu)), pod) {
        (Some(claim), _) if !claim.exists() => None,
        (Some(_), _) => equip(view, gpu, holder, pod, line),
        (None, Some(pod)) if worker::is_as_good_as_gone(pod) => {
            Some(Write::SetHolder(gpu.clone(), next_holder()))
        }
        (None, Some(pod)) => {
            // A deletion that had no clear answer is seen through.
            let is_doomed = (world.ledger).is_deleting_pod(&Target::new(Kind::Pod, pod_id));
            let keep = next.is_none() && !is_doomed && health::is_worth_keeping(view, gpu, pod);
            (!keep && !worker::is_terminating(pod)).then(|| Write::DeletePod(pod.clone()))
        }
        (None, None) => Some(Write::SetHolder(gpu.clone(), next_holder())),
    }
}

/// Makes the holder the worker that its tasks need. A running pod can gain tolerations, so they are
/// no reason to replace one that is warm.
fn equip(
    view: View,
    gpu: &Arc<Gpu>,
    holder: &Holder,
    pod: Option<&Arc<Pod>>,
    line: &[Claim],
) -> Option<Write> {
    let tasks = (line.iter().map(|claim| claim.task)).filter(|task| task.is_for(gpu));
    let wanted = tasks.clone().flat_map(|task| &task.spec.tolerations);
    let Some(pod) = pod else {
        let first = &tasks.clone().next()?.spec;
        let runtime = first.work.runtime.as_ref().map(|runtime| &runtime.spec);
        let pod = (view.template).worker(gpu, holder, &first.profile, runtime, wanted);
        return Some(Write::CreatePod(pod.into()));
    };
    if worker::state(pod) == State::Unbound {
        if (gpu.annotations().get(HOLDER_UID_ANNOTATION)).is_none_or(|seal| seal != uid(&**pod)) {
            return Some(Write::SealLease(gpu.clone(), uid(&**pod).to_owned()));
        }
        if worker::is_gated(pod) {
            return Some(Write::UngatePod(pod.clone()));
        }
        return Some(Write::BindPod {
            pod: pod.clone(),
            node: gpu.spec.node.clone(),
        });
    }
    tolerations::widened(pod, wanted).map(|all| Write::SetTolerations(pod.clone(), all))
}
