//! A `Gpu`, its node and its worker in the planner's terms.

use k8s_openapi::api::core::v1::{Node, Pod};
use warmset_core::ResidentModel;
use warmset_crds::{Gpu, GpuState, gpu_resource};
use warmset_placement::{self as planner, NodeState, Worker};

use super::progress::START_DEADLINE;
use super::{Claims, View};
use crate::meta::created;
use crate::table::id;
use crate::worker::{self, State};
use crate::write::{Kind, Target};

/// Every GPU, in the world's order.
pub fn snapshot<'a>(view: View<'a>, claims: &Claims<'a>) -> Vec<planner::Gpu<'a>> {
    let profile = view.template.profile();
    let gpus = view.world.gpus.iter().map(|cached| {
        let gpu = &*cached.object;
        let mut described = describe(view, gpu);
        match claims.on(described.name).first() {
            Some(&task) => described.busy_for = Some(id(task).0),
            None => described.worker = idle_worker(view, gpu, &profile),
        }
        described
    });
    gpus.collect()
}

/// The GPU as if it were empty.
pub fn describe<'a>(view: View, gpu: &'a Gpu) -> planner::Gpu<'a> {
    let node = view.world.nodes.get(("", &gpu.spec.node));
    planner::Gpu {
        name: id(gpu).1,
        healthy: !is_unhealthy(gpu),
        schedulable: !gpu.spec.unschedulable,
        node: node.map_or(NodeState::NotReady, |node| node_state(view, node, gpu)),
        busy_for: None,
        worker: Worker::None,
    }
}

pub fn is_unhealthy(gpu: &Gpu) -> bool {
    (gpu.status.as_ref()).is_some_and(|status| status.state == GpuState::Unhealthy)
}

/// Whether a pod with no task could take one.
pub fn is_worth_keeping(view: View, pod: &Pod) -> bool {
    match worker::state(pod) {
        State::Running => true,
        State::Starting => view.now.duration_since(created(pod)) <= START_DEADLINE,
        State::Unbound | State::Stuck { .. } | State::Ended(_) => false,
    }
}

fn node_state(view: View, node: &Node, gpu: &Gpu) -> NodeState {
    let (Some(spec), Some(status)) = (&node.spec, &node.status) else {
        return NodeState::NotReady;
    };
    let mut conditions = status.conditions.iter().flatten();
    let mut taints = spec.taints.iter().flatten();
    // A `Gpu` outlives its plugin. kubelet's count falls to zero when the plugin hangs up.
    let offered = (status.allocatable.as_ref())
        .and_then(|allocatable| allocatable.get(&gpu_resource(gpu.spec.slot)))
        .is_some_and(|count| count.0 != "0");

    if !conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
        NodeState::NotReady
    } else if spec.unschedulable == Some(true) {
        NodeState::Cordoned
    } else if !taints.all(|taint| view.template.tolerates(taint)) {
        NodeState::Tainted
    } else if !offered || gpu.status.is_none() {
        NodeState::PluginNotReady
    } else {
        NodeState::Ready
    }
}

fn idle_worker<'a>(view: View, gpu: &'a Gpu, profile: &str) -> Worker<'a> {
    let Some(holder) = &gpu.spec.holder else {
        return Worker::None;
    };
    let pod_id = (holder.namespace.as_str(), holder.pod.as_str());
    let being_deleted = (view.world.ledger).is_unsettled(&Target::new(Kind::Pod, pod_id), view.now);
    match view.world.pods.get(pod_id) {
        Some(pod) if being_deleted || !is_worth_keeping(view, pod) => Worker::Stopping,
        Some(pod) if worker::profile_of(pod) != Some(profile) => Worker::Outdated,
        Some(_) => {
            let models = gpu.status.iter().flat_map(|status| &status.resident_models);
            Worker::Usable {
                namespace: &holder.namespace,
                resident: models.map(ResidentModel::key).collect(),
            }
        }
        None => Worker::Stopping,
    }
}
