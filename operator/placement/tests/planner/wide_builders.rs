//! Builders for fleets of several nodes, and for jobs and workers with several GPUs.

use std::ops::Range;
use std::sync::LazyLock;

use warmset_core::{Footprint, Heads, Policy, Priority, Profile};
use warmset_placement::{Gpu, Job, Learner, Node, Outcome, Snapshot, Tenant, Worker, plan};

use crate::builders::{LLAMA, NOW, empty, footprint, holding, job, running};

static PROFILES: LazyLock<Vec<Profile>> = LazyLock::new(|| {
    let profile = |gpus| Profile {
        gpus: (gpus > 1).then_some(gpus),
        ..Profile::default()
    };
    (0..=16).map(profile).collect()
});
static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..10_000).map(|n| n.to_string()).collect());

pub fn profile(gpus: usize) -> &'static Profile {
    &PROFILES[gpus]
}

/// Nodes with so many empty GPUs of 40 GiB. Nodes and GPUs are named by their indices.
pub fn nodes(sizes: &[u32]) -> Snapshot<'static> {
    let mut snapshot = Snapshot::default();
    for (node, &size) in sizes.iter().enumerate() {
        snapshot.nodes.push(Node {
            name: &NAMES[node],
            ..Node::default()
        });
        for slot in 0..size {
            let gpu = empty(&NAMES[snapshot.gpus.len()]);
            snapshot.gpus.push(Gpu { node, slot, ..gpu });
        }
    }
    snapshot
}

/// As [`job`], with workers of so many GPUs.
pub fn wide(gpus: usize) -> Job<'static> {
    Job {
        profile: profile(gpus),
        ..job(Policy::Fastest)
    }
}

/// Gives the GPUs to one idle worker that holds [`LLAMA`].
pub fn add_worker<'a>(snapshot: &mut Snapshot<'a>, gpus: Range<usize>, namespace: &'a str) {
    let profile = profile(gpus.len());
    for gpu in &mut snapshot.gpus[gpus.clone()] {
        gpu.resident = holding("", namespace, &[&LLAMA]).resident;
        gpu.worker = Worker::Usable(Tenant { namespace, profile });
        gpu.members = gpus.clone().filter(|_| gpus.len() > 1).collect();
        gpu.holder = Some(namespace);
    }
}

/// The same, with a task of this priority.
pub fn add_busy_worker<'a>(
    snapshot: &mut Snapshot<'a>,
    gpus: Range<usize>,
    namespace: &'a str,
    priority: Priority,
) {
    add_worker(snapshot, gpus.clone(), namespace);
    for gpu in &mut snapshot.gpus[gpus] {
        gpu.tasks = running(gpu.clone(), namespace, &LLAMA).tasks;
        gpu.tasks[0].priority = Some(priority);
    }
}

/// Gives each of these GPUs a busy worker of its own.
pub fn occupy<'a>(snapshot: &mut Snapshot<'a>, gpus: &[usize], namespace: &'a str) {
    for &gpu in gpus {
        add_busy_worker(snapshot, gpu..gpu + 1, namespace, Priority::Normal);
    }
}

/// It knows that namespace `a`'s [`LLAMA`] takes this much, and has so many heads.
pub fn with_heads(gib: u64, heads: u64) -> Learner {
    let heads = Some(Heads {
        query: heads,
        key_value: heads,
    });
    let (mut learner, rest) = (Learner::default(), footprint(gib));
    learner.measured("a", &LLAMA, Footprint { heads, ..rest }, NOW);
    learner
}

/// For each decision in the order of the jobs: its GPUs, or why it has none.
pub fn sets_with<'a>(snapshot: &Snapshot<'a>, jobs: &[Job<'a>], learner: &Learner) -> Vec<String> {
    let mut snapshot = snapshot.clone();
    snapshot.jobs = jobs.to_vec();
    let mut decisions = plan(&snapshot, learner, NOW).decisions;
    decisions.sort_by_key(|decision| decision.job);
    let describe = |outcome| match outcome {
        Outcome::Place(assignment) => format!("{:?}", assignment.gpus),
        Outcome::Wait(wait) => wait.to_string(),
        other => format!("{other:?}"),
    };
    (decisions.into_iter().map(|it| describe(it.outcome))).collect()
}

/// The same for a model that fits any GPU, with "waits" for any reason.
pub fn sets<'a>(snapshot: &Snapshot<'a>, jobs: &[Job<'a>]) -> Vec<String> {
    let short = |it: String| {
        if it.contains("GPUs") {
            "waits".to_owned()
        } else {
            it
        }
    };
    (sets_with(snapshot, jobs, &with_heads(1, 8))
        .into_iter()
        .map(short))
    .collect()
}
