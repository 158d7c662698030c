//! A busy worker downloads the model of the job that is waiting for it.

use serde_json::{Value, json};
use warmset_core::{ResidentModel, Tier};

use super::cluster::Cluster;
use super::objects;
use crate::meta::Id;

const NEXT: Id = ("team", "next");
const MODEL: &str = "hf://org/next";

fn model(uri: &str) -> Value {
    json!({"model": {"uri": uri}})
}

/// Each GPU has a job of the namespace `team` that goes on until the test says otherwise.
fn busy(nodes: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(nodes);
    cluster.behaviour.outcome = None;
    for node in nodes {
        let pinned = json!({"placement": {"gpus": [format!("{node}.0")]}});
        cluster.submit_with(("team", node), &pinned);
    }
    cluster.run_for(1);
    cluster
}

fn downloads(cluster: &Cluster) -> Vec<String> {
    let gpus = cluster.gpus.all().into_iter();
    gpus.filter_map(|gpu| Some(format!("{} {}", gpu.spec.node, gpu.spec.download?.model)))
        .collect()
}

#[test]
fn one_node_downloads_each_waiting_model_until_its_job_no_longer_waits() {
    let mut cluster = busy(&["a", "b", "c"]);
    cluster.submit_with(NEXT, &model(MODEL));
    cluster.submit_with(("team", "same"), &model(MODEL));
    cluster.run_for(1);
    cluster.submit_with(("team", "third"), &model("hf://org/third"));
    cluster.run_for(1);
    assert_eq!(downloads(&cluster), ["a hf://org/next", "b hf://org/third"]);

    let writes = cluster.log.len();
    cluster.run_for(30);
    let is_download = |write: &&String| write.contains("download");
    assert_eq!(cluster.log[writes..].iter().find(is_download), None);

    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_for(30);
    assert_eq!(downloads(&cluster), [""; 0]);
}

#[test]
fn a_download_ends_once_the_model_is_on_the_nodes_disk() {
    let mut cluster = busy(&["a", "b"]);
    cluster.submit_with(NEXT, &model(MODEL));
    cluster.run_for(1);
    assert_eq!(downloads(&cluster), ["a hf://org/next"]);
    cluster.edit_status("a.0", |status| {
        status.resident_models.push(ResidentModel {
            uri: MODEL.parse().unwrap(),
            quantization: None,
            blend: None,
            runtime: None,
            revision: "commit".to_owned(),
            tier: Tier::Disk,
            bytes: 1,
            namespace: Some("team".to_owned()),
            needs_runtime: false,
        });
    });
    cluster.run_for(1);
    assert_eq!(downloads(&cluster), [""; 0]);
}

#[test]
fn a_worker_downloads_nothing_for_another_namespace_or_with_other_credentials() {
    let mut cluster = busy(&["a"]);
    cluster.submit_with(("other", "next"), &model(MODEL));
    cluster.submit_with(
        NEXT,
        &json!({"model": {"uri": MODEL}, "secretName": "token"}),
    );
    cluster.run_for(5);
    assert_eq!(downloads(&cluster), [""; 0]);
}

#[test]
fn a_worker_downloads_the_model_of_the_task_that_is_queued_on_it() {
    let mut cluster = busy(&["a"]);
    cluster.set("defaultPolicy", "LeastLoaded");
    cluster.submit_with(NEXT, &model(MODEL));
    cluster.run_for(1);
    assert_eq!(cluster.tasks.all().len(), 2);
    assert_eq!(downloads(&cluster), ["a hf://org/next"]);
}
