//! The leases of workers that hold several GPUs.
//!
//! These tests choose each task's GPUs themselves, as two operators might that do not see each other.

use std::sync::Arc;

use serde_json::{from_value, json};
use warmset_crds::Allocation::{Dra, Shared};
use warmset_crds::{GpuState, HOLDER_UID_ANNOTATION, InferenceTask, Phase};

use super::cluster::Cluster;
use super::profiles::four_gpus;
use super::{objects, waiting_pods};
use crate::executor::write::Write;
use crate::meta::{Id, controlled_by, id, uid};

const JOB: Id = ("team", "job");
const OTHER: Id = ("other", "second");
const PAIR: [&str; 2] = ["a.0", "a.1"];

/// Submits a job that never ends, and stores its first task with these GPUs of node `a`.
fn place(cluster: &mut Cluster, job: Id, gpus: &[&str], alternatives: &[&str]) -> InferenceTask {
    cluster.behaviour.outcome = None;
    cluster.submit(job);
    // In an empty cluster the planner has no reason to hold the job back.
    let mut empty = Cluster::new(&["a"]);
    empty.submit(job);
    empty.restart_operator();
    let mut task = (empty.decide().iter())
        .find_map(|write| match &**write {
            Write::CreateTask(task) => Some(Arc::unwrap_or_clone(task.clone())),
            _ => None,
        })
        .unwrap();
    task.metadata.owner_references = Some(controlled_by(cluster.jobs.get(job).unwrap()));
    [task.spec.gpus, task.spec.alternatives] =
        [gpus, alternatives].map(|names| names.iter().map(|&it| it.to_owned()).collect());
    cluster.tasks.create(task.clone(), cluster.now);
    cluster.restart_operator();
    task
}

fn place_on(cluster: &mut Cluster, gpus: &[&str]) -> InferenceTask {
    place(cluster, JOB, gpus, &[])
}

fn finish(cluster: &mut Cluster) {
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_for(1);
}

fn held_by<'a>(cluster: &'a Cluster, task: &InferenceTask) -> Vec<&'a str> {
    let held = (cluster.gpus.iter()).filter(|gpu| gpu.spec.holder == Some(task.holder()));
    held.map(|gpu| id(gpu).1).collect()
}

#[test]
fn one_pod_gets_every_gpu_of_its_task_and_is_bound_once_all_are_sealed() {
    let mut cluster = four_gpus();
    cluster.refuses = |write| matches!(write, Write::SealLease(gpu, _) if gpu.spec.slot == 1);
    let task = place_on(&mut cluster, &["a.0", "a.1"]);
    cluster.settle();
    assert_eq!(held_by(&cluster, &task), ["a.0", "a.1"]);
    assert_eq!(json!(cluster.only_pod())["spec"]["nodeName"], json!(null));

    cluster.refuses = |_| false;
    cluster.run_for(2);
    let pod = cluster.only_pod();
    let spec = json!(pod.spec);
    let limits = &spec["containers"][0]["resources"]["limits"];
    assert_eq!(spec["nodeName"], "a");
    for (slot, gpu) in ["a.0", "a.1"].into_iter().enumerate() {
        assert_eq!(limits[format!("warmset.dev/gpu-{slot}")], "1");
        let metadata = json!(cluster.gpus.get(("", gpu)).unwrap().metadata);
        assert_eq!(metadata["annotations"][HOLDER_UID_ANNOTATION], uid(&pod));
    }
    assert_eq!(cluster.status(JOB).phase, Phase::Running);
}

#[test]
fn no_pod_is_created_until_every_lease_is_held() {
    let mut cluster = four_gpus();
    cluster.refuses = |write| matches!(write, Write::SetHolder(gpu, _) if gpu.spec.slot == 1);
    let task = place_on(&mut cluster, &["a.0", "a.1"]);
    cluster.run_for(2);
    assert_eq!(held_by(&cluster, &task), ["a.0"]);
    assert!(cluster.pods.all().is_empty());
}

#[test]
fn no_lease_is_taken_while_another_worker_is_on_one_of_the_gpus() {
    let mut cluster = four_gpus();
    place(&mut cluster, OTHER, &["a.1"], &[]);
    finish(&mut cluster);
    cluster.behaviour.stops_pods = false;
    let task = place_on(&mut cluster, &PAIR);
    cluster.run_for(2);
    assert!(held_by(&cluster, &task).is_empty());

    cluster.behaviour.stops_pods = true;
    cluster.run_for(1);
    assert_eq!(held_by(&cluster, &task), PAIR);
}

#[test]
fn two_workers_that_each_hold_half_of_a_set_run_one_after_the_other() {
    let mut cluster = four_gpus();
    for (job, gpu) in [(JOB, "a.0"), (OTHER, "a.1")] {
        let holder = place(&mut cluster, job, &PAIR, &[]).holder();
        (cluster.gpus).edit(("", gpu), |gpu| gpu.spec.holder = Some(holder));
    }
    finish(&mut cluster);
    for job in [JOB, OTHER] {
        assert_eq!(cluster.attempts(job), ["a.0 Succeeded"]);
    }
}

#[test]
fn trouble_with_any_gpu_ends_the_task_and_releases_the_whole_set() {
    type Trouble = fn(&mut Cluster);
    let troubles: [(Trouble, &str); 3] = [
        (
            |it| it.edit_status("a.1", |status| status.state = GpuState::Unhealthy),
            "GpuUnhealthy",
        ),
        (
            |it| {
                let holder = it.tasks.all()[0].holder();
                it.edit_status("a.0", |status| status.broken_worker = Some(holder));
                it.edit_status("a.1", |status| status.state = GpuState::Degraded);
            },
            "GpuDegraded",
        ),
        (|it| drop(it.gpus.remove(("", "a.1"))), "WorkerLost"),
    ];
    for (trouble, reason) in troubles {
        for mut cluster in [
            four_gpus(),
            Cluster::sharing(Shared, 2),
            Cluster::sharing(Dra, 2),
        ] {
            let task = place_on(&mut cluster, &PAIR);
            cluster.run_for(1);
            assert_eq!(cluster.status(JOB).phase, Phase::Running);
            trouble(&mut cluster);
            cluster.run_for(6);

            let attempt = &cluster.status(JOB).attempts[0];
            assert_eq!(attempt.reason.as_deref(), Some(reason));
            assert_eq!(attempt.gpus, PAIR);
            assert!(cluster.pods.get(task.worker()).is_none());
            assert!(held_by(&cluster, &task).is_empty());
        }
    }
}

#[test]
fn a_cordon_on_one_gpu_lets_the_task_finish_and_then_releases_the_whole_set() {
    let mut cluster = four_gpus();
    place_on(&mut cluster, &PAIR);
    cluster.run_for(1);
    (cluster.gpus).edit(("", "a.1"), |gpu| gpu.spec.unschedulable = true);
    cluster.run_for(10);
    finish(&mut cluster);
    assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    cluster.assert_empty();
}

#[test]
fn an_idle_worker_in_shared_allocation_goes_with_any_of_its_gpu_objects() {
    let mut cluster = Cluster::sharing(Shared, 2);
    place_on(&mut cluster, &PAIR);
    finish(&mut cluster);
    assert_eq!(cluster.pods.all().len(), 1);
    cluster.gpus.remove(("", "a.1"));
    cluster.settle();
    cluster.assert_empty();
}

#[test]
fn a_task_runs_on_the_set_that_kubelet_chose_and_is_charged_for_all_of_it() {
    let mut cluster = Cluster::sharing(Shared, 4);
    let task = place(&mut cluster, JOB, &PAIR, &["a.2", "a.3"]);
    finish(&mut cluster);
    let limits = &json!(cluster.only_pod().spec)["containers"][0]["resources"]["limits"];
    assert_eq!(limits["nvidia.com/gpu"], "2");
    assert_eq!(held_by(&cluster, &task), ["a.2", "a.3"]);
    let status = json!(cluster.status(JOB));
    assert_eq!(status["attempts"][0]["gpus"], json!(["a.2", "a.3"]));
    assert_eq!(status["usage"]["gpuSeconds"], 0.5);
    let page = cluster.operator.state.meter.0.render(cluster.now);
    assert!(page.contains("warmset_usage_gpu_seconds_total{namespace=\"team\"} 0.5\n"));
    assert!(page.contains("warmset_usage_idle_gpu_seconds_total{namespace=\"team\"} 2.0\n"));
}

#[test]
fn blockers_steer_a_whole_set_past_a_gpu_that_would_not_do() {
    let mut cluster = Cluster::sharing(Shared, 4);
    let task = place(&mut cluster, JOB, &PAIR, &["a.3"]);
    finish(&mut cluster);
    assert_eq!(held_by(&cluster, &task), ["a.1", "a.3"]);
    assert_eq!(cluster.attempts(JOB), ["a.1 Succeeded"]);
    assert_eq!(cluster.placeholders.all(), []);
}

#[test]
fn one_gpu_that_the_job_may_not_use_spoils_kubelets_whole_choice() {
    let mut cluster = Cluster::sharing(Shared, 3);
    cluster.refuses = |write| write.to_string().contains("blocker");
    place_on(&mut cluster, &PAIR);
    cluster.run_for(61);
    assert_eq!(cluster.attempts(JOB)[0], "a.0 GpuTaken");
    assert_eq!(cluster.status(JOB).retries, None);
}

#[test]
fn a_worker_keeps_its_free_gpus_from_others_while_it_waits_for_the_rest() {
    let mut cluster = Cluster::sharing(Shared, 3);
    let leaving = place(&mut cluster, ("former", "first"), &["a.1"], &[]);
    finish(&mut cluster);
    assert_eq!(held_by(&cluster, &leaving), ["a.1"]);
    let wide = place(&mut cluster, JOB, &["a.1", "a.2"], &["a.0"]);
    let narrow = place(&mut cluster, OTHER, &["a.0"], &["a.1", "a.2"]);
    cluster.behaviour.stops_pods = false;
    cluster.run_for(5);
    assert_eq!(held_by(&cluster, &narrow), ["a.0"]);

    cluster.behaviour.stops_pods = true;
    cluster.run_for(1);
    assert_eq!(held_by(&cluster, &wide), ["a.1", "a.2"]);
}

#[test]
fn a_waiting_pod_removes_one_wide_worker_and_spares_the_narrow_one() {
    let mut cluster = Cluster::sharing(Shared, 4);
    let narrow = place(&mut cluster, OTHER, &["a.3"], &[]);
    finish(&mut cluster);
    place_on(&mut cluster, &["a.0", "a.1", "a.2"]);
    finish(&mut cluster);
    // The second pod gets the GPU that the first one's removal leaves over.
    for (name, gpus) in [("first", 2), ("second", 1)] {
        let pod = from_value(waiting_pods::pod(name, gpus, &json!({}))).unwrap();
        cluster.waiting_pods.create(pod, cluster.now);
    }
    cluster.settle();
    assert_eq!(id(&cluster.only_pod()), narrow.worker());
}
