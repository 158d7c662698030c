//! Each pool's nodes and placeholders, and how far it may still grow.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use warmset_placement::{Availability, Memory, Obstacle, Pool, PoolCapacity, Snapshot};

use crate::history::scale_ups::{FailedNode, PoolRecord};
use crate::meta::{created, id};
use crate::pod::{placeholder, pod_status};
use crate::reconcile::view::View;

/// How long a node has to offer a GPU. Cluster Autoscaler gives it as long.
const JOIN_LIMIT: SignedDuration = SignedDuration::from_mins(15);
/// After a node fails, its pool does not grow until the autoscaler has had time to remove it.
const FIRST_PAUSE: SignedDuration = SignedDuration::from_mins(15);
const MAX_PAUSE_DOUBLINGS: u32 = 5;
/// One node with no usable GPU may be bad luck. This many count as a failure at once.
const MAX_UNUSABLE_NODES: usize = 2;

pub struct PoolState<'a> {
    pub capacity: PoolCapacity<'a>,
    /// Those that are not being deleted: the bound ones first, and then the oldest.
    pub placeholders: Vec<Placeholder<'a>>,
    /// Whether any of its nodes has shown the planner a GPU that works, or one that never will.
    pub has_gpus: bool,
    /// Why it must not grow, whatever its limit.
    pub halt: Option<String>,
    pub record: PoolRecord,
}

#[derive(Clone, Copy)]
pub struct Placeholder<'a> {
    pub pod: &'a Arc<Pod>,
    pub node: Option<&'a str>,
    pub stage: Stage,
    /// How much of its pool's limit it takes.
    pub gpus: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It has no node, or its node is joining. It stands for a GPU that is on its way.
    Awaited,
    /// The planner has seen its GPU, so a job that still waits cannot use that one.
    Arrived,
    /// Its node has not become usable in time.
    Failed,
}

/// What the planner sees of one node's GPUs.
#[derive(Clone, Copy, Default)]
struct Gpus {
    count: usize,
    is_any_in_service: bool,
    /// The least lasting of the others' obstacles.
    obstacle: Option<Obstacle>,
    usable_bytes: Option<u64>,
}

impl Gpus {
    fn may_yet_serve(self) -> bool {
        use Obstacle::{Degraded, NodeNotReady, NodeTainted, NotAllocatable, PluginNotReady};
        self.obstacle.is_none_or(|obstacle| {
            matches!(
                obstacle,
                NodeNotReady | NodeTainted | Degraded | PluginNotReady | NotAllocatable
            )
        })
    }

    fn why_unusable(self) -> String {
        match self.obstacle {
            Some(obstacle) => format!("its GPUs are {obstacle}"),
            None => "Warmset's device plugin reports no GPU on it".to_owned(),
        }
    }
}

pub fn survey<'a>(view: View<'a>, snapshot: &Snapshot<'a>) -> Vec<PoolState<'a>> {
    let pools = &view.settings.pools;
    if pools.is_empty() {
        return Vec::new();
    }
    let gpus = gpus_by_node(snapshot);
    let mut nodes = HashMap::<_, Vec<_>>::new();
    for node in view.cache.nodes.iter().map(|cached| &*cached.object) {
        if let Some(pool) = view.settings.pool_of(node) {
            let own = gpus.get(id(node).1).copied().unwrap_or_default();
            nodes.entry(&pool.name).or_default().push((node, own));
        }
    }
    let describe =
        |pool: &'a Pool| describe(view, pool, nodes.get(&pool.name).map_or(&[], |it| it));
    pools.iter().map(describe).collect()
}

fn gpus_by_node<'a>(snapshot: &Snapshot<'a>) -> HashMap<&'a str, Gpus> {
    let mut nodes = HashMap::<_, Gpus>::new();
    for gpu in &snapshot.gpus {
        let node = &snapshot.nodes[gpu.node];
        let tainted = (!node.taints.is_empty()).then_some(Obstacle::NodeTainted);
        let (gpus, obstacle) = (
            nodes.entry(node.name).or_default(),
            gpu.out_of_service(node),
        );
        gpus.count += 1;
        gpus.is_any_in_service |= obstacle.or(tainted).is_none();
        gpus.obstacle = gpus.obstacle.max(obstacle.or(tainted));
        if obstacle.is_none() && gpu.availability == Availability::Available {
            gpus.usable_bytes = (gpus.usable_bytes).max(gpu.memory.map(Memory::usable_when_new));
        }
    }
    nodes
}

fn describe<'a>(view: View<'a>, pool: &'a Pool, nodes: &[(&'a Node, Gpus)]) -> PoolState<'a> {
    let mut record = updated_record(view, pool, nodes);
    let mut by_node = placeholders_by_node(view, pool);
    let mut placeholders = by_node.remove(&None).unwrap_or_default();
    let asked_at = placeholders.iter().map(|it| created(&**it.pod)).min();
    let (mut size, mut joining_gpus, mut unusable) = (0, 0, Vec::new());
    for &(node, gpus) in nodes {
        let (name, mut own) = (
            id(node).1,
            by_node.remove(&Some(id(node).1)).unwrap_or_default(),
        );
        size += gpus.count.max(pool.gpus_per_node);
        // A node on which NVIDIA's software never starts gets no placeholder.
        let was_asked_for = gpus.count == 0 && asked_at.is_some_and(|at| at <= created(node));
        let awaited_since = (own.iter().map(|it| placeholder::bound_at(it.pod)).min())
            .or(was_asked_for.then(|| created(node)));
        let stage = if gpus.is_any_in_service {
            Stage::Arrived
        } else if awaited_since.is_some_and(|since| view.clock.has_reached(since + JOIN_LIMIT)) {
            note_failure(view, &mut record, name, gpus);
            Stage::Failed
        } else if gpus.may_yet_serve() {
            let is_new = !view.clock.has_reached(created(node) + JOIN_LIMIT);
            let asked_for: usize = own.iter().map(|it| it.gpus).sum();
            joining_gpus += asked_for.max(if is_new { pool.gpus_per_node } else { 0 });
            Stage::Awaited
        } else {
            // A spot node that is reclaimed says nothing about the next one.
            if awaited_since.is_some() && gpus.obstacle != Some(Obstacle::NodeLeaving) {
                unusable.push((name, gpus));
            }
            Stage::Arrived
        };
        for placeholder in &mut own {
            placeholder.stage = stage;
        }
        placeholders.append(&mut own);
    }
    // The watch on nodes may lag, so a placeholder whose node is unknown is still awaited.
    placeholders.extend(by_node.into_values().flatten());
    placeholders.sort_by_key(|it| (it.node.is_none(), created(&**it.pod), id(&**it.pod)));

    if let Some(&(name, gpus)) = unusable.get(MAX_UNUSABLE_NODES - 1) {
        note_failure(view, &mut record, name, gpus);
    }
    let halt = halt(view, &record);
    let new_nodes = match halt {
        Some(_) => 0,
        None => pool.max_gpus.saturating_sub(size) / pool.gpus_per_node,
    };
    PoolState {
        capacity: PoolCapacity {
            pool,
            usable_bytes: pool.gpu_bytes.min(record.usable_bytes.unwrap_or(u64::MAX)),
            spare_gpus: new_nodes * pool.gpus_per_node + joining_gpus,
        },
        has_gpus: (nodes.iter()).any(|(_, gpus)| gpus.is_any_in_service || !gpus.may_yet_serve()),
        placeholders,
        halt,
        record,
    }
}

fn placeholders_by_node<'a>(
    view: View<'a>,
    pool: &Pool,
) -> HashMap<Option<&'a str>, Vec<Placeholder<'a>>> {
    let mut by_node = HashMap::<_, Vec<_>>::new();
    for pod in view.cache.placeholders.iter().map(|cached| &cached.object) {
        if placeholder::pool_of(pod) == Some(&pool.name) && !pod_status::is_terminating(pod) {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
            let (stage, gpus) = (
                Stage::Awaited,
                pool.gpus_taken_by(placeholder::gpu_count(pod)),
            );
            (by_node.entry(node).or_default()).push(Placeholder {
                pod,
                node,
                stage,
                gpus,
            });
        }
    }
    by_node
}

/// A GPU offers a little less than its nominal memory. A model that fits only the nominal figure
/// would otherwise ask for node after node.
fn usable_bytes(nodes: &[(&Node, Gpus)]) -> Option<u64> {
    nodes.iter().filter_map(|(_, gpus)| gpus.usable_bytes).max()
}

fn updated_record(view: View, pool: &Pool, nodes: &[(&Node, Gpus)]) -> PoolRecord {
    let old = (view.history.scale_ups.pools.iter()).find(|record| record.pool == *pool);
    let is_fixed = |failure: &FailedNode| {
        nodes.iter().any(|&(node, gpus)| {
            gpus.is_any_in_service && (id(node).1 == failure.name || created(node) > failure.at)
        })
    };
    PoolRecord {
        pool: pool.clone(),
        usable_bytes: usable_bytes(nodes).max(old.and_then(|old| old.usable_bytes)),
        failure: old.and_then(|old| old.failure.clone().filter(|it| !is_fixed(it))),
    }
}

/// Nodes that fail during one pause count as one.
fn note_failure(view: View, record: &mut PoolRecord, node: &str, gpus: Gpus) {
    let last = record.failure.as_ref();
    if last.is_none_or(|last| view.clock.has_reached(pause_end(last))) {
        record.failure = Some(FailedNode {
            name: node.to_owned(),
            why: gpus.why_unusable(),
            at: view.clock.now,
            earlier: last.map_or(0, |last| last.earlier.saturating_add(1)),
        });
    }
}

fn pause_end(failure: &FailedNode) -> Timestamp {
    failure.at + FIRST_PAUSE * (1 << failure.earlier.min(MAX_PAUSE_DOUBLINGS))
}

fn halt(view: View, record: &PoolRecord) -> Option<String> {
    let failure @ FailedNode { name, why, .. } = record.failure.as_ref()?;
    let (pool, end) = (&record.pool.name, pause_end(failure));
    (!view.clock.has_reached(end)).then(|| {
        format!("pool {pool} does not grow until {end:.0}, because node {name} did not become usable: {why}")
    })
}
