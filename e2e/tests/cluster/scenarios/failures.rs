//! A user's mistakes: each is named, and none harms the worker.

use std::fs::{self, File};

use serde_json::{Value, json};

use super::{SMOLLM2, assert_unharmed};
use crate::harness::{
    Job, Tenant, assert_mentions, close_all_gpus_but, eventually, manifest, text,
};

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

pub fn a_misspelt_model_is_not_found(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let job = manifest("doomed", &model.replace("tiny", "tinny"), &["Hello"]);
    assert_fails(tenant, &job, "ModelNotFound", "tinny");
}

pub fn an_unsupported_architecture_is_named(tenant: &Tenant) {
    let (model, folder) = tenant.publish("mamba");
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["model_type"] = json!("mamba");
    config["architectures"] = json!(["MambaForCausalLM"]);
    fs::write(path, config.to_string()).unwrap();

    let job = manifest("doomed", &model, &["Hello"]);
    assert_fails(tenant, &job, "UnsupportedModel", "MambaForCausalLM");
}

pub fn a_cut_off_weights_file_is_named(tenant: &Tenant) {
    let (model, folder) = tenant.publish("cut-off");
    let weights = File::options()
        .write(true)
        .open(folder.join("model.safetensors"))
        .unwrap();
    weights
        .set_len(weights.metadata().unwrap().len() / 2)
        .unwrap();

    let job = manifest("doomed", &model, &["Hello"]);
    assert_fails(tenant, &job, "CorruptModel", "model.safetensors");
}

pub fn an_over_long_prompt_is_too_long(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let job = manifest("doomed", &model, &[&"word ".repeat(1000)]);
    let context_length = "512";
    assert_fails(tenant, &job, "PromptTooLong", context_length);
}

/// The job fails at its first attempt, says why, and leaves its worker fit for the next job.
#[track_caller]
fn assert_fails(tenant: &Tenant, doomed: &Value, reason: &str, cause: &str) {
    tenant.submit(doomed);
    let job = Job::once(&tenant.kubectl, "doomed", "fails", |job| job.is("Failed"));

    let failed = job.condition("Failed");
    assert_eq!(failed["reason"], reason, "{failed:#}");
    assert_mentions(text(&failed["message"]), cause);
    assert_mentions(&tenant.kubectl.run(&["get", "ij"]), reason);
    eventually(
        "a warning gives the reason",
        || {
            tenant
                .kubectl
                .run(&["events", "--types=Warning", "--for=inferencejob/doomed"])
        },
        |warnings| warnings.contains(reason),
    );

    let _others_closed = close_all_gpus_but(job.gpu());
    let (sound, _) = tenant.publish("sound");
    assert_eq!(tenant.run("next", &sound).worker(), job.worker());
    assert_unharmed(tenant, &job);
}
