//! The GPUs, their nodes and their workers in the planner's terms.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::Pod;
use warmset_core::{Profile, Start, Tier};
use warmset_crds::Gpu;
use warmset_placement::{
    self as planner, Availability, IdleState, Memory, Resident, Resources, Tenant, Worker,
    WorkerAge,
};

use super::wide_workers::WideWorkers;
use crate::cache::derived::{self, CachedGpu};
use crate::executor::write::{Kind, Target};
use crate::meta::{Id, id, since_epoch};
use crate::pod::pod_status::{self, State};
use crate::pod::runtime_pod;
use crate::reconcile::job::demand::Demand;
use crate::reconcile::job::preemption;
use crate::reconcile::reservations::{Reservation, Reservations};
use crate::reconcile::view::View;
use crate::reconcile::worker::health::{self, is_worth_keeping};
use crate::reconcile::worker::occupant::{self, Occupant};
use crate::reconcile::worker::schedulable::{describe_gpu, describe_node, node_of};
use crate::reconcile::worker::{idle, shared, size};
use crate::scheduling::{gpu_quota, runtimes};

/// Every GPU in the cache's order, and the nodes that have them.
pub fn describe<'a>(
    view: View<'a>,
    reservations: &Reservations<'a>,
    demands: &[Demand<'a>],
) -> (Vec<planner::Node<'a>>, Vec<planner::Gpu<'a>>) {
    let template = view.template.digest();
    let retrying = (demands.iter()).flat_map(|it| preemption::cleared_gpus(view, &it.job.object));
    let reserved: HashSet<_> = retrying.chain(reservations.cleared()).collect();
    let wanted_pvcs: HashSet<_> = (demands.iter())
        .flat_map(|it| {
            view.cache
                .exclusive_pvcs(id(&*it.job.object).0, &it.job.derived.profile)
        })
        .collect();
    let unsettled_nodes = nodes_with_displaced_workers(view, reservations);
    let (mut nodes, mut gpus, mut indices) = (Vec::new(), Vec::new(), HashMap::new());
    let mut wide_workers = WideWorkers::default();
    for cached in view.cache.gpus.iter() {
        let (gpu, name) = (&*cached.object, id(&*cached.object).1);
        let (index, node) = *indices.entry(&gpu.spec.node).or_insert_with(|| {
            let node = node_of(view, gpu);
            nodes.push(planner::Node {
                free: node.map(|node| view.cache.capacity.for_workers(node)),
                ..describe_node(view, &gpu.spec.node, node)
            });
            (nodes.len() - 1, node)
        });
        let (queue, holder) = (reservations.on(name), gpu.spec.holder.as_ref());
        let worker_size = size::on_gpu(view, gpu, queue);
        let next = next_worker(view, gpu, queue, &template, &wanted_pvcs);
        let worker = next.map_or(Worker::None, |it| it.worker);
        let requested = match next {
            Some(NextWorker {
                id,
                gpu_count: gpu_count @ 2..,
                ..
            }) if !wide_workers.add(id, gpu_count, gpus.len()) => {
                size_of_outgoing_worker(view, gpu, id)
            }
            _ => worker_size,
        };
        nodes[index].free = nodes[index].free.map(|free| free.minus(requested));
        let resident = resident(cached, worker, queue);
        let mut described = describe_gpu(gpu, node);
        let occupant = occupant::of(view, gpu);
        let is_held = reservations.is_held(name);
        if (is_held || occupant == Occupant::OtherPod)
            && described.availability == Availability::Available
        {
            described.availability = Availability::OtherPod;
        }
        // kubelet has given it to a worker that has no lease yet, or is about to.
        let is_changing_hands = worker == Worker::None
            && (matches!(occupant, Occupant::Worker(_))
                || unsettled_nodes.contains(&*gpu.spec.node));
        if matches!(worker, Worker::Usable(own) if own.profile.runtime.is_some()) {
            // A server has one model, and a worker has one server.
            described.max_models = 1;
        }
        gpus.push(planner::Gpu {
            node: index,
            worker: if is_changing_hands || is_held || reserved.contains(name) {
                Worker::Unavailable
            } else {
                worker
            },
            worker_age: worker_age(view, gpu, queue),
            worker_size,
            quota_resource: gpu_quota::resource_of(gpu),
            holder: holder.map(|holder| holder.namespace.as_str()),
            tasks: tasks(view, queue, &resident),
            idle_state: match holder.filter(|_| queue.is_empty()) {
                _ if reservations.is_cancelling(name) => IdleState::Cancelling,
                Some(_) if reservations.has_expired(name) => IdleState::Expired,
                Some(holder) if idle::expired(view, holder.worker()).is_some() => {
                    IdleState::Expired
                }
                _ => IdleState::Ready,
            },
            resident,
            downloading: gpu.spec.download.as_ref().map(|it| &it.model),
            memory: memory(view, gpu),
            ..described
        });
    }
    wide_workers.join(&mut gpus);
    (nodes, gpus)
}

/// A worker counts against its node on its first GPU. On its others, only the one that it replaces does.
fn size_of_outgoing_worker(view: View, gpu: &Gpu, next: Id) -> Resources {
    let outgoing = (gpu.spec.holder.as_ref()).filter(|holder| holder.worker() != next);
    match outgoing.and_then(|holder| view.cache.held_by(holder.worker()).first()) {
        Some(first) if id(&**first) == id(gpu) => size::on_gpu(view, gpu, &[]),
        _ => Resources::default(),
    }
}

/// The nodes where a worker's planned GPU has gone to another pod, so that it will take a free one.
fn nodes_with_displaced_workers<'a>(
    view: View<'a>,
    reservations: &Reservations<'a>,
) -> HashSet<&'a str> {
    let is_taken = |name: &String| {
        let occupant = (view.cache.gpus.get(("", name))).map(|gpu| occupant::of(view, gpu));
        matches!(occupant, Some(Occupant::Worker(_) | Occupant::OtherPod))
    };
    let starts = reservations
        .queues()
        .filter(|it| shared::awaits_gpu(view, it));
    (starts.map(|start| start[0].task))
        .filter(|task| {
            view.cache.pods.get(task.worker()).is_some() && task.spec.gpus.iter().any(is_taken)
        })
        .map(|task| task.spec.node.as_str())
        .collect()
}

fn memory(view: View, gpu: &Gpu) -> Option<Memory> {
    let memory = gpu.status.as_ref()?.memory?;
    let mut usable_bytes = (memory.total_bytes).saturating_sub(memory.used_by_others_bytes);
    if let Some((found_bytes, until)) = view.history.usable_bytes(gpu) {
        view.clock.wake_at(until);
        usable_bytes = usable_bytes.min(found_bytes);
    }
    Some(Memory {
        total_bytes: memory.total_bytes,
        usable_bytes,
        free_bytes: memory.free_bytes,
    })
}

#[derive(Clone, Copy)]
struct NextWorker<'a> {
    id: Id<'a>,
    gpu_count: usize,
    worker: Worker<'a>,
}

/// The worker that one more task would find. `wanted_pvcs` are those that waiting jobs need.
fn next_worker<'a>(
    view: View<'a>,
    gpu: &'a Gpu,
    queue: &[Reservation<'a>],
    template: &str,
    wanted_pvcs: &HashSet<Id>,
) -> Option<NextWorker<'a>> {
    let pod_id: Id = match (queue.last(), &gpu.spec.holder) {
        (Some(last), _) => (id(last.task).0, &last.task.spec.worker),
        (None, Some(holder)) => (&holder.namespace, &holder.pod),
        (None, None) => return None,
    };
    let cached = view.cache.pods.cached(pod_id);
    let pod = cached.map(|cached| &cached.object);
    let (expectations, target) = (&view.expectations, Target::new(Kind::Pod, pod_id));
    let is_leaving = if expectations.is_deleting_pod(&target) || health::is_broken(gpu, pod_id) {
        true
    } else if queue.is_empty() {
        expectations.is_unsettled(&target, view.clock.now)
            || pod.is_none_or(|pod| !is_worth_keeping(view, pod))
    } else {
        pod.is_some_and(|pod| {
            // Its tasks have not started, and must stay open to preemption.
            !matches!(pod_status::state(pod), State::Unbound | State::Stuck { .. })
                && !is_worth_keeping(view, pod)
        })
    };
    // The pod is created from its first task.
    let first = queue.iter().find(|it| it.task.worker() == pod_id);
    let profile = (cached.map(|pod| &pod.derived))
        .or(first.map(|first| &first.task.spec.profile))
        .unwrap_or(Profile::PLAIN);
    let is_needed = |name: &str| {
        let mut queued = queue.iter().flat_map(|it| &it.task.spec.profile.pvcs);
        queued.any(|mount| mount.name == name) || wanted_pvcs.contains(&(pod_id.0, name))
    };
    let worker = match pod {
        _ if is_leaving => Worker::Unavailable,
        Some(pod) if pod_status::template_of(pod) != Some(template) => Worker::Outdated,
        _ if cached.is_some_and(|pod| idle::must_release_pvcs(view, pod, is_needed)) => {
            Worker::Outdated
        }
        _ if has_old_runtime(view, profile, pod.map(|pod| &**pod), queue) => Worker::Outdated,
        _ => Worker::Usable(Tenant {
            namespace: pod_id.0,
            profile,
        }),
    };
    Some(NextWorker {
        id: pod_id,
        gpu_count: profile.gpu_count(),
        worker,
    })
}

fn worker_age(view: View, gpu: &Gpu, queue: &[Reservation]) -> WorkerAge {
    if !queue.is_empty()
        && queue
            .iter()
            .all(|it| preemption::is_unstarted(view, it.task))
    {
        WorkerAge::Starting
    } else if (view.history.turns).is_in_turn(id(gpu).1, view.clock.now) {
        WorkerAge::New
    } else {
        WorkerAge::Established
    }
}

/// Whether the worker's runtime has been changed, removed or created since the worker was decided on.
fn has_old_runtime(
    view: View,
    profile: &Profile,
    pod: Option<&Pod>,
    queue: &[Reservation],
) -> bool {
    let current = runtimes::find(view, profile.runtime.as_deref());
    match queue.last() {
        Some(last) => last.task.spec.work.runtime.as_ref().map(|own| &own.spec) != current,
        None => pod.and_then(pod_status::runtime_of) != current.map(runtime_pod::digest).as_deref(),
    }
}

/// What the holder has in memory dies with it, so it counts only if the next task finds the holder.
fn resident<'a>(cached: &'a CachedGpu, worker: Worker, queue: &[Reservation]) -> Vec<Resident<'a>> {
    let gpu = &*cached.object;
    let holder_stays = matches!(worker, Worker::Usable(_))
        && queue.last().is_none_or(|last| last.task.is_for(gpu));
    let models = gpu.status.iter().flat_map(|status| &status.resident_models);
    (models.zip(&cached.derived.model_keys))
        .filter(|(model, _)| holder_stays || model.tier == Tier::Disk)
        .map(|(model, (key, lineage))| Resident {
            model: key.clone(),
            lineage,
            tier: model.tier,
            bytes: model.bytes,
            namespace: model.namespace.as_deref(),
        })
        .collect()
}

fn tasks<'a>(
    view: View,
    queue: &[Reservation<'a>],
    resident: &[Resident],
) -> Vec<planner::Task<'a>> {
    let tasks = queue.iter().map(|reservation| {
        let Reservation { task, first_seen } = *reservation;
        let work = &task.spec.work;
        let model = work.model_key();
        let is_held = (resident.iter()).any(|held| held.model == model && held.tier == Tier::Gpu);
        let start = task.status.as_ref().and_then(|report| report.start);
        planner::Task {
            namespace: id(task).0,
            size: derived::size_of_work(work),
            since: since_epoch(first_seen.max(view.history.last_ends(task.worker()).task)),
            cold: start.map_or(!is_held, |start| start == Start::Cold),
            priority: preemption::task_priority(view, reservation),
            // If a preempting task were recalled, the next plan would only preempt again.
            is_recallable: reservation.exists()
                && task.range().is_some()
                && task.status.is_none()
                && task.spec.preempts.is_none(),
            model,
        }
    });
    tasks.collect()
}
