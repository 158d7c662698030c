//! Small builders, so that each case states only what matters to it.

use std::sync::LazyLock;

use warmset_core::{Footprint, ModelKey, ModelUri, Policy, Priority, Tier, Variant};
use warmset_placement::{
    Gpu, Job, Learner, Memory, Node, Observation, Outcome, Resident, Snapshot, Task, Time, Worker,
    plan,
};

pub const NOW: Time = Time::from_secs(10_000);
pub const GIB: u64 = 1 << 30;

pub static LLAMA: LazyLock<ModelKey> = LazyLock::new(|| uri("llama").key());
pub static QWEN: LazyLock<ModelKey> = LazyLock::new(|| uri("qwen").key());
pub static PHI: LazyLock<ModelKey> = LazyLock::new(|| uri("phi").key());

pub fn uri(name: &str) -> Variant {
    let uri: ModelUri = format!("hf://org/{name}").parse().unwrap();
    uri.into()
}

pub fn node() -> Node<'static> {
    Node {
        name: "node",
        ..Node::default()
    }
}

pub fn empty(name: &str) -> Gpu<'_> {
    let gpu = Gpu {
        compute_capability: (8, 0),
        max_models: 2,
        max_tasks: 3,
        ..Gpu::new(name, "A100")
    };
    sized(gpu, 40)
}

pub fn sized(gpu: Gpu, gib: u64) -> Gpu {
    let memory = Some(Memory {
        total_bytes: gib * GIB,
        usable_bytes: gib * GIB,
        free_bytes: gib * GIB,
    });
    Gpu { memory, ..gpu }
}

/// Each model takes 8 GiB.
pub fn holding<'a>(name: &'a str, namespace: &'a str, models: &[&'a ModelKey]) -> Gpu<'a> {
    let resident = models.iter().map(|&model| Resident {
        model: model.clone(),
        lineage: model,
        tier: Tier::Gpu,
        bytes: 8 * GIB,
        namespace: None,
    });
    Gpu {
        worker: Worker::plain(namespace),
        resident: resident.collect(),
        ..empty(name)
    }
}

/// With one more task, which was assigned just now.
pub fn running<'a>(mut gpu: Gpu<'a>, namespace: &'a str, model: &ModelKey) -> Gpu<'a> {
    gpu.worker = Worker::plain(namespace);
    let cold = gpu.resident.iter().all(|resident| resident.model != *model);
    gpu.tasks.push(Task {
        namespace,
        model: model.clone(),
        size: 1,
        since: NOW,
        cold,
        priority: Some(Priority::Normal),
        is_recallable: false,
    });
    gpu
}

/// A job of namespace `a` for [`LLAMA`], created just now.
pub fn job(policy: Policy) -> Job<'static> {
    Job {
        created: NOW,
        policy,
        ..Job::new("a", &LLAMA)
    }
}

pub fn snapshot<'a>(gpus: &[Gpu<'a>], jobs: &[Job<'a>]) -> Snapshot<'a> {
    Snapshot {
        nodes: vec![node()],
        gpus: gpus.to_vec(),
        jobs: jobs.to_vec(),
        ..Snapshot::default()
    }
}

pub fn footprint(gib: u64) -> Footprint {
    Footprint {
        weight_bytes: gib * GIB,
        workspace_bytes: 0,
        kv_bytes_per_token: 0,
        max_context_length: 1024,
        ..Footprint::default()
    }
}

/// It knows that namespace `a`'s [`LLAMA`] takes this much.
pub fn measured(gib: u64) -> Learner {
    let mut learner = Learner::default();
    learner.measured("a", &LLAMA, footprint(gib), NOW);
    learner
}

/// Teaches that a job of namespace `a` loaded for 20 s, and then ran for this long.
pub fn ran(learner: &mut Learner, model: &ModelKey, product: &str, run_seconds: f64) {
    let load = Some((None, 20.0));
    learner.finished(&Observation {
        namespace: "a",
        model,
        product,
        size: 1,
        load,
        run_seconds,
    });
}

/// For each job in the snapshot's order: its GPU's name, or why it has none.
pub fn outcomes(snapshot: &Snapshot, learner: &Learner) -> Vec<String> {
    let mut decisions = plan(snapshot, learner, NOW).decisions;
    decisions.sort_by_key(|decision| decision.job);
    (decisions.iter())
        .map(|decision| match &decision.outcome {
            Outcome::Place(assignment) => snapshot.gpus[assignment.gpus[0]].name.to_owned(),
            Outcome::Wait(wait) => wait.to_string(),
            Outcome::BackOff => "back-off".to_owned(),
            Outcome::Reject(error) => error.to_string(),
            other => format!("{other:?}"),
        })
        .collect()
}

/// The outcomes with nothing learnt.
pub fn placed(gpus: &[Gpu], jobs: &[Job]) -> Vec<String> {
    outcomes(&snapshot(gpus, jobs), &Learner::default())
}
