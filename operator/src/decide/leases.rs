//! Gives each GPU the worker that its task names, and takes it back from one that is of no use.
//!
//! ```text
//! no holder ─▶ set holder ─▶ create pod ─▶ bind ─▶ … ─▶ delete pod ─▶ pod gone ─▶ next holder, or none
//! ```
//!
//! Each step waits until the watches show the one before. A pod is bound only while the cache shows
//! both it and its lease, and the holder changes only while the cache shows no such pod. So a GPU
//! never has two workers, however stale the cache is.

use std::collections::HashSet;
use std::sync::Arc;

use warmset_crds::{Gpu, InferenceTask};

use super::{Claims, View, Writes, fleet};
use crate::table::id;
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

/// Deletes each worker that holds no lease, as when its `Gpu` was deleted or made anew. Returns the
/// GPUs that such workers may still be using.
fn remove_strays<'a>(view: View<'a>, writes: &mut Writes) -> HashSet<&'a str> {
    let mut occupied = HashSet::new();
    for pod in view.world.pods.iter().map(|cached| &cached.object) {
        let name = worker::gpu_of(pod).unwrap_or_default();
        let holder = (view.world.gpus.get(("", name))).and_then(|gpu| gpu.spec.holder.as_ref());
        if holder.is_some_and(|holder| id(&**pod) == (&holder.namespace, &holder.pod)) {
            continue;
        }
        if worker::occupies_gpu(pod) {
            occupied.insert(name);
        }
        if !worker::is_terminating(pod) {
            writes.extend([Write::DeletePod(pod.clone())]);
        }
    }
    occupied
}

fn next_step(
    view: View,
    gpu: &Arc<Gpu>,
    tasks: &[&InferenceTask],
    occupied: bool,
) -> Option<Write> {
    let View { world, now, .. } = view;
    let is_unsettled = |kind, id| world.ledger.is_unsettled(&Target::new(kind, id), now);
    // A task that is only reserved may yet be refused, so no worker starts or stops for it.
    let exists = |task: &InferenceTask| task.metadata.uid.is_some();
    let next = tasks.iter().find(|task| exists(task) && !occupied);
    let next_holder = || next.map(|task| task.holder());

    let Some(holder) = &gpu.spec.holder else {
        return next_holder().map(|holder| Write::SetHolder(gpu.clone(), Some(holder)));
    };
    let pod_id = (holder.namespace.as_str(), holder.pod.as_str());
    if is_unsettled(Kind::Gpu, id(&**gpu)) || is_unsettled(Kind::Pod, pod_id) {
        return None;
    }
    match (
        tasks.iter().find(|task| task.is_for(gpu)),
        world.pods.get(pod_id),
    ) {
        (Some(task), _) if !exists(task) => None,
        (Some(_), None) => Some(Write::CreatePod(view.template.pod(gpu, holder).into())),
        (Some(_), Some(pod)) => (worker::state(pod) == State::Unbound).then(|| Write::BindPod {
            pod: pod.clone(),
            node: gpu.spec.node.clone(),
        }),
        (None, Some(pod)) => {
            let keep =
                next.is_none() && !fleet::is_unhealthy(gpu) && fleet::is_worth_keeping(view, pod);
            (!keep && !worker::is_terminating(pod)).then(|| Write::DeletePod(pod.clone()))
        }
        (None, None) => Some(Write::SetHolder(gpu.clone(), next_holder())),
    }
}
