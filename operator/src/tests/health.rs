//! GPUs that fall sick, workers that break, and nodes and plugins that fall silent.

use serde_json::json;
use warmset_core::{Failure, Reason, Report};
use warmset_crds::condition::DEGRADED;
use warmset_crds::{GpuState, Phase};

use super::cluster::Cluster;
use super::failures::generating;
use super::node::Behaviour;
use super::objects;
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");
const QUEUED: Id = ("team", "queued");

fn set_state(cluster: &mut Cluster, state: GpuState) {
    cluster.edit_status("a.0", |status| status.state = state);
}

fn queue_behind(cluster: &mut Cluster) {
    let fields = json!({"placement": {"policy": "Residency", "gpus": ["a.0"]}, "retryLimit": 0});
    cluster.submit_with(QUEUED, &fields);
    cluster.run_for(1);
    cluster.assert_job(QUEUED, Phase::Pending, "Queued", "a.0");
    (cluster.jobs).edit(QUEUED, |job| job.spec.placement = None);
}

fn fail_running_task(cluster: &mut Cluster, reason: Reason) {
    let report = Report::failed(Failure::new(reason, "the cause"));
    let running = cluster.tasks.all().remove(0);
    (cluster.tasks).edit(id(&running), |task| task.status = Some(report));
}

fn silence_node(cluster: &mut Cluster, name: &str) {
    let unknown = json!([{"type": "Ready", "status": "Unknown", "lastTransitionTime": cluster.now.to_string()}]);
    cluster.nodes.edit(("", name), |node| {
        node.status.as_mut().unwrap().conditions = serde_json::from_value(unknown).unwrap();
    });
}

#[test]
fn work_moves_off_a_degraded_gpu_and_only_the_job_that_failed_there_pays() {
    let mut cluster = generating(&["a", "b"]);
    queue_behind(&mut cluster);
    set_state(&mut cluster, GpuState::Degraded);
    cluster.run_for(1);
    fail_running_task(&mut cluster, Reason::DeviceError);
    cluster.settle();
    cluster.assert_job(JOB, Phase::Pending, "DeviceError", "the cause");
    cluster.assert_condition(JOB, DEGRADED, true, "GpuDegraded");
    cluster.run_for(4);
    cluster.assert_job(QUEUED, Phase::Pending, "GpuDegraded", "a.0 is degraded");

    cluster.behaviour = Behaviour::default();
    cluster.run_for(2);
    assert_eq!(cluster.attempts(JOB), ["a.0 DeviceError", "b.0 Succeeded"]);
    assert_eq!(
        cluster.attempts(QUEUED),
        ["a.0 GpuDegraded", "b.0 Succeeded"]
    );
    cluster.assert_condition(JOB, DEGRADED, false, "Recovered");
    assert_eq!(cluster.gpus.all()[0].spec.holder, None);
}

#[test]
fn a_job_hears_that_its_gpu_is_degraded_even_if_its_own_report_is_seen_first() {
    let mut cluster = generating(&["a", "b"]);
    fail_running_task(&mut cluster, Reason::DeviceError);
    cluster.settle();
    set_state(&mut cluster, GpuState::Degraded);
    cluster.settle();
    cluster.assert_condition(JOB, DEGRADED, true, "GpuDegraded");
    assert_eq!(cluster.warnings(), ["DeviceError", "GpuDegraded"]);
}

#[test]
fn a_job_that_only_a_sick_gpu_could_take_says_so_and_runs_when_it_recovers() {
    for (state, reason, count) in [
        (GpuState::Degraded, "GpuDegraded", "1 degraded"),
        (GpuState::Unhealthy, "GpuUnhealthy", "1 unhealthy"),
    ] {
        let mut cluster = Cluster::new(&["a"]);
        set_state(&mut cluster, state);
        cluster.submit(JOB);
        cluster.run_for(1);
        cluster.assert_job(JOB, Phase::Pending, "NoGpuAvailable", count);
        cluster.assert_condition(JOB, DEGRADED, true, reason);
        set_state(&mut cluster, GpuState::Idle);
        cluster.settle();
        cluster.assert_condition(JOB, DEGRADED, false, "Recovered");
    }
}

#[test]
fn a_broken_worker_is_replaced_and_the_job_queued_for_it_spends_no_retry() {
    let mut cluster = generating(&["a"]);
    queue_behind(&mut cluster);
    let holder = cluster.gpus.all().remove(0).spec.holder;
    cluster.edit_status("a.0", |status| status.broken_worker = holder);
    cluster.settle();
    fail_running_task(&mut cluster, Reason::WorkerHung);
    cluster.behaviour = Behaviour::default();
    cluster.run_for(10);
    assert_eq!(cluster.attempts(JOB), ["a.0 WorkerHung", "a.0 Succeeded"]);
    assert_eq!(
        cluster.attempts(QUEUED),
        ["a.0 WorkerNotStarted", "a.0 Succeeded"]
    );
    let attempts = &cluster.status(JOB).attempts;
    assert_ne!(attempts[0].worker, attempts[1].worker);
}

#[test]
fn work_moves_off_a_lost_node_and_nothing_is_left_once_it_is_back_or_gone() {
    let check = |end: fn(&mut Cluster)| {
        let mut cluster = generating(&["a", "b"]);
        cluster.set("lostNodeSeconds", "20");
        cluster.behaviour.stops_pods = false;
        silence_node(&mut cluster, "a");
        cluster.run_for(19);
        cluster.restart_operator();
        cluster.run_for(1);
        cluster.assert_job(JOB, Phase::Pending, "NodeLost", "not been ready for 20s");
        cluster.behaviour.outcome = Some(objects::answered());
        cluster.run_for(2);
        assert_eq!(cluster.attempts(JOB), ["a.0 NodeLost", "b.0 Succeeded"]);
        assert!(cluster.gpus.all()[0].spec.holder.is_some());

        end(&mut cluster);
        cluster.behaviour.stops_pods = true;
        cluster.set("workerIdleSeconds", "0");
        cluster.settle();
        cluster.assert_empty();
    };
    check(|cluster| {
        let status = objects::node("a").status;
        cluster.nodes.edit(("", "a"), |node| node.status = status);
    });
    check(|cluster| {
        cluster.nodes.remove(("", "a"));
        cluster.gpus.remove(("", "a.0"));
    });
}

#[test]
fn when_every_node_is_silent_the_work_stays() {
    let mut cluster = generating(&["a", "b"]);
    silence_node(&mut cluster, "a");
    silence_node(&mut cluster, "b");
    cluster.run_for(200);
    cluster.assert_job(JOB, Phase::Running, "OutOfContact", "node a");
}

#[test]
fn a_dead_plugins_gpu_takes_no_work_and_keeps_its_own_for_an_hour() {
    let mut cluster = generating(&["a", "b"]);
    cluster.nodes.edit(("", "a"), |node| {
        node.status.as_mut().unwrap().allocatable = None;
    });
    cluster.submit_with(QUEUED, &json!({"placement": {"policy": "Residency"}}));
    cluster.run_for(3599);
    assert_eq!(cluster.attempts(QUEUED), ["b.0 "]);
    cluster.assert_job(JOB, Phase::Running, "OutOfContact", "device plugin");
    cluster.run_for(1);
    cluster.assert_job(JOB, Phase::Pending, "WorkerLost", "not been ready for 1h");
}
