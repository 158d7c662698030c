//! The size of a runtime's worker, which comes from its model and from the node.

use serde_json::{Value, from_value, json};
use warmset_core::{Failure, Heads, Reason, Report, Start};
use warmset_crds::{Allocation, Gpu, GpuMemory, Phase};

use super::cluster::Cluster;
use super::objects;
use super::routing::{end_first_task, refusal, with_default};
use crate::meta::Id;

const JOB: Id = ("team", "job");
const GIB: u64 = 1 << 30;

/// A model of 10 GiB needs 6 GiB of this runtime, and 32 GiB beside one that sleeps.
fn cluster(node_memory: &str, more: &Value) -> Cluster {
    let mut fields = json!({
        "command": ["serve", "$(if:sleep)--sleep"],
        "hostMemory": {"baseMiB": 3072, "perGpuMiB": 1024, "weightsPercent": 20},
        "sleep": {"path": "/sleep", "wakePath": "/wake"},
    });
    (fields.as_object_mut().unwrap()).extend(more.as_object().unwrap().clone());
    let mut cluster = with_default(&fields);
    cluster.set_node_memory("a", node_memory);
    cluster.edit_status("a.0", |status| {
        let memory = json!({"totalBytes": 80 * GIB, "freeBytes": 80 * GIB});
        status.memory = Some(from_value::<GpuMemory>(memory).unwrap());
    });
    cluster
}

fn memory(cluster: &Cluster) -> Value {
    json!(cluster.only_pod())["spec"]["containers"][0]["resources"]["limits"]["memory"].take()
}

#[track_caller]
fn assert_first_worker_has(mut cluster: Cluster, fields: &Value, expected: &str) {
    cluster.submit_with(JOB, fields);
    end_first_task(&mut cluster, refusal(10 * GIB));
    assert_eq!(
        cluster.attempts(JOB),
        ["a.0 RuntimeChosen", "a.0 Succeeded"]
    );
    assert_eq!(memory(&cluster), expected);
}

#[test]
fn the_first_worker_fits_the_model_and_a_sleeping_one_if_the_node_has_room() {
    let none = json!({});
    for (node, runtime, job, expected) in [
        ("64Gi", &none, &none, "48Gi"),
        ("40Gi", &none, &none, "8Gi"),
        ("7Gi", &none, &none, "7Gi"),
        ("64Gi", &json!({"sleep": null}), &none, "8Gi"),
        ("64Gi", &json!({"memory": "5Gi"}), &none, "5Gi"),
        (
            "64Gi",
            &none,
            &json!({"resources": {"memory": "3Gi"}}),
            "3Gi",
        ),
    ] {
        assert_first_worker_has(cluster(node, runtime), job, expected);
    }
}

/// Node `a` has 7 GiB. Node `b` has 64 GiB, and a GPU that is too small for a model of 10 GiB.
fn with_roomy_node_that_cannot_run_the_model() -> Cluster {
    let mut cluster = cluster("7Gi", &json!({}));
    cluster.add_sharing_node("b", Allocation::Exclusive, 1);
    cluster.shared_gpus.clear();
    cluster.set_node_memory("b", "64Gi");
    cluster.edit_status("b.0", |status| {
        let memory = json!({"totalBytes": 8 * GIB, "freeBytes": 8 * GIB});
        status.memory = Some(from_value::<GpuMemory>(memory).unwrap());
    });
    cluster
}

#[test]
fn only_the_nodes_that_can_run_the_model_decide_the_spare_memory() {
    let refused = Report {
        needed_memory_bytes: Some(6 * GIB),
        footprint: refusal(10 * GIB).footprint,
        ..Report::failed(Failure::new(Reason::HostOutOfMemory, "it is too large"))
    };
    for report in [refusal(10 * GIB), refused] {
        let mut cluster = with_roomy_node_that_cannot_run_the_model();
        cluster.submit(JOB);
        end_first_task(&mut cluster, report);
        cluster.run_for(5);
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
        let model = cluster.status(JOB).model.as_ref().unwrap();
        assert_eq!(model.worker_memory_bytes, Some(7 * GIB));
    }
}

#[test]
fn a_worker_for_a_node_that_is_yet_to_come_gets_no_spare_memory() {
    let mut cluster = cluster("64Gi", &json!({}));
    cluster.submit(JOB);
    end_first_task(&mut cluster, refusal(100 * GIB));
    let model = cluster.status(JOB).model.as_ref().unwrap();
    assert_eq!(model.worker_memory_bytes, Some(24 * GIB));
}

#[test]
fn room_for_sleeping_takes_only_a_share_of_a_quota() {
    for (hard, expected) in [("400Gi", "48Gi"), ("100Gi", "8Gi"), ("7Gi", "7Gi")] {
        let mut cluster = cluster("64Gi", &json!({}));
        let quota = json!({
            "metadata": {"namespace": "team", "name": "memory"},
            "spec": {"hard": {"limits.memory": hard}},
        });
        (cluster.quotas).create(from_value(quota).unwrap(), cluster.now);
        assert_first_worker_has(cluster, &json!({}), expected);
    }
}

#[test]
fn a_job_takes_the_worker_that_has_its_model_although_a_new_one_would_be_larger() {
    let mut cluster = cluster("40Gi", &json!({}));
    cluster.submit(JOB);
    end_first_task(&mut cluster, refusal(10 * GIB));
    cluster.set_node_memory("a", "64Gi");
    cluster.submit(("team", "next"));
    cluster.run_for(1);
    let attempt = &cluster.status(("team", "next")).attempts[0];
    assert_eq!(
        (attempt.start, memory(&cluster)),
        (Some(Start::Warm), json!("8Gi"))
    );
}

#[test]
fn a_worker_that_asks_for_more_gets_room_for_sleeping_too() {
    let mut cluster = cluster("64Gi", &json!({}));
    cluster.behaviour.outcome = Some(Report {
        needed_memory_bytes: Some(6 * GIB),
        footprint: refusal(10 * GIB).footprint,
        ..Report::failed(Failure::new(Reason::HostOutOfMemory, "it is too large"))
    });
    cluster.submit_with(JOB, &json!({"runtime": "server"}));
    cluster.settle();
    cluster.assert_job(JOB, Phase::Pending, "WorkerMemoryRaised", "has 49152 MiB");
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_to_end(JOB);
    assert_eq!(memory(&cluster), "48Gi");
}

#[test]
fn a_wide_worker_has_memory_shared_memory_and_cpu_for_each_gpu() {
    let fields = json!({"command": ["serve", "$(gpus)"], "sharedMemory": "2Gi"});
    let mut cluster = cluster("64Gi", &fields);
    let chart = r#"{"requests": {"cpu": "500m"}, "limits": {"cpu": "3", "memory": "1Gi"}}"#;
    cluster.template = objects::try_template("worker:1", chart).unwrap();
    let status = cluster.gpus.all().remove(0).status;
    (cluster.gpus).create(
        Gpu {
            status,
            ..Gpu::in_slot("a", 1)
        },
        cluster.now,
    );
    cluster.nodes.edit(("", "a"), |node| {
        let offers = node.status.as_mut().unwrap().allocatable.as_mut().unwrap();
        offers.insert(
            "warmset.dev/gpu-1".to_owned(),
            from_value(json!("1")).unwrap(),
        );
    });
    cluster.submit(JOB);
    let mut report = refusal(100 * GIB);
    report.footprint.as_mut().unwrap().heads = Some(Heads {
        query: 8,
        key_value: 8,
    });
    end_first_task(&mut cluster, report);
    cluster.run_for(1);

    let spec = json!(cluster.only_pod().spec);
    let resources = &spec["containers"][0]["resources"];
    assert_eq!(memory(&cluster), "32Gi");
    assert_eq!(
        [&resources["requests"]["cpu"], &resources["limits"]["cpu"]],
        ["1", "6"]
    );
    let shared = json!({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}});
    assert!(
        spec["volumes"].as_array().unwrap().contains(&shared),
        "{spec}"
    );
}
