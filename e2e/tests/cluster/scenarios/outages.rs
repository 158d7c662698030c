//! Parts that stop, and come back.

use std::thread;

use serde_json::{Value, json};

use super::{SMOLLM2, assert_unharmed, running};
use crate::harness::{
    Component, Job, Kubectl, Node, Tenant, close_all_gpus_but, eventually, manifest, text,
};

pub fn a_cached_model_works_with_the_hub_down(tenant: &Tenant) {
    let (cached, _) = tenant.publish("cached");
    let (uncached, _) = tenant.publish("uncached");
    let online = tenant.run("online", &cached);
    // The cache is on the disk of one node, and must serve a new worker there.
    let _others_closed = close_all_gpus_but(online.gpu());
    tenant.kubectl.run(&["delete", "pod", online.worker()]);

    let _hub_down = Node::of(online.gpu()).cut_off_hub();
    let offline = tenant.run("offline", &cached);

    assert_eq!(offline.attempt()["start"], "Cold");
    assert_eq!(offline.status["model"], online.status["model"]);
    assert_eq!(offline.answer(0), online.answer(0));

    tenant.submit(&manifest("uncached", &uncached, &["Hello"]));
    Job::once(&tenant.kubectl, "uncached", "misses the hub", |job| {
        job.status["attempts"][0]["reason"] == "HubUnavailable"
    });
}

pub fn work_goes_on_while_the_operator_is_down(tenant: &Tenant) {
    let (job, node, container) = start_long_job(tenant);
    let frozen = node.freeze(&container);
    let operator_down = Component::stop_operator();
    assert!(Job::get(&tenant.kubectl, "long").is("Running"));

    drop(frozen);
    eventually(
        "the task has finished",
        || tenant.kubectl.list(&["inferencetasks"])[0]["status"]["stage"].take(),
        |stage| stage == "Finished",
    );

    drop(operator_down);
    assert_done_once(tenant, &job);
}

pub fn work_goes_on_while_the_plugin_is_down(tenant: &Tenant) {
    let (job, node, container) = start_long_job(tenant);
    let frozen = node.freeze(&container);
    let plugin_down = Component::stop_plugin();

    drop(frozen);
    eventually(
        "the worker has finished",
        || tenant.kubectl.run(&["logs", job.worker()]),
        |log| log.contains("finished"),
    );
    assert!(Job::get(&tenant.kubectl, "long").is("Running"));

    drop(plugin_down);
    assert_done_once(tenant, &job);
}

pub fn a_killed_worker_is_replaced_and_its_job_succeeds(tenant: &Tenant) {
    let (killed, node, container) = start_long_job(tenant);

    node.signal(&container, "SIGKILL");

    let status = tenant.succeeded("long").status;
    assert_eq!(status["attempts"][0]["reason"], "WorkerLost");
    assert_ne!(status["attempts"][1]["worker"], killed.worker());
    assert_eq!(status["requests"]["completed"], long_job_prompts());
}

pub fn the_plugin_registers_again_after_a_kubelet_restart(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let before = tenant.run("before", &model);
    let _others_closed = close_all_gpus_but(before.gpu());
    let node = Node::of(before.gpu());
    tenant.await_worker(&before);
    let plugins = Component::Plugin.pods();
    let plugin = plugins
        .iter()
        .find(|pod| pod["spec"]["nodeName"] == node.name);
    let plugin = text(&plugin.unwrap()["metadata"]["name"]);
    let registrations = || {
        let log = Kubectl::system()
            .attempt(&["logs", plugin])
            .unwrap_or_default();
        let is_registration = |line: &&str| line.contains("registered") && line.contains("gpu-0");
        log.lines().filter(is_registration).count()
    };
    let at_first = registrations();

    node.run(&["systemctl", "restart", "kubelet"]);

    eventually("the plugin has registered again", registrations, |&now| {
        now > at_first
    });
    assert_eq!(tenant.run("after", &model).worker(), before.worker());
    // Only a new pod makes the new kubelet ask the plugin for the device.
    tenant.kubectl.run(&["delete", "pod", before.worker()]);
    assert_ne!(tenant.run("new-pod", &model).worker(), before.worker());
    let plugin = Kubectl::system().get(&["pod", plugin]);
    assert_eq!(plugin["status"]["containerStatuses"][0]["restartCount"], 0);
}

/// Starts the job `long`. Returns it while it runs, with its worker's node and container.
fn start_long_job(tenant: &Tenant) -> (Job, Node, String) {
    tenant.submit(&long_job());
    let job = running(tenant, "long");
    let (node, container) = tenant.container(&job);
    (job, node, container)
}

/// Enough for many seconds of work, however many processors the worker has.
fn long_job_prompts() -> usize {
    let processors = thread::available_parallelism().map_or(1, usize::from);
    (24 * processors).min(500)
}

fn long_job() -> Value {
    let prompts = vec!["Write a long story."; long_job_prompts()];
    let mut job = manifest("long", SMOLLM2, &prompts);
    job["spec"]["parameters"]["maxTokens"] = json!(64);
    job
}

/// The job succeeds in its first attempt, and its worker is still warm.
#[track_caller]
fn assert_done_once(tenant: &Tenant, started: &Job) {
    let job = tenant.succeeded("long");
    assert_eq!(job.worker(), started.worker());
    assert_eq!(job.status["requests"]["completed"], long_job_prompts());
    // Each node shows its GPU again in its own time, and the job would take the first to do so.
    let _others_closed = close_all_gpus_but(job.gpu());
    let next = tenant.run("next", SMOLLM2);
    assert_eq!(next.worker(), started.worker());
    assert_eq!(next.attempt()["start"], "Warm");
    assert_unharmed(tenant, &next);
}
