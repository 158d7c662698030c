//! Shared and DRA allocation, on nodes whose GPUs other pods use too.

use serde_json::{Value, json};
use warmset_crds::Allocation::{Dra, Shared};
use warmset_crds::{GpuState, GpuStatus, Phase, Withheld};

use super::cluster::Cluster;
use super::objects;
use crate::executor::write::Write;
use crate::meta::{Id, id};
use crate::pod::{check_pod, gpu_request, placeholder};

const JOB: Id = ("team", "job");
const SECOND: Id = ("team", "second");
const TRAINER: Id = ("research", "trainer");

fn pinned(gpu: &str) -> Value {
    json!({"placement": {"gpus": [gpu]}})
}

fn blockers_created(cluster: &Cluster) -> usize {
    let is_blocker =
        |line: &&String| line.starts_with("create pod warmset-system/warmset-blocker-");
    cluster.log.iter().filter(is_blocker).count()
}

#[test]
fn a_job_runs_on_the_gpu_that_kubelet_chose_and_the_next_is_warm_there() {
    let mut cluster = Cluster::sharing(Shared, 3);
    cluster.submit(JOB);
    cluster.run_for(1);
    assert_eq!(cluster.attempts(JOB), ["a.2 Succeeded"]);
    let pod = cluster.only_pod();
    let limits = &json!(pod.spec)["containers"][0]["resources"]["limits"];
    let expected = json!({"memory": "1Gi", "nvidia.com/gpu": "1", "warmset.dev/worker": "1"});
    assert_eq!(*limits, expected);
    assert_eq!(cluster.shared_gpus_of(&pod), ["a.2"]);
    assert_eq!(json!(pod.spec)["schedulerName"], Value::Null);

    cluster.submit(SECOND);
    cluster.run_for(1);
    assert_eq!(cluster.attempts(SECOND), ["a.2 Succeeded"]);
    assert_eq!(json!(cluster.status(SECOND).attempts[0].start), "Warm");
    assert_eq!(id(&cluster.only_pod()), id(&pod));
    assert_eq!(blockers_created(&cluster), 0);
}

#[test]
fn workers_that_are_given_each_others_gpus_all_run_and_no_more_start_than_there_are_gpus() {
    let mut cluster = Cluster::sharing(Shared, 3);
    cluster.behaviour.outcome = None;
    let jobs = ["w", "x", "y", "z"].map(|namespace| (namespace, "job"));
    for job in jobs {
        cluster.submit(job);
    }
    cluster.run_for(5);
    let mut attempts: Vec<_> = jobs.iter().flat_map(|&job| cluster.attempts(job)).collect();
    attempts.sort();
    assert_eq!(attempts, ["a.0 ", "a.1 ", "a.2 "]);
    assert_eq!(cluster.pods.all().len(), 3);
}

#[test]
fn a_job_waits_while_other_pods_have_every_gpu() {
    for allocation in [Shared, Dra] {
        let mut cluster = Cluster::sharing(allocation, 1);
        cluster.start_other_pod(TRAINER, "a.0");
        cluster.submit(JOB);
        cluster.run_for(1);
        cluster.assert_job(
            JOB,
            Phase::Pending,
            "NoGpuAvailable",
            "1 taken by another pod",
        );
        cluster.assert_empty();

        cluster.end_other_pod("a.0");
        cluster.run_for(1);
        assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    }
}

#[test]
fn losing_a_gpu_to_another_pod_costs_no_retry_and_needs_no_check_pod() {
    for allocation in [Shared, Dra] {
        let mut cluster = Cluster::sharing(allocation, 1);
        cluster.submit_with(JOB, &json!({"retryLimit": 0}));
        while cluster.pods.all().is_empty() {
            cluster.restart_operator();
            for write in cluster.decide() {
                let outcome = cluster.execute(&write);
                cluster.answer(&write, outcome);
            }
        }
        cluster.start_other_pod(TRAINER, "a.0");
        cluster.run_for(5);
        assert_eq!(cluster.attempts(JOB), ["a.0 GpuTaken"]);
        cluster.assert_empty();

        cluster.end_other_pod("a.0");
        cluster.run_for(1);
        assert_eq!(cluster.status(JOB).phase, Phase::Succeeded);
        assert!(
            !cluster
                .log
                .iter()
                .any(|line| line.contains("warmset-check"))
        );
    }
}

#[test]
fn a_worker_is_kept_off_the_gpu_that_kubelet_prefers_if_that_one_would_not_do() {
    let flaws: [fn(&mut Cluster); 4] = [
        |cluster| cluster.edit_status("a.1", |it| it.state = GpuState::Unhealthy),
        |cluster| cluster.edit_status("a.1", |it| it.withheld = Some(Withheld::Excluded)),
        |cluster| cluster.edit_status("a.1", |it: &mut GpuStatus| it.product = "other".into()),
        |cluster| {
            (cluster.gpus).edit(("", "a.1"), |it| it.spec.unschedulable = true);
        },
    ];
    for flaw in flaws {
        let mut cluster = Cluster::sharing(Shared, 2);
        flaw(&mut cluster);
        cluster.set_quota(JOB.0, Some(1));
        cluster.submit(JOB);
        cluster.run_for(1);
        assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
        assert_eq!(blockers_created(&cluster), 2);
        assert_eq!(cluster.placeholders.all(), []);
    }
}

#[test]
fn each_pinned_job_gets_its_own_gpu() {
    for allocation in [Shared, Dra] {
        let mut cluster = Cluster::sharing(allocation, 4);
        cluster.behaviour.outcome = None;
        cluster.submit_with(JOB, &pinned("a.1"));
        cluster.submit_with(SECOND, &pinned("a.0"));
        cluster.run_for(1);
        assert_eq!(
            [JOB, SECOND].map(|job| cluster.attempts(job)),
            [["a.1 "], ["a.0 "]]
        );
        assert_eq!(
            [JOB, SECOND].map(|job| cluster.status(job).phase),
            [Phase::Running; 2]
        );
        assert_eq!(cluster.placeholders.all(), []);
        assert_eq!(blockers_created(&cluster) > 0, allocation == Shared);
    }
}

#[test]
fn without_blockers_a_job_still_never_runs_on_a_gpu_that_it_may_not_use() {
    let mut cluster = Cluster::sharing(Shared, 2);
    cluster.refuses =
        |write| matches!(write, Write::CreatePod(pod) if placeholder::is_placeholder(pod));
    cluster.submit_with(JOB, &pinned("a.0"));
    cluster.run_for(70);
    // The first worker stays, idle, on the other GPU, and so the second gets the right one.
    assert_eq!(cluster.attempts(JOB), ["a.0 GpuTaken", "a.0 Succeeded"]);
    assert_eq!(cluster.status(JOB).retries, None);
}

#[test]
fn a_fault_moves_the_job_to_the_nodes_other_gpu() {
    for (allocation, first, second) in [(Shared, "a.1", "a.0"), (Dra, "a.0", "a.1")] {
        let mut cluster = Cluster::sharing(allocation, 2);
        cluster.behaviour.outcome = None;
        cluster.submit(JOB);
        cluster.run_for(1);
        cluster.edit_status(first, |status| status.state = GpuState::Unhealthy);
        cluster.behaviour.outcome = Some(objects::answered());
        cluster.run_for(5);
        let expected = [
            format!("{first} GpuUnhealthy"),
            format!("{second} Succeeded"),
        ];
        assert_eq!(cluster.attempts(JOB), expected);
    }
}

#[test]
fn a_worker_is_not_started_while_another_is_leaving_a_broken_gpu() {
    let mut cluster = Cluster::sharing(Shared, 2);
    cluster.submit(JOB);
    cluster.run_for(1);
    cluster.edit_status("a.1", |status| status.state = GpuState::Unhealthy);
    let leaving = cluster.only_pod();
    cluster.delete_pod(&leaving);
    cluster.submit(SECOND);
    for _ in 0..10 {
        cluster.restart_operator();
        for write in cluster.decide() {
            let outcome = cluster.execute(&write);
            cluster.answer(&write, outcome);
        }
    }
    assert_eq!(cluster.tasks.all()[0].spec.gpus, ["a.0"]);
    assert_eq!(id(&cluster.only_pod()), id(&leaving));

    cluster.run_for(1);
    assert_eq!(cluster.attempts(SECOND), ["a.0 Succeeded"]);
}

#[test]
fn a_job_replaces_another_namespaces_worker_and_preempts_its_work() {
    for allocation in [Shared, Dra] {
        let mut cluster = Cluster::sharing(allocation, 1);
        cluster.submit(("other", "first"));
        cluster.run_for(1);
        cluster.behaviour.outcome = None;
        cluster.submit_with(("other", "slow"), &json!({"priority": "Background"}));
        cluster.run_for(1);
        cluster.submit_with(
            JOB,
            &json!({"priority": "Critical", "model": {"uri": objects::MODEL, "gpuMemory": "1Gi"}}),
        );
        cluster.run_for(5);
        assert_eq!(cluster.attempts(("other", "slow")), ["a.0 Preempted"]);
        assert_eq!(cluster.attempts(JOB), ["a.0 "]);
        assert_eq!(cluster.status(JOB).phase, Phase::Running);
    }
}

#[test]
fn a_worker_whose_gpu_object_is_deleted_goes_and_its_job_moves() {
    let mut cluster = Cluster::sharing(Shared, 2);
    cluster.behaviour.outcome = None;
    cluster.submit(JOB);
    cluster.run_for(1);
    cluster.gpus.remove(("", "a.1"));
    cluster.shared_gpus.remove("a.1");
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_for(70);
    assert_eq!(cluster.attempts(JOB), ["a.1 WorkerLost", "a.0 Succeeded"]);
}

#[test]
fn a_dra_worker_has_a_claim_for_its_own_gpu_and_its_check_pod_has_none() {
    let mut cluster = Cluster::sharing(Dra, 2);
    cluster.submit_with(JOB, &pinned("a.1"));
    cluster.run_for(1);
    let pod = cluster.only_pod();
    let (spec, claim) = (json!(pod.spec), json!(gpu_request::claim_of(&pod)));
    assert_eq!(
        spec["resourceClaims"][0]["resourceClaimName"],
        claim["metadata"]["name"]
    );
    assert_eq!(
        claim["metadata"]["ownerReferences"][0]["uid"],
        json!(pod.metadata.uid)
    );
    let resources = &spec["containers"][0]["resources"];
    assert_eq!(
        resources["claims"][0]["name"],
        spec["resourceClaims"][0]["name"]
    );
    assert_eq!(
        resources["limits"],
        json!({"memory": "1Gi", "warmset.dev/gpu-1": "1"})
    );
    assert_eq!(
        claim["spec"]["devices"]["requests"][0]["exactly"]["selectors"][0]["cel"]["expression"],
        r#"device.attributes['gpu.nvidia.com'].uuid == "GPU-a-1""#
    );

    let check = check_pod::from_worker(
        &cluster.template,
        pod,
        cluster.gpus.get(("", "a.1")).unwrap(),
    );
    assert_eq!(gpu_request::claim_of(&check), None);
    let spec = json!(check.spec);
    assert_eq!(spec["resourceClaims"], Value::Null);
    assert!(!spec["containers"].to_string().contains("gpu"));
}

#[test]
fn a_refused_claim_stops_the_job_with_the_api_servers_reason() {
    let mut cluster = Cluster::sharing(Dra, 1);
    cluster.refuses = |write| matches!(write, Write::UngatePod(_) | Write::DryRun(..));
    cluster.submit(JOB);
    cluster.run_for(10);
    cluster.assert_job(JOB, Phase::Pending, "WorkerRefused", "exceeded quota");
    cluster.assert_empty();
}
