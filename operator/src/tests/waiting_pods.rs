//! Idle workers give their GPUs to the pods of others, and only when that helps.

use serde_json::{Value, from_value, json};
use warmset_crds::{Allocation, Phase};

use super::cluster::Cluster;
use super::objects;
use crate::meta::Id;

const JOB: Id = ("team", "job");
const ALL: [&str; 3] = ["a.0", "a.1", "a.2"];

/// A node with an idle worker on each GPU. The first GPU's was used longest ago.
fn idle(allocation: Allocation, gpus: usize) -> Cluster {
    let mut cluster = Cluster::sharing(allocation, gpus.try_into().unwrap());
    for gpu in &ALL[..gpus] {
        warm(&mut cluster, gpu);
    }
    assert_eq!(workers(&cluster), ALL[..gpus]);
    cluster
}

fn warm(cluster: &mut Cluster, gpu: &str) {
    let name = format!("job-{}", cluster.jobs.all().len());
    cluster.submit_with(("team", &name), &json!({"placement": {"gpus": [gpu]}}));
    cluster.run_for(1);
}

/// The GPUs that have workers.
fn workers(cluster: &Cluster) -> Vec<&str> {
    let pods = cluster.pods.iter();
    let mut gpus: Vec<_> = pods.flat_map(|it| cluster.shared_gpus_of(it)).collect();
    gpus.sort_unstable();
    gpus
}

fn limits(limits: &Value) -> Value {
    json!({"containers": [{"name": "main", "resources": {"limits": limits}}]})
}

/// A pod that kube-scheduler has refused.
pub fn pod(name: &str, gpus: u32, spec: &Value) -> Value {
    let mut whole = limits(&json!({"nvidia.com/gpu": gpus.to_string()}));
    (whole.as_object_mut().unwrap()).extend(spec.as_object().unwrap().clone());
    let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    json!({
        "metadata": {"namespace": "ml", "name": name, "uid": name},
        "spec": whole,
        "status": {"conditions": [refusal]},
    })
}

fn wait(cluster: &mut Cluster, pod: Value) {
    (cluster.waiting_pods).create(from_value(pod).unwrap(), cluster.now);
    cluster.settle();
}

fn wait_with_claim(cluster: &mut Cluster, name: &str, request: &Value) {
    let mut exactly = json!({"deviceClassName": "gpu.nvidia.com"});
    (exactly.as_object_mut().unwrap()).extend(request.as_object().unwrap().clone());
    let claim = json!({
        "metadata": {"namespace": "ml", "name": "claim"},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}},
    });
    (cluster.gpu_claims).create(from_value(claim).unwrap(), cluster.now);
    let mut pod = pod(name, 0, &json!({}));
    pod["status"]["resourceClaimStatuses"] = json!([{"name": "gpu", "resourceClaimName": "claim"}]);
    wait(cluster, pod);
}

fn selecting(expression: &str) -> Value {
    json!({"selectors": [{"cel": {"expression": expression}}]})
}

fn bind(cluster: &mut Cluster, name: &str, node: &str) {
    cluster.waiting_pods.remove(("ml", name));
    let pod = pod(name, 1, &json!({"nodeName": node}));
    (cluster.other_pods).create(from_value(pod).unwrap(), cluster.now);
}

#[test]
fn a_waiting_pod_gets_an_idle_gpu_at_once_and_no_job_takes_it_back() {
    let mut cluster = idle(Allocation::Shared, 1);
    wait(&mut cluster, pod("train", 1, &json!({})));
    cluster.assert_empty();

    cluster.submit(JOB);
    cluster.run_for(10);
    bind(&mut cluster, "train", "a");
    cluster.run_for(10);
    cluster.assert_job(JOB, Phase::Pending, "NoGpuAvailable", "1 taken by another");
    cluster.start_other_pod(("ml", "train"), "a.0");
    cluster.run_for(3);

    cluster.end_other_pod("a.0");
    cluster.settle();
    assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
}

#[test]
fn the_gpu_returns_soon_if_the_pod_is_deleted_or_goes_elsewhere() {
    let ends: [fn(&mut Cluster); 2] = [
        |it| drop(it.waiting_pods.remove(("ml", "train"))),
        |it| bind(it, "train", "elsewhere"),
    ];
    for end in ends {
        let mut cluster = idle(Allocation::Shared, 1);
        wait(&mut cluster, pod("train", 1, &json!({})));
        cluster.submit(JOB);
        end(&mut cluster);
        cluster.run_for(3);
        assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    }
}

#[test]
fn each_pod_displaces_the_workers_that_were_used_longest_ago() {
    let mut cluster = idle(Allocation::Shared, 3);
    warm(&mut cluster, "a.0");
    wait(&mut cluster, pod("first", 1, &json!({})));
    cluster.run_for(5);
    assert_eq!(workers(&cluster), ["a.0", "a.2"]);
    wait(&mut cluster, pod("second", 1, &json!({})));
    assert_eq!(workers(&cluster), ["a.0"]);
}

#[test]
fn a_pod_goes_where_free_gpus_spare_the_most_workers() {
    let mut cluster = idle(Allocation::Shared, 2);
    cluster.add_sharing_node("b", Allocation::Shared, 2);
    warm(&mut cluster, "b.1");
    wait(&mut cluster, pod("train", 2, &json!({})));
    assert_eq!(workers(&cluster), ["a.0", "a.1"]);
}

#[test]
fn a_pod_whose_gpu_another_took_is_given_the_next() {
    let mut cluster = idle(Allocation::Shared, 2);
    wait(&mut cluster, pod("train", 1, &json!({})));
    cluster.start_other_pod(("ml", "quicker"), "a.0");
    cluster.run_for(3);
    cluster.assert_empty();
}

#[test]
fn no_worker_goes_for_a_pod_that_could_not_run_anyway() {
    let term = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let missing = json!({"name": "data", "persistentVolumeClaim": {"claimName": "missing"}});
    let with = |part: &str, field: &str, value: Value| {
        let mut pod = pod("train", 1, &json!({}));
        pod[part][field] = value;
        pod
    };
    for pod in [
        pod("train", 0, &json!({})),
        pod("train", 2, &json!({})),
        pod(
            "train",
            1,
            &limits(&json!({"nvidia.com/gpu": "1", "cpu": "9"})),
        ),
        with("spec", "nodeSelector", json!({"zone": "b"})),
        with("spec", "affinity", json!({"nodeAffinity": required})),
        with("spec", "volumes", json!([missing])),
        with("status", "conditions", json!([])),
        with("status", "nominatedNodeName", json!("b")),
        with(
            "metadata",
            "labels",
            json!({"app.kubernetes.io/name": "warmset"}),
        ),
    ] {
        let mut cluster = idle(Allocation::Shared, 2);
        offer(&mut cluster, "cpu", "8");
        cluster.behaviour.outcome = None;
        warm(&mut cluster, "a.1");
        wait(&mut cluster, pod.clone());
        cluster.run_for(5);
        assert_eq!(workers(&cluster), ["a.0", "a.1"], "{pod}");
    }
}

fn offer(cluster: &mut Cluster, resource: &str, amount: &str) {
    cluster.nodes.edit(("", "a"), |node| {
        let offers = node.status.as_mut().unwrap().allocatable.as_mut().unwrap();
        offers.insert(resource.to_owned(), from_value(json!(amount)).unwrap());
    });
}

#[test]
fn a_pod_must_tolerate_the_nodes_taints_and_its_cordon() {
    let taint = json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]});
    for spec in [taint, json!({"unschedulable": true})] {
        let mut cluster = idle(Allocation::Shared, 1);
        (cluster.nodes).edit(("", "a"), |node| node.spec = from_value(spec).unwrap());
        wait(&mut cluster, pod("plain", 1, &json!({})));
        assert_eq!(workers(&cluster), ["a.0"]);
        let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
        wait(&mut cluster, pod("tolerant", 1, &tolerant));
        cluster.assert_empty();
    }
}

#[test]
fn workers_also_go_for_the_memory_that_the_pod_needs() {
    let mut cluster = idle(Allocation::Shared, 3);
    offer(&mut cluster, "memory", "4Gi");
    let spec = limits(&json!({"nvidia.com/gpu": "1", "memory": "3Gi"}));
    wait(&mut cluster, pod("train", 1, &spec));
    assert_eq!(workers(&cluster), ["a.2"]);
}

#[test]
fn a_gpu_is_given_only_in_the_way_that_its_node_offers_it() {
    let mut exclusive = Cluster::new(&["a"]);
    warm(&mut exclusive, "a.0");
    for mut cluster in [exclusive, idle(Allocation::Dra, 1)] {
        wait(&mut cluster, pod("train", 1, &json!({})));
        assert_eq!(cluster.pods.all().len(), 1);
    }
    let mut cluster = idle(Allocation::Shared, 1);
    wait_with_claim(&mut cluster, "train", &json!({}));
    assert_eq!(workers(&cluster), ["a.0"]);
}

#[test]
fn a_pod_that_stays_unschedulable_rarely_costs_a_worker_or_delays_a_job() {
    let mut cluster = idle(Allocation::Shared, 1);
    cluster.log.clear();
    wait(&mut cluster, pod("hopeless", 1, &json!({})));
    cluster.submit(JOB);
    cluster.run_for(30);
    assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    for _ in 0..60 {
        warm(&mut cluster, "a.0");
        cluster.run_for(59);
    }
    // At once, and after pauses of 5, 10 and 20 minutes.
    let removals = cluster.log.iter().filter(|it| it.starts_with("delete pod"));
    assert_eq!(removals.count(), 4);
}

#[test]
fn a_pod_that_one_node_does_not_suit_is_tried_on_a_few_others() {
    let mut cluster = idle(Allocation::Shared, 1);
    for node in ["b", "c", "d"] {
        cluster.add_sharing_node(node, Allocation::Shared, 1);
        warm(&mut cluster, &format!("{node}.0"));
    }
    wait(&mut cluster, pod("choosy", 1, &json!({})));
    cluster.run_for(30);
    assert_eq!(workers(&cluster), ["c.0", "d.0"]);
    cluster.run_for(300);
    assert_eq!(workers(&cluster), ["d.0"]);
}

#[test]
fn a_busy_worker_goes_when_its_job_ends_and_ahead_of_a_job_that_has_no_task() {
    let mut cluster = idle(Allocation::Shared, 1);
    cluster.behaviour.outcome = None;
    cluster.submit(JOB);
    cluster.run_for(1);
    cluster.submit(("other", "job"));
    wait(&mut cluster, pod("train", 1, &json!({})));
    cluster.run_for(100);
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.settle();
    assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    cluster.assert_empty();
}

#[test]
fn a_batch_keeps_its_worker_between_its_steps() {
    let mut cluster = Cluster::sharing(Allocation::Shared, 1);
    cluster.submit_batch(JOB, &json!({}));
    wait(&mut cluster, pod("train", 1, &json!({})));
    cluster.run_to_end(JOB);
    let starts = cluster.log.iter().filter(|it| it.starts_with("create pod"));
    assert_eq!(starts.count(), 1);
    cluster.run_for(3);
    cluster.assert_empty();
}

#[test]
fn a_worker_that_is_prefetching_is_idle() {
    let mut cluster = Cluster::sharing(Allocation::Shared, 1);
    cluster.start_endless_prefetch();
    wait(&mut cluster, pod("train", 1, &json!({})));
    cluster.assert_empty();
}

#[test]
fn a_claim_gets_the_gpus_that_it_asks_for() {
    let uuid = |uuid| {
        selecting(&format!(
            "device.attributes['gpu.nvidia.com'].uuid == '{uuid}'"
        ))
    };
    for (request, left) in [
        (json!({}), &ALL[1..]),
        (json!({"count": 2}), &ALL[2..]),
        (json!({"allocationMode": "All"}), &[]),
        (uuid("GPU-a-2"), &ALL[..2]),
        (uuid("GPU-of-another-node"), &ALL),
        (json!({"deviceClassName": "nic.example.com"}), &ALL),
        (json!({"adminAccess": true}), &ALL),
    ] {
        let mut cluster = idle(Allocation::Dra, 3);
        wait_with_claim(&mut cluster, "first", &request);
        wait_with_claim(&mut cluster, "sharing-its-claim", &request);
        assert_eq!(workers(&cluster), left, "{request}");
    }
}

#[test]
fn a_claim_whose_selector_cannot_be_read_gets_one_gpu_and_then_all_of_the_node() {
    let mut cluster = idle(Allocation::Dra, 3);
    let by_bus = selecting("device.attributes['gpu.nvidia.com'].pciBusID == '0000:03:00.0'");
    wait_with_claim(&mut cluster, "train", &by_bus);
    assert_eq!(workers(&cluster), ALL[1..]);
    cluster.run_for(30);
    cluster.assert_empty();
}

#[test]
fn idle_workers_give_their_quota_back_when_it_refuses_another_pod_of_their_namespace() {
    let (gpus, cpu) = ("requests.nvidia.com/gpu", "requests.cpu");
    for (namespace, resource, minutes_ago, left) in [
        ("team", gpus, 0, 0),
        ("team", gpus, 2, 2),
        ("team", cpu, 0, 2),
        ("other", gpus, 0, 2),
    ] {
        let mut cluster = idle(Allocation::Shared, 2);
        let event = json!({
            "metadata": {"namespace": namespace, "name": "train"},
            "involvedObject": {},
            "lastTimestamp": cluster.now - jiff::SignedDuration::from_mins(minutes_ago),
            "message": format!("Error creating: exceeded quota: q, requested: {resource}=1"),
        });
        (cluster.refused_pods).create(from_value(event).unwrap(), cluster.now);
        cluster.run_for(1);
        assert_eq!(workers(&cluster).len(), left, "{namespace} {resource}");
    }
}
