//! `ResourceQuota`s on GPUs, in each allocation mode.

use std::collections::BTreeMap;

use serde_json::{Value, from_value, json};
use warmset_crds::Allocation::{self, Dra, Exclusive, Shared};
use warmset_crds::Phase;
use warmset_placement::QuotaResource;

use super::cluster::Cluster;
use super::objects;
use crate::meta::{Id, id};
use crate::pod::gpu_request::allocation_of;
use crate::pod::pod_status;

const JOB: Id = ("team", "job");
const QUOTA: Id = ("team", "gpus");
const MODES: [Allocation; 3] = [Exclusive, Shared, Dra];
const EXCEEDED: &str = "GpuQuotaExceeded";

fn key(allocation: Allocation) -> &'static str {
    match allocation {
        Exclusive | Shared => QuotaResource::Extended.key(),
        Dra => QuotaResource::DeviceClass.key(),
    }
}

fn with_gpus(allocation: Allocation, gpus: u32) -> Cluster {
    let mut cluster = Cluster::sharing(allocation, gpus);
    if allocation == Exclusive {
        cluster.shared_gpus.clear();
    }
    cluster
}

impl Cluster {
    /// Sets the team's quota, which the mock API server does not enforce.
    pub fn put_quota(&mut self, quota: &Value) {
        let mut quota = quota.clone();
        quota["metadata"] = json!({"namespace": QUOTA.0, "name": QUOTA.1});
        self.quotas.remove(QUOTA);
        self.quotas.create(from_value(quota).unwrap(), self.now);
    }

    fn set_gpu_quota(&mut self, allocation: Allocation, hard: usize, others: usize) {
        self.gpus_of_other_pods = others;
        self.put_quota(&json!({"spec": {"hard": {key(allocation): hard.to_string()}}}));
    }

    /// What the quota controller does. It knows nothing of workers in exclusive allocation.
    pub(super) fn count_gpu_quota(&mut self) {
        let Some(quota) = self.quotas.get(QUOTA) else {
            return;
        };
        let hard = quota.spec.clone().and_then(|spec| spec.hard);
        let used = [Shared, Dra].map(|allocation| {
            let workers = (self.pods.iter())
                .filter(|&pod| id(pod).0 == QUOTA.0 && allocation_of(pod) == allocation);
            let gpus = workers.map(|pod| pod_status::profile_of(pod).gpu_count());
            let used = self.gpus_of_other_pods + gpus.sum::<usize>();
            (key(allocation), used.to_string())
        });
        let status = from_value(json!({"hard": hard, "used": BTreeMap::from(used)})).unwrap();
        self.quotas.edit(QUOTA, |quota| quota.status = status);
    }
}

#[test]
fn a_quota_of_zero_stops_a_job_and_costs_nobody_a_worker_until_it_is_raised() {
    for allocation in MODES {
        let mut cluster = with_gpus(allocation, 1);
        cluster.submit(("other", "job"));
        cluster.set_gpu_quota(allocation, 0, 0);
        cluster.run_for(5);
        cluster.submit_with(JOB, &json!({"priority": "Critical"}));
        cluster.run_for(120);
        let message = format!("the ResourceQuota gpus limits {} to 0", key(allocation));
        cluster.assert_job(JOB, Phase::Pending, EXCEEDED, &message);
        assert_eq!(cluster.warnings(), [EXCEEDED]);
        assert_eq!(cluster.count_writes("create task team/"), 0);
        assert_eq!(cluster.count_writes("delete pod"), 0);

        cluster.set_gpu_quota(allocation, 1, 0);
        cluster.run_for(5);
        assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"], "{allocation:?}");
    }
}

#[test]
fn a_batch_keeps_to_what_other_pods_leave_of_a_changing_quota() {
    for allocation in MODES {
        let mut cluster = with_gpus(allocation, 4);
        cluster.storage.requests = 1_000_000;
        cluster.submit_batch(JOB, &json!({"parallelism": 4}));
        for (hard, others) in [(3, 1), (4, 1), (1, 0), (2, 0), (0, 0)] {
            cluster.set_gpu_quota(allocation, hard, others);
            cluster.run_for(40);
            assert_eq!(
                cluster.workers_of("team"),
                hard - others,
                "{allocation:?} {hard}"
            );
        }
        cluster.assert_job(JOB, Phase::Pending, EXCEEDED, "to 0");
        assert_eq!(
            cluster.count_writes("create pod team/"),
            4,
            "{allocation:?}"
        );

        cluster.patch(JOB, &json!({"cancel": true}));
        cluster.run_for(60);
        cluster.assert_job(JOB, Phase::Failed, "Cancelled", "the ResourceQuota gpus");
    }
}

#[test]
fn an_idle_worker_goes_before_the_one_that_needs_its_quota_is_created() {
    let mut cluster = with_gpus(Exclusive, 2);
    cluster.set_gpu_quota(Exclusive, 3, 2);
    cluster.submit_with(("team", "first"), &json!({"placement": {"gpus": ["a.0"]}}));
    cluster.run_for(5);
    cluster.behaviour.stops_pods = false;
    cluster.submit_with(JOB, &json!({"placement": {"gpus": ["a.1"]}}));
    cluster.run_for(10);
    cluster.assert_job(JOB, Phase::Pending, EXCEEDED, "to 3: other pods use 2");
    assert_eq!(cluster.workers_of("team"), 1);

    cluster.behaviour.stops_pods = true;
    cluster.run_for(5);
    assert_eq!(cluster.attempts(JOB), ["a.1 Succeeded"]);
}

#[test]
fn a_quota_counts_only_its_own_resource_and_never_a_cpu_slot() {
    let mut cpu_slots = Cluster::new(&["b"]);
    cpu_slots.add_sharing_node("a", Shared, 1);
    let mut mixed = Cluster::sharing(Shared, 1);
    mixed.add_sharing_node("b", Dra, 1);
    for mut cluster in [cpu_slots, mixed] {
        cluster.set_gpu_quota(Shared, 0, 0);
        cluster.submit(JOB);
        cluster.run_for(5);
        assert_eq!(cluster.attempts(JOB), ["b.0 Succeeded"]);
    }
}

#[test]
fn a_quota_counts_only_if_its_scopes_match_a_worker() {
    let class = |operator, name| {
        let expression =
            json!({"scopeName": "PriorityClass", "operator": operator, "values": [name]});
        json!({"scopeSelector": {"matchExpressions": [expression]}})
    };
    for (mut spec, phase) in [
        (json!({"scopes": ["Terminating"]}), Phase::Succeeded),
        (json!({"scopes": ["NotTerminating"]}), Phase::Pending),
        (class("In", "batch"), Phase::Pending),
        (class("In", "other"), Phase::Succeeded),
        (class("NotIn", "batch"), Phase::Succeeded),
    ] {
        let mut cluster = with_gpus(Exclusive, 1);
        cluster.template = objects::template_with(&["--worker-priority-class=batch"]);
        spec["hard"] = json!({key(Exclusive): "0"});
        cluster.put_quota(&json!({"spec": spec}));
        cluster.submit(JOB);
        cluster.run_for(5);
        assert_eq!(cluster.status(JOB).phase, phase, "{spec}");
    }
}
