//! Where jobs go, and how long workers and finished jobs stay.

use serde_json::{Value, json};

use super::common::{SMOLLM2, endless_job, running};
use crate::harness::{
    Component, Fault, Job, Kubectl, Node, Tenant, assert_mentions, change_values, eventually,
    manifest, override_values, text,
};

pub fn a_bad_placement_is_refused_with_its_fix(tenant: &Tenant) {
    let toleration = |toleration| json!({"tolerations": [toleration]});
    for (placement, fix) in [
        (json!({"policy": "Quickest"}), "LeastLoaded"),
        (json!({"policy": "Custom"}), "set placement.expression"),
        (json!({"expression": "1"}), "set placement.policy to Custom"),
        (json!({"gpus": vec!["a.0"; 257]}), "use nodeSelector"),
        (toleration(json!({})), "give the toleration a key"),
        (toleration(json!({"key": "a b"})), "write the key as"),
        (
            toleration(json!({"operator": "Exists", "value": "a"})),
            "remove the value",
        ),
        (
            toleration(json!({"key": "a", "effect": "Never"})),
            "set the effect to",
        ),
    ] {
        let refusal = tenant.kubectl.apply(&placed("bad", SMOLLM2, placement));
        assert_mentions(&refusal.unwrap_err(), fix);
    }
}

pub fn a_pending_jobs_placement_can_be_fixed(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let gpu = tenant.last_gpu();
    tenant.submit(&placed("job", &model, json!({"gpus": ["nowhere.0"]})));
    await_message(tenant, "job", gpu);
    tenant.submit(&placed("job", &model, json!({"nodeSelector": {"a": "b"}})));
    await_message(tenant, "job", "2 on a node that placement.nodeSelector");
    tenant.submit(&placed("job", &model, json!({"gpus": [gpu]})));
    assert_eq!(tenant.succeeded("job").gpu(), gpu);
}

pub fn a_bad_expression_fails_its_own_job_only(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let gpu = tenant.last_gpu();
    let custom = |expression: &str| json!({"policy": "Custom", "expression": expression});
    let node = Node::of(gpu).name;
    let prefer = format!("gpu.node == '{node}' && gpu.name == '{gpu}' ? 1 : 0");
    tenant.submit(&placed("bad", &model, custom("gpu.colour")));
    tenant.submit(&placed("good", &model, custom(&prefer)));

    let bad = Job::once(&tenant.kubectl, "bad", "fails", |job| job.is("Failed"));
    assert_eq!(bad.condition("Failed")["reason"], "InvalidExpression");
    assert_eq!(tenant.succeeded("good").gpu(), gpu);
}

pub fn the_default_policy_changes_with_no_restart(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let operator = || Component::Operator.pods()[0]["status"]["containerStatuses"].take();
    let before = operator();
    change_values("placement.defaultPolicy=RoundRobin");
    let system = Kubectl::system();
    let typo = json!({"data": {"defaultPolicy": tenant.kubectl.namespace}}).to_string();
    system.run(&["patch", "configmap/warmset-operator", "--patch", &typo]);
    eventually(
        "an Event reports the bad value",
        || system.run(&["events", "--for=configmap/warmset-operator"]),
        |events| events.contains(&tenant.kubectl.namespace),
    );

    let [first, second] = ["first", "second"].map(|name| tenant.run(name, &model));
    assert_mentions(text(&second.attempt()["why"]), "RoundRobin");
    assert_ne!(first.gpu(), second.gpu());
    assert_eq!(operator(), before);
}

pub fn a_jobs_tolerations_reach_its_worker(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let gpu = tenant.last_gpu();
    let node = Node::of(gpu).name;
    Kubectl::system().run(&["taint", "node", &node, "spot:NoSchedule", "--overwrite"]);
    let _taint = Fault::until_dropped(move || {
        Kubectl::system().run(&["taint", "node", &node, "spot-"]);
    });
    let tolerating = |name, keys: &[&str]| {
        let each: Value = keys.iter().map(|key| json!({"key": key})).collect();
        placed(name, &model, json!({"gpus": [gpu], "tolerations": each}))
    };
    tenant.submit(&tolerating("first", &[]));
    await_message(tenant, "first", "1 on a node with a taint");
    tenant.submit(&tolerating("first", &["spot"]));
    let first = tenant.succeeded("first");
    // A job that ends before the operator has seen its task has no need of its tolerations.
    let mut second = endless_job("second");
    second["spec"]["placement"] =
        tolerating("second", &["spot", "legacy"])["spec"]["placement"].take();
    tenant.submit(&second);

    assert_eq!(running(tenant, "second").worker(), first.worker());
    eventually(
        "the pod has both jobs' tolerations",
        || tenant.kubectl.get(&["pod", first.worker()])["spec"]["tolerations"].to_string(),
        |tolerations| tolerations.contains("spot") && tolerations.contains("legacy"),
    );
    tenant.kubectl.run(&["delete", "ij/second"]);
}

pub fn a_job_queues_behind_the_warm_gpu(tenant: &Tenant) {
    tenant.submit(&endless_job("endless"));
    let endless = running(tenant, "endless");
    let placement = json!({"policy": "Residency", "gpus": [endless.gpu()]});
    tenant.submit(&placed("next", SMOLLM2, placement));
    await_message(tenant, "next", "the tasks ahead of it");

    tenant.kubectl.run(&["delete", "ij/endless"]);
    let next = tenant.succeeded("next");
    assert_eq!(next.worker(), endless.worker());
    assert_eq!(next.attempt()["start"], "Warm");
}

pub fn an_idle_worker_and_a_finished_job_go_in_time(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let job = tenant.run("job", &model);
    let _idle = override_values("worker.idleSeconds=0");
    let holder = || tenant.kubectl.get(&["gpu", job.gpu()])["spec"]["holder"].take();
    eventually("the GPU is released", holder, Value::is_null);
    // The lease ends when the worker has stopped, which is before kubelet removes its pod.
    let pods = || tenant.kubectl.list(&["pods"]);
    eventually("the worker's pod is gone", pods, Vec::is_empty);

    let ttl = r#"--patch={"spec": {"ttlSecondsAfterFinished": 1}}"#;
    tenant
        .kubectl
        .run(&["patch", "ij/job", "--type=merge", ttl]);
    let jobs = || tenant.kubectl.list(&["inferencejobs"]);
    eventually("the job is deleted", jobs, Vec::is_empty);
}

fn placed(name: &str, model: &str, placement: Value) -> Value {
    let mut job = manifest(name, model, &["Hello"]);
    job["spec"]["placement"] = placement;
    job
}

#[track_caller]
fn await_message(tenant: &Tenant, name: &str, words: &str) {
    Job::once(&tenant.kubectl, name, &format!("says {words:?}"), |job| {
        let message = job.condition("Complete")["message"].as_str();
        job.is("Pending") && message.is_some_and(|message| message.contains(words))
    });
}
