//! How long a worker stays when it has no job.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use warmset_core::Profile;

use super::health;
use crate::cache::store::Cached;
use crate::meta::{Id, id};
use crate::reconcile::view::View;

/// The pod of a worker with no task, once it should be removed.
pub fn expired<'a>(view: View<'a>, worker: Id) -> Option<&'a Arc<Pod>> {
    let pod = view.cache.pods.cached(worker)?;
    let idle_since = pod.first_seen.max(view.history.last_ends(worker).job);
    let is_due = (view.clock).has_reached(idle_since + view.settings.worker_idle)
        || must_release_pvcs(view, pod, |_| false);
    // The lease's state machine deletes any other.
    (is_due && health::is_worth_keeping(view, &pod.object)).then_some(&pod.object)
}

/// Whether the worker is in the way of others who want its PVCs. A PVC cannot be deleted while a
/// pod mounts it, and an exclusive one cannot be mounted elsewhere. Jobs that do not need the PVCs
/// do not put this off, and a PVC that `is_needed` is not idle.
pub fn must_release_pvcs(
    view: View,
    pod: &Cached<Pod, Profile>,
    is_needed: impl Fn(&str) -> bool,
) -> bool {
    let (worker, profile) = (id(&*pod.object), &pod.derived);
    let is_unused = |(_, name): Id| {
        let last_use = pod.first_seen.max(view.history.last_use(worker, name));
        !is_needed(name) && view.clock.has_reached(last_use + view.settings.pvc_idle)
    };
    (profile.pvcs.iter()).any(|mount| view.cache.usable_pvc((worker.0, &mount.name)).is_none())
        || view.cache.exclusive_pvcs(worker.0, profile).any(is_unused)
}
