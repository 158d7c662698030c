//! What an admin adds to a worker, and what an upgrade or an uninstall does to a job.

use serde_json::json;
use warmset_crds::Phase;

use super::cluster::Cluster;
use super::objects;
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");

#[test]
fn an_admins_additions_override_nothing_of_a_workers_own() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.template = objects::template_with(&[
        r#"--worker-labels={"app.kubernetes.io/name": "mine"}"#,
        r#"--worker-annotations={"warmset.dev/gpu": "b.0"}"#,
        r#"--worker-env={"HF_TOKEN": "shared"}"#,
    ]);
    cluster.submit_with(JOB, &json!({"secretName": "keys"}));
    cluster.settle();
    let pod = json!(cluster.only_pod());
    assert_eq!(
        pod["metadata"]["labels"]["app.kubernetes.io/name"],
        "warmset"
    );
    assert_eq!(pod["metadata"]["annotations"]["warmset.dev/gpu"], "a.0");
    assert!(!pod.to_string().contains("shared"), "{pod}");
}

/// A batch that is well under way on two GPUs, and that any failure would end.
fn busy_cluster() -> Cluster {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.storage.requests = 100_000;
    cluster.submit_batch(JOB, &json!({"parallelism": 2, "retryLimit": 0}));
    cluster.run_for(60);
    cluster.assert_job(JOB, Phase::Running, "Generating", "");
    cluster
}

#[test]
fn an_upgrade_replaces_a_long_batchs_workers_before_it_ends_and_repeats_nothing() {
    let mut cluster = busy_cluster();
    cluster.template = objects::template("worker:2");
    cluster.restart_operator();
    cluster.run_for(120);
    cluster.assert_job(JOB, Phase::Running, "Generating", "");
    let pods = cluster.pods.all().into_iter().map(|pod| json!(pod));
    let images: Vec<_> =
        (pods.map(|mut pod| pod["spec"]["containers"][0]["image"].take())).collect();
    assert_eq!(images, ["worker:2"; 2]);

    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "100000 of 100000");
    assert_eq!(cluster.storage.answered.values().sum::<u64>(), 100_000);
}

#[test]
fn a_batch_goes_on_after_an_uninstall_at_no_cost_in_retries() {
    let mut cluster = busy_cluster();
    for task in cluster.tasks.all().iter().filter(|it| !it.is_finished()) {
        cluster.tasks.remove(id(task));
    }
    for pod in cluster.pods.all() {
        cluster.pods.remove(id(&pod));
    }
    for node in ["a", "b"] {
        let gpu = objects::gpu(node);
        cluster.gpus.remove(id(&gpu));
        cluster.gpus.create(gpu, cluster.now);
    }
    cluster.restart_operator();
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "100000 of 100000");
}
