//! Tells busy workers which models to download for the jobs that are waiting for them.

use std::collections::HashMap;

use warmset_core::{Download, ModelUri};
use warmset_crds::{Gpu, InferenceTask};
use warmset_placement::Plan;

use crate::executor::write::Write;
use crate::meta::id;
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;
use crate::scheduling::pending::Pending;

/// Quantizing a model as it loads can shrink it to about one part in this many.
const MOST_QUANTIZED: u64 = 4;

/// The plan must be complete, because a download that it does not list is stopped.
pub fn apply(
    view: View,
    reservations: &Reservations,
    jobs: &[Pending],
    plan: &Plan,
    writes: &mut WriteQueue,
) {
    let wanted: HashMap<_, _> = plan.downloads.iter().copied().collect();
    for (index, cached) in view.cache.gpus.iter().enumerate() {
        let gpu = &cached.object;
        let waiting = || Some(jobs[*wanted.get(&index)?].model.variant.clone());
        let variant = match queued_task(gpu, reservations) {
            // Each of a worker's GPUs has the same queue, and the worker needs telling only once.
            Some(task) => (view.cache.gpus_of(task).min() == Some(id(&**gpu).1))
                .then(|| task.spec.work.variant()),
            None => waiting(),
        };
        // A model on a PVC is read where it is.
        let variant = variant.filter(|variant| variant.uri.pvc().is_none());
        let current: Option<&ModelUri> = gpu.spec.download.as_ref().map(|it| &it.model);
        if current == variant.as_ref().map(|variant| &variant.uri) {
            continue;
        }
        writes.push_low_priority(|| {
            let download = variant.map(|variant| {
                let factor = (variant.quantization.as_ref()).map_or(1, |_| MOST_QUANTIZED);
                Download {
                    model: variant.uri.clone(),
                    for_runtime: variant.runtime.is_some(),
                    max_bytes: gpu_bytes(view, &gpu.spec.node).map(|it| it.saturating_mul(factor)),
                }
            });
            Some(Write::SetDownload(gpu.clone(), download))
        });
    }
}

/// The first task in the GPU's queue that will have to download its model.
fn queued_task<'a>(gpu: &Gpu, reservations: &Reservations<'a>) -> Option<&'a InferenceTask> {
    let (running, queued) = reservations.on(id(gpu).1).split_first()?;
    let resident = gpu.status.iter().flat_map(|status| &status.resident_models);
    let present = resident
        .filter(|it| (it.namespace.as_deref()).is_none_or(|owner| owner == id(running.task).0))
        .map(|it| &it.uri)
        .chain([&running.task.spec.work.model]);
    let own = queued.iter().filter(|it| it.task.is_for(gpu));
    own.map(|it| it.task)
        .find(|task| present.clone().all(|uri| *uri != task.spec.work.model))
}

/// The memory of all the node's GPUs. CPU slots have none.
fn gpu_bytes(view: View, node: &str) -> Option<u64> {
    let gpus = view.cache.gpus.iter().map(|gpu| &gpu.object);
    let own = gpus.filter(|gpu| gpu.spec.node == node);
    own.filter_map(|gpu| Some(gpu.status.as_ref()?.memory?.total_bytes))
        .reduce(u64::saturating_add)
}
