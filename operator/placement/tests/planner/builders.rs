//! Small builders, so that each case states only what matters to it.

use std::sync::LazyLock;

use warmset_core::{ModelKey, ModelUri};
use warmset_placement::{Gpu, Job, NodeState, Snapshot, Time, Worker};

pub const NOW: Time = Time::from_secs(1000);

pub static LLAMA: LazyLock<ModelKey> = LazyLock::new(|| key("hf://org/llama"));
pub static QWEN: LazyLock<ModelKey> = LazyLock::new(|| key("hf://org/qwen"));

fn key(uri: &str) -> ModelKey {
    uri.parse::<ModelUri>().unwrap().key()
}

pub fn empty(name: &str) -> Gpu<'_> {
    Gpu {
        name,
        healthy: true,
        schedulable: true,
        node: NodeState::Ready,
        busy_for: None,
        worker: Worker::None,
    }
}

pub fn holding<'a>(name: &'a str, namespace: &'a str, models: &[&ModelKey]) -> Gpu<'a> {
    let resident = models.iter().copied().cloned().collect();
    Gpu {
        worker: Worker::Usable {
            namespace,
            resident,
        },
        ..empty(name)
    }
}

pub fn busy<'a>(gpu: Gpu<'a>, namespace: &'a str) -> Gpu<'a> {
    Gpu {
        busy_for: Some(namespace),
        ..gpu
    }
}

/// A job for [`LLAMA`].
pub fn job(namespace: &str, created_seconds: u64) -> Job<'_> {
    Job {
        namespace,
        model: &LLAMA,
        created: Time::from_secs(created_seconds),
        not_before: Time::ZERO,
        failed_on: Vec::new(),
    }
}

pub fn snapshot<'a>(gpus: &[Gpu<'a>], jobs: &[Job<'a>]) -> Snapshot<'a> {
    Snapshot {
        gpus: gpus.to_vec(),
        jobs: jobs.to_vec(),
        ..Snapshot::default()
    }
}
