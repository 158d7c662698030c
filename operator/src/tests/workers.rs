//! The worker's pod. That it passes Pod Security is for a real API server to say.

use serde_json::json;
use warmset_crds::{Gpu, Phase};

use super::cluster::Cluster;
use super::objects;
use crate::meta::id;

#[test]
fn a_worker_asks_for_its_gpu_belongs_to_it_and_gets_no_token() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit(("team", "job"));
    cluster.settle();
    let pod = json!(cluster.only_pod());

    assert_eq!(pod["metadata"]["namespace"], "team");
    let owner = &pod["metadata"]["ownerReferences"][0];
    assert_eq!(owner["name"], "a.0");
    assert_eq!(owner["controller"], true);
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    assert_eq!(
        pod["spec"]["containers"][0]["resources"],
        json!({
            "limits": {"memory": "1Gi", "warmset.dev/gpu-0": "1"},
            "requests": {"memory": "1Gi"},
        })
    );
}

#[test]
fn resources_with_no_memory_limit_are_refused_at_start() {
    let error = objects::try_template("worker:1", "{}").unwrap_err();
    assert!(error.to_string().contains("worker.resources.limits.memory"));
}

#[test]
fn a_quantity_may_be_a_number_as_helm_writes_it() {
    let resources = r#"{"limits": {"cpu": 2, "memory": 1073741824}, "requests": {"cpu": 0.5}}"#;
    let mut cluster = Cluster::new(&["a"]);
    cluster.template = objects::try_template("worker:1", resources).unwrap();
    cluster.submit(("team", "job"));
    cluster.settle();
    assert_eq!(
        json!(cluster.only_pod())["spec"]["containers"][0]["resources"]["requests"],
        json!({"cpu": "0.5", "memory": "1073741824"})
    );
}

#[test]
fn an_idle_worker_makes_room_on_a_full_node_for_a_job_that_needs_its_neighbour() {
    let mut cluster = Cluster::new(&["a"]);
    let second = Gpu {
        status: objects::gpu("a").status,
        ..Gpu::in_slot("a", 1)
    };
    cluster.gpus.create(second, cluster.now);
    cluster.nodes.edit(("", "a"), |node| {
        let room = json!({"warmset.dev/gpu-0": "1", "warmset.dev/gpu-1": "1", "memory": "1Gi"});
        node.status.as_mut().unwrap().allocatable = serde_json::from_value(room).unwrap();
    });
    for (namespace, gpu) in [("first", "a.0"), ("second", "a.1")] {
        cluster.submit_with((namespace, "job"), &json!({"placement": {"gpus": [gpu]}}));
        cluster.run_for(5);
        cluster.assert_job((namespace, "job"), Phase::Succeeded, "Succeeded", "");
        assert_eq!(id(&cluster.only_pod()).0, namespace);
    }
}

#[test]
fn a_stopped_worker_that_a_finalizer_keeps_loses_its_lease() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.stops_pods = false;
    cluster.submit(("first", "job"));
    cluster.settle();
    let kept = cluster.only_pod();
    cluster.submit(("second", "job"));
    cluster.run_for(5);
    assert_eq!(cluster.status(("second", "job")).phase, Phase::Pending);

    let stopped = objects::pod_status("Succeeded", &json!({"terminated": {"exitCode": 0}}));
    cluster
        .pods
        .edit(id(&kept), |pod| pod.status = Some(stopped));
    cluster.run_for(5);
    cluster.assert_job(("second", "job"), Phase::Succeeded, "Succeeded", "");
}
