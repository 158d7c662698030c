//! A user's mistakes: each is named, and none harms the worker.

use std::fs;

use serde_json::{Value, json};

use super::common::{SMOLLM2, assert_unharmed, pinned};
use super::residency::run_on;
use crate::harness::{Job, Tenant, assert_mentions, eventually, manifest, text};

pub fn a_bad_spec_is_refused_with_its_fix(tenant: &Tenant) {
    let mistakes = [
        (
            "/model/uri",
            json!("org/name"),
            "write the model as hf://org/name",
        ),
        (
            "/model/uri",
            json!("hf://org/../name"),
            "write the model as hf://org/name",
        ),
        (
            "/model/uri",
            json!("hf://org/name@"),
            "after @ write a branch, tag or commit",
        ),
        ("/input/prompts", json!([]), "list at least one prompt"),
        (
            "/input/prompts",
            json!(["Hello", ""]),
            "remove it, or give it text",
        ),
        (
            "/input/prompts",
            json!(vec!["Hello"; 501]),
            "put them in a file, and name it in input.uri",
        ),
        (
            "/parameters",
            json!({"maxTokens": 0}),
            "set maxTokens between 1 and",
        ),
        (
            "/parameters",
            json!({"temperature": -1}),
            "set temperature between 0 and 2",
        ),
        (
            "/parameters",
            json!({"topP": 1.5}),
            "set topP above 0 and at most 1",
        ),
        ("/parameters", json!({"stop": [""]}), "stop strings of 1 to"),
        (
            "/parameters",
            json!({"max_tokens": 8}),
            r#"unknown field "spec.parameters.max_tokens""#,
        ),
    ];
    for (field, value, fix) in mistakes {
        let mut job = manifest("bad", SMOLLM2, &["Hello"]);
        *job["spec"].pointer_mut(field).unwrap() = value;
        assert_mentions(&tenant.kubectl.apply(&job).expect_err(fix), fix);
    }
    assert!(tenant.kubectl.list(&["inferencejobs"]).is_empty());

    let (model, _) = tenant.publish("tiny");
    tenant.run("fixed", &model);
    let changed = tenant
        .kubectl
        .apply(&manifest("fixed", &model, &["Goodbye"]));
    assert_mentions(&changed.unwrap_err(), "delete the job, or use a new name");
}

pub fn each_mistake_is_named_and_leaves_the_worker_fit_for_the_next_job(tenant: &Tenant) {
    let (good, _) = tenant.publish("tiny");
    let job = |name, model: &str| pinned(name, model, tenant.first_gpu());

    let misspelt = job("misspelt", &good.replace("tiny", "tinny"));
    let mut mamba = job("mamba", &unsupported_model(tenant));
    mamba["spec"]["runtime"] = json!("builtin");
    let cut_off = job("cut-off", &cut_off_model(tenant));
    let mut too_long = job("too-long", &good);
    too_long["spec"]["input"]["prompts"] = json!(["word ".repeat(1000)]);
    let context_length = "512";

    for (doomed, reason, cause) in [
        (misspelt, "ModelNotFound", "tinny"),
        (mamba, "UnsupportedModel", "MambaForCausalLM"),
        (cut_off, "CorruptModel", "model.safetensors"),
        (too_long, "PromptTooLong", context_length),
    ] {
        let failed = assert_fails(tenant, &doomed, reason, cause);
        assert_eq!(
            run_on(tenant, failed.gpu(), &good).worker(),
            failed.worker()
        );
        assert_unharmed(tenant, &failed);
    }
}

fn unsupported_model(tenant: &Tenant) -> String {
    let (model, folder) = tenant.publish("mamba");
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["model_type"] = json!("mamba");
    config["architectures"] = json!(["MambaForCausalLM"]);
    fs::write(path, config.to_string()).unwrap();
    model
}

fn cut_off_model(tenant: &Tenant) -> String {
    let (model, folder) = tenant.publish("cut-off");
    let path = folder.join("model.safetensors");
    let weights = fs::read(&path).unwrap();
    fs::write(path, &weights[..weights.len() / 2]).unwrap();
    model
}

/// The job fails at its first attempt, and its status, `kubectl get` and an Event say why.
#[track_caller]
fn assert_fails(tenant: &Tenant, doomed: &Value, reason: &str, cause: &str) -> Job {
    let (kubectl, name) = (&tenant.kubectl, text(&doomed["metadata"]["name"]));
    tenant.submit(doomed);
    let job = Job::once(kubectl, name, "fails", |job| job.is("Failed"));

    let failed = job.condition("Failed");
    assert_eq!(failed["reason"], reason, "{failed:#}");
    assert_mentions(text(&failed["message"]), cause);
    assert_mentions(&kubectl.run(&["get", "ij", name]), reason);
    let of_job = format!("--for=inferencejob/{name}");
    let warnings = || kubectl.run(&["events", "--types=Warning", &of_job]);
    eventually("a warning gives the reason", warnings, |it| {
        it.contains(reason)
    });
    job
}
