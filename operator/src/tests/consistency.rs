//! What must be the same for all of a job's requests, whichever worker answers them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warmset_core::{Parameters, Work};
use warmset_crds::{GpuMemory, Phase};

use super::cluster::Cluster;
use super::objects::{self, MODEL};
use crate::meta::Id;

const JOB: Id = ("team", "job");

/// Runs a batch on GPUs that hold so many tokens each, and returns each range's GPU and work.
fn ranges(tokens: &[(&'static str, u64)], spec: &Value) -> (Cluster, Vec<(String, Work)>) {
    let nodes: Vec<_> = tokens.iter().map(|(gpu, _)| &gpu[..1]).collect();
    let mut cluster = Cluster::new(&nodes);
    for &(gpu, tokens) in tokens {
        let memory = GpuMemory {
            total_bytes: tokens + 1,
            free_bytes: tokens + 1,
            used_by_others_bytes: 0,
        };
        cluster.edit_status(gpu, |status| status.memory = Some(memory));
    }
    cluster.behaviour.model_context_length = Some(32_768);
    cluster.storage.speeds = (tokens.iter().map(|(gpu, _)| (gpu.to_string(), 20))).collect();
    cluster.storage.requests = 2000;
    cluster.submit_batch(JOB, spec);
    let mut seen = Vec::new();
    for _ in 0..200 {
        cluster.run_for(1);
        let ranges = cluster
            .tasks
            .all()
            .into_iter()
            .filter(|it| it.range().is_some());
        seen.extend(ranges.map(|task| (task.spec.gpus.join(","), task.spec.work)));
    }
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    (cluster, seen)
}

#[test]
fn mixed_gpus_all_run_the_context_length_of_the_first() {
    for tokens in [
        [8192, 4096, 40_000],
        [40_000, 8192, 4096],
        [100, 8192, 4096],
    ] {
        let gpus: Vec<_> = ["a.0", "b.0", "c.0"].into_iter().zip(tokens).collect();
        let (cluster, ranges) = ranges(&gpus, &json!({"parallelism": 3}));
        let model = cluster.status(JOB).model.as_ref().unwrap();
        let length = model.context_length.unwrap();
        assert!(length > 1024, "{tokens:?}");
        assert_eq!(cluster.behaviour.context_lengths, [length].into());
        let used: BTreeSet<_> = ranges.iter().map(|(gpu, _)| gpu.as_str()).collect();
        let large_enough = gpus.iter().filter(|&&(_, tokens)| tokens >= length);
        assert_eq!(used, large_enough.map(|&(gpu, _)| gpu).collect());
    }
}

#[test]
fn every_range_has_the_jobs_date_and_no_parameter_that_the_job_left_out() {
    let (cluster, ranges) = ranges(&[("a.0", 8192)], &json!({}));
    let created = crate::meta::created(cluster.jobs.get(JOB).unwrap());
    assert!(ranges.len() > 1);
    for (_, work) in ranges {
        assert_eq!(work.date(), created.into());
        assert_eq!(work.parameters, Parameters::default());
    }
}

#[test]
fn a_job_that_states_its_gpu_memory_still_fits_the_gpu_that_chose_its_context() {
    let spec = json!({"model": {"uri": MODEL, "gpuMemory": "7000"}});
    let (_, ranges) = ranges(&[("a.0", 8192)], &spec);
    assert_eq!(ranges[0].1.sizing.context_length, Some(7680));
}

#[test]
fn a_job_that_a_worker_of_protocol_3_began_gets_a_margin_once() {
    for (reported, pinned) in [(8200, 7680), (7680, 7680), (32_768, 32_768)] {
        let footprint = json!({
            "weightBytes": 1, "workspaceBytes": 0, "kvBytesPerToken": 1, "maxContextLength": 32_768,
        });
        let status = json!({
            "phase": "Pending",
            "model": {"contextLength": reported, "footprint": footprint},
            "results": [{"index": 0, "text": "a"}],
        });
        let mut job = objects::job(JOB);
        job.status = serde_json::from_value(status).unwrap();
        assert_eq!(job.pinned_context_length(), Some(pinned));
    }
}
