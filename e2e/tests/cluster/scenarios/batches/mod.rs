//! Jobs that read a file and write one: each request gets one line, whatever happens on the way.

pub(super) mod files;
pub(super) mod pair;

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use self::files::{CLAIM, Store, assert_kept, is_answer, job_at};
use self::pair::{JOB, REQUESTS};
use super::SMOLLM2;
use crate::harness::{Claim, Job, Node, Tenant, assert_mentions, eventually, manifest, text};

/// With `ENDLESS_TOKENS` each, far more than any scenario waits for.
const ENDLESS: usize = 10_000;
const ENDLESS_TOKENS: u32 = 400;

pub fn a_bad_batch_is_refused_with_its_fix(tenant: &Tenant) {
    let uri = |uri: &str| json!({"uri": uri});
    let long = format!("s3://bucket/{}", "é".repeat(400));
    for (field, value, fix) in [
        ("input", uri("/data/in.jsonl"), "pvc://name/path or s3://"),
        ("input", uri("pvc://data/../x/in"), "no part of the path"),
        ("input", uri("pvc://data//in"), "no part of the path"),
        ("input", uri("pvc://data/in\n"), "a control character"),
        ("input", uri("pvc://Data/in"), "a PersistentVolumeClaim"),
        ("input", uri("s3://host:9000/b/in"), "AWS_ENDPOINT_URL"),
        (
            "input",
            json!({"uri": "s3://b/in", "prompts": ["a"]}),
            "not both",
        ),
        ("input", json!({"prompts": ["Hello"]}), "remove output"),
        ("output", Value::Null, "set output.uri"),
        ("output", uri("s3://bucket/results/"), "not a folder"),
        ("output", uri(&long), "at most 768 bytes"),
        (
            "output",
            uri("pvc://data/bad/in.jsonl"),
            "would replace the input",
        ),
        ("model", uri("pvc://data/../model"), "no part of the path"),
        ("secretName", json!("My Keys"), "the name of a Secret"),
        ("parallelism", json!(0), "To hold the job, use suspend"),
        ("maxFailedPercent", json!(101), "between 0 and 100"),
        ("activeDeadlineSeconds", json!(0), "for no deadline"),
    ] {
        let mut job = job_at("pvc://data", "bad", SMOLLM2);
        job["spec"][field] = value;
        assert_mentions(&tenant.kubectl.apply(&job).expect_err(fix), fix);
    }
    let mut inline = manifest("bad", SMOLLM2, &["Hello"]);
    inline["spec"]["parallelism"] = json!(2);
    assert_mentions(&tenant.kubectl.apply(&inline).unwrap_err(), "on one worker");

    tenant.submit(&job_at("pvc://data/a b@c/..d", "good", SMOLLM2));
    let changes = json!({"parallelism": 3, "activeDeadlineSeconds": 9999, "cancel": true});
    patch(tenant, "good", &changes);
    for (change, fix) in [
        (json!({"cancel": false}), "cancel cannot be undone"),
        (json!({"cancel": null}), "cancel cannot be undone"),
        (
            json!({"output": {"ifExists": "Replace"}}),
            "output cannot change",
        ),
        (
            json!({"secretName": "keys"}),
            "Only suspend, cancel, priority, parallelism",
        ),
    ] {
        assert_mentions(&try_patch(tenant, "good", &change).unwrap_err(), fix);
    }
    assert_eq!(
        failed(tenant, "good", "Cancelled").status["output"],
        Value::Null
    );
}

pub fn a_job_waits_for_its_claim_and_for_room_on_it_and_loses_no_line(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let mut job = job_at(&format!("pvc://{CLAIM}"), JOB, &model);
    job["spec"]["parallelism"] = json!(2);
    job["spec"]["retryLimit"] = json!(0);
    tenant.submit(&job);
    showing(tenant, JOB, "ClaimNotFound");
    patch(tenant, JOB, &json!({"suspend": true}));
    showing(tenant, JOB, "Suspended");

    // A disk that belongs to root, with room for the input and about a third of the answers.
    let node = Node::all().remove(1);
    let store = Store::Claim(Claim::local(tenant, CLAIM, &node, 640));
    store.job(JOB, &model, 2000, 2);
    patch(tenant, JOB, &json!({"suspend": false}));
    after_failure(tenant, JOB, "StorageFull");
    let committed = store.committed(JOB);
    if let Store::Claim(claim) = &store {
        claim.resize(16 * 1024);
    }

    let done = tenant.succeeded(JOB);
    let output = store.published(JOB, &done, 2000);
    assert!(output.iter().all(is_answer));
    assert_kept(&committed, &output);
    let gpu = json!([format!("{}.0", node.name)]);
    assert!(attempts(&done).iter().all(|attempt| attempt["gpus"] == gpu));

    job["metadata"]["name"] = json!("again");
    tenant.submit(&job);
    assert_eq!(
        failed(tenant, "again", "OutputExists").attempt()["step"],
        "Prepare"
    );
    // This waits until the idle worker has let go of it.
    tenant
        .kubectl
        .run(&["delete", "pvc", CLAIM, "--timeout=3m"]);
}

pub fn deleting_a_running_job_removes_its_answers(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let store = Store::bucket(tenant);
    tenant.submit(&store.job(JOB, &model, ENDLESS, ENDLESS_TOKENS));
    Job::once(&tenant.kubectl, JOB, "answers", |job| answers(job) > 0);
    assert!(!store.committed(JOB).is_empty());
    tenant.kubectl.run(&["delete", "ij", JOB]);
    let (files, input) = (|| store.files(JOB), [format!("{JOB}/in.jsonl")]);
    eventually("only the input is left", files, |files| *files == input);
}

pub fn suspend_a_denied_write_cancel_and_a_deadline_lose_and_repeat_no_line(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let mut store = Store::bucket(tenant);
    tenant.kubectl.run(&["create", "serviceaccount", "reader"]);
    // On one GPU, a range that is cut short has made its last commit before the next begins.
    let gpu = format!("{}.0", Node::all()[0].name);
    let submit = |store: &Store, name| {
        let mut job = store.job(name, &model, ENDLESS, ENDLESS_TOKENS);
        job["spec"]["serviceAccountName"] = json!("reader");
        job["spec"]["placement"] = json!({"gpus": [gpu]});
        job["spec"]["retryLimit"] = json!(0);
        tenant.submit(&job);
    };
    let suspend_past = |completed: u64| {
        Job::once(&tenant.kubectl, JOB, "answers more", |job| {
            answers(job) > completed
        });
        patch(tenant, JOB, &json!({"suspend": true}));
        showing(tenant, JOB, "Suspended")
    };

    submit(&store, JOB);
    assert!(suspend_past(0).is("Suspended"));
    store.server().restart_read_only();
    patch(tenant, JOB, &json!({"suspend": false}));
    after_failure(tenant, JOB, "StorageAccessDenied");
    let before = store.committed(JOB).len() as u64;
    store.server().restart();
    suspend_past(before);
    let committed = store.committed(JOB);
    patch(tenant, JOB, &json!({"cancel": true}));
    let output = store.published(JOB, &failed(tenant, JOB, "Cancelled"), ENDLESS);
    assert_kept(&committed, &output);
    assert_eq!(output[ENDLESS - 1]["error"]["code"], "batch_cancelled");

    submit(&store, "late");
    let begun = Job::once(&tenant.kubectl, "late", "answers", |job| answers(job) > 0);
    patch(tenant, "late", &json!({"activeDeadlineSeconds": 1}));
    let late = failed(tenant, "late", "DeadlineExceeded");
    let output = store.published("late", &late, ENDLESS);
    assert!(answers(&late) >= answers(&begun));
    assert_eq!(output[ENDLESS - 1]["error"]["code"], "batch_expired");
    assert_mentions(text(&late.status["output"]["uri"]), "/late/out.partial-");
    let pods = tenant.kubectl.list(&["pods"]);
    assert_eq!(pods[0]["spec"]["serviceAccountName"], "reader");
}

pub fn a_job_on_a_claim_outlives_a_killed_worker_and_a_node_that_comes_back_late(tenant: &Tenant) {
    let store = Store::Claim(Claim::shared(tenant, CLAIM));
    let [near, mut far] = pair::hold(tenant, &store);
    far.await_range(tenant);
    let partition = far.node.partition();
    // This takes the far worker's ranges away without a wait, and it does not hear of that.
    patch(tenant, JOB, &json!({"suspend": true}));
    showing(tenant, JOB, "Suspended");
    let tasks = || tenant.kubectl.list(&["inferencetasks"]);
    eventually("the job has no task", tasks, Vec::is_empty);
    let resumed = json!({"suspend": false, "placement": {"gpus": [near.gpu]}});
    patch(tenant, JOB, &resumed);
    near.kill(tenant);
    let done = tenant.succeeded(JOB);
    let output = store.published(JOB, &done, REQUESTS);

    far.thaw();
    // Nothing shows from outside that it commits its old range. This gives it the chance.
    thread::sleep(Duration::from_secs(3));
    drop(partition);
    assert_eq!(store.published(JOB, &done, REQUESTS), output);
    assert_whole_after_losing(&near.pod, &done, &output);
}

pub fn a_job_on_s3_outlives_a_killed_worker_a_cut_off_node_and_the_servers_restart(
    tenant: &Tenant,
) {
    let mut store = Store::bucket(tenant);
    let [near, mut far] = pair::hold(tenant, &store);
    far.await_range(tenant);
    let partition = far.node.partition();
    store.server().stop();
    near.kill(tenant);
    // It goes on with its ranges, which nobody hears of and the other node takes over.
    far.thaw();
    store.server().restart();

    let done = tenant.succeeded(JOB);
    drop(partition);
    let output = store.published(JOB, &done, REQUESTS);
    assert_whole_after_losing(&near.pod, &done, &output);
}

#[track_caller]
fn assert_whole_after_losing(worker: &str, job: &Job, output: &[Value]) {
    assert!(output.iter().all(is_answer));
    assert!(text(&job.status["output"]["uri"]).ends_with("/out.jsonl"));
    let is_lost = |attempt: &Value| attempt["worker"] == worker && attempt["message"].is_string();
    assert!(attempts(job).iter().any(is_lost), "{:#}", job.status);
}

fn attempts(job: &Job) -> &[Value] {
    job.status["attempts"].as_array().map_or(&[], Vec::as_slice)
}

fn answers(job: &Job) -> u64 {
    job.status["requests"]["completed"].as_u64().unwrap_or(0)
}

#[track_caller]
pub(super) fn showing(tenant: &Tenant, name: &str, reason: &str) -> Job {
    let what = format!("shows {reason}");
    let is_shown = |job: &Job| job.condition("Complete")["reason"] == reason;
    Job::once(&tenant.kubectl, name, &what, is_shown)
}

#[track_caller]
fn failed(tenant: &Tenant, name: &str, reason: &str) -> Job {
    let job = Job::once(&tenant.kubectl, name, "fails", |job| job.is("Failed"));
    assert_eq!(
        job.condition("Failed")["reason"],
        reason,
        "{:#}",
        job.status
    );
    job
}

#[track_caller]
fn after_failure(tenant: &Tenant, name: &str, reason: &str) {
    Job::once(&tenant.kubectl, name, &format!("meets {reason}"), |job| {
        attempts(job)
            .iter()
            .any(|attempt| attempt["reason"] == reason)
    });
}

#[track_caller]
pub(super) fn patch(tenant: &Tenant, name: &str, spec: &Value) {
    try_patch(tenant, name, spec).expect("the change is accepted");
}

fn try_patch(tenant: &Tenant, name: &str, spec: &Value) -> Result<String, String> {
    let patch = format!("--patch={}", json!({"spec": spec}));
    (tenant.kubectl).attempt(&["patch", "ij", name, "--type=merge", &patch])
}
