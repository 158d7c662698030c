//! Jobs whose workers hold several GPUs, from their specs to their answers.

use jiff::SignedDuration;
use serde_json::{Value, json};
use warmset_core::{Failure, Footprint, Heads, Reason, Report};
use warmset_crds::Allocation::{self, Dra, Exclusive, Shared};
use warmset_crds::{GpuMemory, Phase};

use super::cluster::Cluster;
use super::{metrics, objects, routing};
use crate::executor::write::Write;
use crate::meta::{Id, id};
use crate::pod::{gpu_request, placeholder};

const JOB: Id = ("team", "job");
const NEXT: Id = ("team", "next");
const MODES: [Allocation; 3] = [Exclusive, Shared, Dra];

/// Node `a` has these GPUs, each of 40 GiB, unless there are none.
pub fn cluster_of(allocation: Allocation, gpus: u32) -> Cluster {
    with_runtime(allocation, gpus, &json!({}))
}

/// The same, with a default runtime that has these fields.
pub fn with_runtime(allocation: Allocation, gpus: u32, runtime: &Value) -> Cluster {
    let mut cluster = routing::with_default(runtime);
    cluster.gpus.remove(("", "a.0"));
    cluster.nodes.remove(("", "a"));
    if gpus > 0 {
        cluster.add_sharing_node("a", allocation, gpus);
    }
    if allocation == Exclusive {
        cluster.shared_gpus.clear();
    }
    for slot in 0..gpus {
        cluster.edit_status(&format!("a.{slot}"), |status| {
            status.memory = Some(GpuMemory {
                total_bytes: 40 << 30,
                free_bytes: 40 << 30,
                used_by_others_bytes: 0,
            });
        });
    }
    cluster
}

pub fn width(gpus: u32) -> Value {
    json!({"gpusPerWorker": gpus})
}

pub fn too_large(gib: u64) -> Report {
    let heads = Some(Heads {
        query: 32,
        key_value: 8,
    });
    Report {
        footprint: Some(Footprint {
            weight_bytes: gib << 30,
            heads,
            ..Footprint::default()
        }),
        ..Report::failed(Failure::new(
            Reason::InsufficientGpuMemory,
            "it does not fit",
        ))
    }
}

/// Ends the only task with this report, before its worker has started.
pub fn refuse(cluster: &mut Cluster, report: Report) {
    cluster.behaviour.start = SignedDuration::from_hours(1);
    cluster.settle();
    let [task] = cluster.tasks.all().try_into().unwrap();
    (cluster.tasks).edit(id(&task), |task| task.status = Some(report));
    cluster.run_for(2);
}

pub fn finish(cluster: &mut Cluster) {
    cluster.behaviour.start = SignedDuration::ZERO;
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_for(3);
}

/// How many GPUs each of the job's attempts had.
pub fn widths(cluster: &Cluster, job: Id) -> Vec<usize> {
    (cluster.status(job).attempts.iter().map(|it| it.gpus.len())).collect()
}

#[test]
fn a_wide_worker_is_reused_and_then_replaced_whole_in_every_mode() {
    for allocation in MODES {
        let mut cluster = cluster_of(allocation, 4);
        let mut workers = Vec::new();
        for (name, gpus) in [("first", 4), ("second", 4), ("narrow", 1), ("last", 4)] {
            cluster.submit_with(("team", name), &width(gpus));
            cluster.run_for(3);
            cluster.assert_job(("team", name), Phase::Succeeded, "Succeeded", "");
            assert_eq!(widths(&cluster, ("team", name)), [gpus as usize]);
            let held = cluster.gpus.iter().filter(|gpu| gpu.spec.holder.is_some());
            assert_eq!(held.count(), gpus as usize, "{allocation:?} {name}");
            workers.push(cluster.only_pod().metadata.name);
        }
        workers.dedup();
        assert_eq!(workers.len(), 3);
    }
}

#[test]
fn a_stream_of_narrow_jobs_from_other_teams_does_not_starve_a_wide_one() {
    for allocation in MODES {
        let mut cluster = cluster_of(allocation, 3);
        cluster.behaviour.run = SignedDuration::from_secs(7);
        for second in 0..24 {
            if second == 5 {
                cluster.submit_with(JOB, &width(3));
            } else if second % 2 == 0 {
                cluster.submit((["x", "y", "z"][second % 3], &format!("job-{second}")));
            }
            cluster.run_for(1);
        }
        assert_eq!(widths(&cluster, JOB), [3], "{allocation:?}");
    }
}

#[test]
fn a_wide_job_preempts_every_victim_at_once_and_a_narrow_one_frees_a_whole_worker() {
    let mut cluster = cluster_of(Exclusive, 2);
    let victims = [("x", "low"), ("y", "low")];
    let sized = json!({"uri": objects::MODEL, "gpuMemory": "1Gi"});
    cluster.behaviour.outcome = None;
    for victim in victims {
        cluster.submit_with(victim, &json!({"priority": "Background"}));
    }
    cluster.run_for(1);
    cluster.submit_with(JOB, &json!({"gpusPerWorker": 2, "model": sized}));
    cluster.run_for(2);
    assert_eq!(cluster.status(JOB).phase, Phase::Running);
    assert_eq!(
        victims.map(|it| cluster.status(it).preemptions),
        [Some(1); 2]
    );

    cluster.submit_with(NEXT, &json!({"priority": "Critical", "model": sized}));
    cluster.run_for(2);
    assert_eq!(cluster.status(NEXT).phase, Phase::Running);
    assert_eq!(cluster.status(JOB).preemptions, Some(1));
    // The other GPU is reserved for the job that lost it.
    assert_eq!(id(&cluster.only_pod()).0, NEXT.0);
}

#[test]
fn a_model_is_widened_as_often_as_it_is_measured_and_the_next_job_starts_warm() {
    let mut cluster = cluster_of(Exclusive, 4);
    cluster.submit_with(JOB, &json!({"retryLimit": 0}));
    refuse(&mut cluster, too_large(78));
    let runtime = cluster.status(JOB).runtime.clone().unwrap();
    assert_eq!(
        (&*runtime.name, &*runtime.why),
        ("server", "the model needs 2 GPUs")
    );
    refuse(&mut cluster, too_large(90));
    cluster.behaviour.start = SignedDuration::ZERO;
    cluster.behaviour.outcome = Some(Report {
        footprint: too_large(90).footprint,
        ..objects::answered()
    });
    cluster.run_for(3);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!(widths(&cluster, JOB), [1, 2, 4]);
    assert_eq!(
        cluster.status(JOB).model.as_ref().unwrap().gpus_per_worker,
        Some(4)
    );

    let worker = cluster.only_pod().metadata.name;
    cluster.submit(NEXT);
    cluster.run_for(3);
    assert_eq!(widths(&cluster, NEXT), [4]);
    assert_eq!(cluster.only_pod().metadata.name, worker);
}

#[test]
fn a_wide_worker_is_told_once_to_download_the_model_of_its_queued_task() {
    let mut cluster = cluster_of(Exclusive, 2);
    cluster.set("defaultPolicy", "LeastLoaded");
    cluster.behaviour.outcome = None;
    cluster.submit_with(JOB, &width(2));
    cluster.run_for(1);
    let next = json!({"gpusPerWorker": 2, "model": {"uri": "hf://org/next"}});
    cluster.submit_with(NEXT, &next);
    cluster.run_for(1);
    assert_eq!(cluster.tasks.all().len(), 2);
    let told = cluster.gpus.iter().filter(|it| it.spec.download.is_some());
    assert_eq!(told.count(), 1);
}

#[test]
fn a_job_that_states_one_gpu_or_the_built_in_engine_is_not_widened() {
    for fields in [width(1), json!({"runtime": "builtin"})] {
        let mut cluster = cluster_of(Exclusive, 4);
        cluster.submit_with(JOB, &fields);
        refuse(&mut cluster, too_large(78));
        finish(&mut cluster);
        cluster.assert_job(JOB, Phase::Pending, "InsufficientGpuMemory", "4 too small");
    }
}

#[test]
fn a_job_that_no_node_can_hold_says_what_it_needs_and_runs_once_there_is_one() {
    let mut cluster = cluster_of(Exclusive, 2);
    cluster.submit(JOB);
    refuse(&mut cluster, too_large(140));
    finish(&mut cluster);
    let need = "needs 4 GPUs of 35840 MiB on one node, and the largest node that it may use has 2 of 40960 MiB: add";
    cluster.assert_job(JOB, Phase::Pending, "InsufficientGpuMemory", need);

    cluster.add_sharing_node("b", Shared, 4);
    for slot in 0..4 {
        let memory = cluster
            .gpus
            .get(("", "a.0"))
            .unwrap()
            .status
            .as_ref()
            .unwrap()
            .memory;
        cluster.edit_status(&format!("b.{slot}"), |status| status.memory = memory);
    }
    finish(&mut cluster);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!(widths(&cluster, JOB), [1, 4]);
}

#[test]
fn a_pool_gets_one_placeholder_for_all_of_a_workers_gpus_if_its_nodes_have_so_many() {
    for (gpus_per_node, requested, reason) in
        [(8, &[4][..], "WaitingForNode"), (2, &[], "NoPoolFits")]
    {
        let mut cluster = cluster_of(Shared, 0);
        let pool = json!({
            "name": "h100",
            "nodeSelector": {"pool": "h100"},
            "gpuMemory": "80Gi",
            "gpusPerNode": gpus_per_node,
            "maxGpus": 8,
        });
        cluster.set("pools", &json!([pool]).to_string());
        cluster.submit_with(JOB, &width(4));
        cluster.run_for(3);
        let counts: Vec<_> = cluster
            .placeholders
            .iter()
            .map(placeholder::gpu_count)
            .collect();
        assert_eq!(counts, requested);
        cluster.assert_job(JOB, Phase::Pending, reason, "");
    }
}

#[test]
fn unmet_demand_counts_the_gpus_of_the_whole_workers_that_a_team_may_add() {
    let mut cluster = cluster_of(Exclusive, 2);
    cluster.behaviour.outcome = None;
    for job in [JOB, NEXT, ("team", "last")] {
        cluster.submit_with(job, &width(2));
    }
    for (max_gpus, unmet) in [(9, &["4"][..]), (5, &["2"]), (3, &[])] {
        let teams = json!({"default": {"maxGpus": max_gpus}});
        cluster.set("teams", &teams.to_string());
        cluster.run_for(1);
        assert_eq!(metrics::scrape(&cluster, "unmet_demand_gpus"), unmet);
    }
}

#[test]
fn no_worker_is_removed_for_a_pod_that_the_api_server_refuses_for_its_width() {
    for allocation in [Shared, Dra] {
        let mut cluster = cluster_of(allocation, 2);
        cluster.submit(("other", "job"));
        cluster.run_for(1);
        let warm = cluster.only_pod();
        cluster.refuses = |write| {
            let (Write::DryRun(pod, _) | Write::CreatePod(pod)) = write else {
                return false;
            };
            let requests = json!([pod.spec, gpu_request::claim_of(pod)]).to_string();
            requests.contains(r#""nvidia.com/gpu":"2""#) || requests.contains(r#""name":"gpu-1""#)
        };
        cluster.submit_with(JOB, &width(2));
        cluster.run_for(3);
        cluster.assert_job(JOB, Phase::Pending, "WorkerRefused", "");
        assert_eq!(id(&cluster.only_pod()), id(&warm));
    }
}

#[test]
fn a_quota_counts_every_gpu_of_a_worker() {
    for allocation in [Exclusive, Shared] {
        let mut cluster = cluster_of(allocation, 4);
        cluster.put_quota(&json!({"spec": {"hard": {"requests.nvidia.com/gpu": "3"}}}));
        cluster.behaviour.outcome = None;
        for job in [JOB, NEXT] {
            cluster.submit_with(job, &width(2));
            cluster.run_for(3);
        }
        cluster.assert_job(
            NEXT,
            Phase::Pending,
            "GpuQuotaExceeded",
            "needs 2 GPUs, and the ResourceQuota gpus leaves 3",
        );
        finish(&mut cluster);
        cluster.assert_job(NEXT, Phase::Succeeded, "Succeeded", "");
    }
}

#[test]
fn a_wide_batch_runs_on_as_many_workers_as_its_parallelism() {
    let mut cluster = cluster_of(Exclusive, 6);
    cluster.submit_batch(JOB, &json!({"gpusPerWorker": 2, "parallelism": 2}));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    let held = cluster.gpus.iter().filter(|gpu| gpu.spec.holder.is_some());
    assert_eq!((cluster.workers_of(JOB.0), held.count()), (2, 4));
}

#[test]
fn a_long_batch_of_any_width_gives_way_to_a_job_of_any_width_and_then_goes_on() {
    for (batch_gpus, job_gpus, job) in [
        (1, 2, NEXT),
        (1, 2, ("other", "job")),
        (2, 1, NEXT),
        (2, 1, ("other", "job")),
        (2, 2, NEXT),
    ] {
        let mut cluster = cluster_of(Exclusive, 2);
        cluster.storage.requests = 1_000_000;
        cluster.submit_batch(JOB, &json!({"gpusPerWorker": batch_gpus, "parallelism": 2}));
        cluster.run_for(5);
        cluster.submit_with(job, &width(job_gpus));
        cluster.run_for(30);
        let phases = [job, JOB].map(|it| cluster.status(it).phase);
        let case = (batch_gpus, job_gpus, job);
        assert_eq!(phases, [Phase::Succeeded, Phase::Running], "{case:?}");
    }
}
