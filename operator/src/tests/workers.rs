//! The worker's pod. That it passes Pod Security is for a real API server to say.

use serde_json::json;

use super::cluster::Cluster;
use super::objects;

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
