//! How long idle workers and finished jobs stay.

use serde_json::json;
use warmset_core::{Failure, Reason, Report};
use warmset_crds::Phase;

use super::cluster::Cluster;
use super::objects;
use super::profiles::create_claim;
use crate::meta::Id;

const FIRST: Id = ("team", "first");
const SECOND: Id = ("team", "second");

#[test]
fn a_worker_goes_once_it_has_been_idle_for_the_set_time() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.set("workerIdleSeconds", "60");
    cluster.submit(FIRST);
    cluster.run_for(50);
    cluster.submit(SECOND);
    cluster.run_for(59);
    assert_eq!(cluster.pods.all().len(), 1);
    cluster.run_for(1);
    cluster.assert_empty();
}

#[test]
fn the_idle_time_starts_when_a_long_job_ends_or_is_deleted() {
    let check = |end: fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&["a"]);
        cluster.set("workerIdleSeconds", "10");
        cluster.behaviour.outcome = None;
        cluster.submit(FIRST);
        cluster.run_for(30);
        end(&mut cluster);
        cluster.run_for(9);
        assert_eq!(cluster.pods.all().len(), 1);
        cluster.run_for(1);
        cluster.assert_empty();
    };
    check(|cluster| cluster.behaviour.outcome = Some(objects::answered()));
    check(|cluster| drop(cluster.jobs.remove(FIRST)));
}

#[test]
fn with_no_idle_time_a_worker_serves_its_queue_and_then_goes() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.set("workerIdleSeconds", "0");
    cluster.submit(FIRST);
    cluster.submit(SECOND);
    cluster.settle();
    let [first, second] = [FIRST, SECOND].map(|job| &cluster.status(job).attempts[0]);
    assert_eq!(first.worker, second.worker);
    cluster.assert_empty();
}

#[test]
fn a_finished_job_is_deleted_after_its_ttl_even_across_a_restart() {
    let failed = Report::failed(Failure::new(Reason::ModelNotFound, "no such model"));
    for outcome in [objects::answered(), failed] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.behaviour.outcome = None;
        cluster.submit_with(FIRST, &json!({"ttlSecondsAfterFinished": 30}));
        cluster.submit(SECOND);
        cluster.run_for(40);
        cluster.behaviour.outcome = Some(outcome);
        cluster.run_for(20);
        cluster.restart_operator();
        cluster.run_for(10);
        assert!(cluster.status(FIRST).phase.is_finished());
        cluster.run_for(1);
        assert_eq!(cluster.jobs.get(FIRST), None);
        assert!(cluster.status(SECOND).phase.is_finished());
    }
}

#[test]
fn a_ttl_can_be_set_on_a_finished_job_and_raised_at_the_last_moment() {
    let set_ttl = |cluster: &mut Cluster, seconds| {
        (cluster.jobs).edit(FIRST, |job| {
            job.spec.ttl_seconds_after_finished = Some(seconds);
        });
    };
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit(FIRST);
    cluster.run_for(5);
    set_ttl(&mut cluster, 0);
    cluster.deliver(0);
    let [deletion] = cluster.decide().try_into().unwrap();
    set_ttl(&mut cluster, 100);
    let outcome = cluster.execute(&deletion);
    cluster.answer(&deletion, outcome);
    cluster.run_for(90);
    cluster.assert_job(FIRST, Phase::Succeeded, "Succeeded", "");
    cluster.run_for(10);
    assert_eq!(cluster.jobs.get(FIRST), None);
}

#[test]
fn only_a_worker_with_an_exclusive_pvc_leaves_early() {
    for (mode, stays) in [
        ("ReadWriteMany", true),
        ("ReadOnlyMany", true),
        ("ReadWriteOnce", false),
        ("ReadWriteOncePod", false),
    ] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.set("workerIdleSeconds", "100");
        create_claim(&mut cluster, mode, &[]);
        let fields = json!({"model": {"uri": "pvc://data/model"}});
        cluster.submit_with(("team", "job"), &fields);
        cluster.run_for(90);
        assert_eq!(cluster.pods.all().len(), usize::from(stays), "{mode}");
        cluster.run_for(20);
        cluster.assert_empty();
    }
}
