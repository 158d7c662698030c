//! Urgent jobs overtake running ones, which lose nothing, and teams keep to their limits.

use serde_json::{Value, json};

use super::batches::files::{PVC, Store, assert_kept, is_answer};
use super::batches::pair;
use super::held::WarmWorker;
use crate::harness::{
    Component, Job, Pvc, Tenant, assert_mentions, eventually, manifest, override_values, text,
};

/// Many nudges' worth of work.
const PROMPTS: usize = 400;
/// A prompt this long leaves space in the tiny model's context for a short answer only.
const LONG_PROMPT_BYTES: usize = 440;

pub fn a_critical_job_overtakes_a_background_one_in_its_worker(tenant: &Tenant) {
    let warm = WarmWorker::start(tenant);
    let mut slow = warm.short_job("slow");
    slow["spec"]["priority"] = json!("Background");
    slow["spec"]["retryLimit"] = json!(0);
    slow["spec"]["input"]["prompts"] = (0..PROMPTS).map(|n| format!("Story {n}")).collect();
    slow["spec"]["input"]["prompts"][0] = json!("a".repeat(LONG_PROMPT_BYTES));
    // With no seed, a prompt that is answered twice gets two different answers.
    slow["spec"]["parameters"] = json!({"temperature": 1});
    let mut held = warm.hold_as(&slow);
    let nudged = || {
        warm.node.nudge(&warm.container);
        Job::get(&tenant.kubectl, "slow").status
    };
    let has_answered = |status: &Value| status["requests"]["completed"] != 0;
    eventually("the slow job has an answer", nudged, has_answered);

    let mut urgent = warm.short_job("urgent");
    urgent["spec"]["priority"] = json!("Critical");
    tenant.submit(&urgent);
    // Each nudge spends some of the slow job's work, so none is given until the urgent job is placed.
    let is_placed = |job: &Job| !job.begun().is_empty();
    Job::once(&tenant.kubectl, "urgent", "is placed", is_placed);
    let stopped = eventually("it is preempted", nudged, |s| s["preemptions"] == 1);
    let kept = stopped["results"].as_array().unwrap();
    assert!(kept.len() < PROMPTS);
    held.release();

    let urgent = tenant.succeeded("urgent");
    assert_eq!(urgent.worker(), warm.pod());
    assert_eq!(urgent.attempt()["start"], "Warm");
    assert_mentions(text(&urgent.attempt()["why"]), "preempts Background work");
    let slow = tenant.succeeded("slow");
    let ends: Vec<_> = slow.begun().iter().map(|a| text(&a["reason"])).collect();
    assert_eq!(ends, ["Preempted", "Succeeded"]);
    let results = slow.status["results"].as_array().unwrap();
    let indices: Vec<_> = results.iter().map(|r| r["index"].clone()).collect();
    assert_eq!(indices, (0..PROMPTS).collect::<Vec<_>>());
    assert_eq!(slow.status["requests"]["completed"], PROMPTS);
    assert!(kept.iter().all(|result| results.contains(result)));
    await_event(tenant, "slow", "Critical job urgent took");
    await_event(tenant, "urgent", "Preempting");
}

pub fn a_critical_job_overtakes_another_namespaces_batch_which_ends_whole(tenant: &Tenant) {
    let other = tenant.neighbour();
    let store = Store::Pvc(Pvc::shared(tenant, PVC));
    let [near, mut far] = pair::hold(tenant, &store);
    tenant.patch(pair::JOB, &json!({"priority": "Background"}));
    far.await_long_range(tenant);
    let committed = store.committed(pair::JOB);

    let mut urgent = manifest("urgent", &other.publish("tiny").0, &["Hello"]);
    urgent["spec"]["priority"] = json!("Critical");
    urgent["spec"]["model"]["gpuMemory"] = json!("64Mi");
    urgent["spec"]["placement"] = json!({"gpus": [far.gpu]});
    other.submit(&urgent);
    other.showing("urgent", "StartingWorker");
    far.thaw();
    let urgent = other.succeeded("urgent");
    let why = text(&urgent.status["attempts"][0]["why"]);
    assert_mentions(why, "preempts Background work; its worker is replaced");

    drop(near);
    let done = tenant.succeeded(pair::JOB);
    let output = store.published(pair::JOB, &done, pair::REQUESTS);
    assert!(output.iter().all(is_answer));
    assert_kept(&committed, &output);
    assert!(done.status["preemptions"].as_u64() >= Some(1));
    await_event(tenant, pair::JOB, "a Critical job of another namespace");
}

pub fn a_teams_limits_show_in_its_jobs_and_change_with_no_restart(tenant: &Tenant) {
    let operator = || Component::Operator.pods()[0]["status"]["containerStatuses"].take();
    let before = operator();
    let mut job = manifest("eager", &tenant.publish("tiny").0, &["Hello"]);
    job["spec"]["priority"] = json!("Critical");
    job["spec"]["suspend"] = json!(true);
    tenant.submit(&job);

    let team = format!("teams.namespaces.{}", tenant.kubectl.namespace);
    let limits = override_values(&format!("{team}.maxPriority=Low,{team}.maxGpus=0"));
    let is_capped = |job: &Job| job.condition("PriorityCapped")["status"] == "True";
    let capped = Job::once(&tenant.kubectl, "eager", "is capped", is_capped);
    let message = text(&capped.condition("PriorityCapped")["message"]);
    assert_mentions(message, "runs at Low, not Critical");
    tenant.patch("eager", &json!({"suspend": false}));
    tenant.showing("eager", "AtGpuLimit");

    drop(limits);
    assert!(!is_capped(&tenant.succeeded("eager")));
    assert_eq!(operator(), before);
}

#[track_caller]
fn await_event(tenant: &Tenant, job: &str, words: &str) {
    let events = || (tenant.kubectl).run(&["events", &format!("--for=inferencejob/{job}")]);
    eventually("an Event says so", events, |events| events.contains(words));
}
