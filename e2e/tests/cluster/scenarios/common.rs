//! What scenarios of several files need.

use serde_json::{Value, json};

use crate::harness::{Job, Tenant, assert_mentions, manifest};

pub const SMOLLM2: &str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";

/// A job that would take the real model far longer than any scenario waits, unless it is stopped.
pub fn endless_job(name: &str) -> Value {
    let prompts = ["Write a very long story about a lighthouse."; 500];
    let mut job = manifest(name, SMOLLM2, &prompts);
    job["spec"]["parameters"] = json!({"maxTokens": 4000, "temperature": 2, "seed": 1});
    job
}

/// Waits until a job is being worked on.
#[track_caller]
pub fn running(tenant: &Tenant, name: &str) -> Job {
    Job::once(&tenant.kubectl, name, "is generating", |job| {
        job.is("Running") && job.status["model"].is_object()
    })
}

/// The worker is the process that it always was, and has not panicked.
#[track_caller]
pub fn assert_unharmed(tenant: &Tenant, job: &Job) {
    tenant.await_worker(job);
    let pod = tenant.kubectl.get(&["pod", job.worker()]);
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    let log = tenant.kubectl.run(&["logs", job.worker()]);
    assert!(!log.contains("panicked"), "{log}");
}

/// A job of one short prompt, for one GPU.
pub fn pinned(name: &str, model: &str, gpu: &str) -> Value {
    let mut job = manifest(name, model, &["Hello"]);
    job["spec"]["placement"] = json!({"gpus": [gpu]});
    job
}

#[track_caller]
pub fn assert_refused(outcome: Result<String, String>, why: &str) {
    assert_mentions(&outcome.expect_err(why), why);
}
