//! Adapters, new revisions and blends, on a model that is resident.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};
use warmset_test_models::{SeededAdapter, SeededLlama, Shape};

use super::common::{SMOLLM2, assert_unharmed};
use super::residency::await_tiers;
use crate::harness::{Job, Tenant, assert_mentions, manifest, text};

pub fn a_bad_adapter_blend_or_format_is_refused_with_its_fix(tenant: &Tenant) {
    let adapter = |uri: &str| json!({"model": {"uri": SMOLLM2, "adapter": {"uri": uri}}});
    let blend = |uri: &str, alpha: f64| {
        let blend = json!({"uri": uri, "alpha": alpha});
        json!({"model": {"uri": SMOLLM2, "blend": blend}})
    };
    let format = |format: Value| json!({"parameters": {"responseFormat": format}});
    let mut with_fallback = adapter("hf://org/lora");
    with_fallback["model"]["fallbacks"] = json!([{"uri": "hf://org/small", "quality": 0.5}]);
    let mut embedding = adapter("hf://org/lora");
    embedding["workload"] = "Embedding".into();
    let mut with_stop = format(json!({"type": "json_object"}));
    with_stop["parameters"]["stop"] = json!(["}"]);
    let job = |fields: Value| {
        let mut job = manifest("job", SMOLLM2, &["Hello"]);
        (job["spec"].as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
        job["spec"]["suspend"] = true.into();
        tenant.kubectl.apply(&job)
    };

    for (fields, fix) in [
        (adapter("org/lora"), "write the adapter as hf://org/name"),
        (adapter(SMOLLM2), "name the base that it was trained on"),
        (adapter("pvc://a/adapter_model.safetensors"), "not a file"),
        (with_fallback, "remove uri from each fallback"),
        (embedding, "merge this one into the model"),
        (blend("hf://org/other", 25.0), "alpha between 0"),
        (blend(SMOLLM2, 0.5), "another model or revision"),
        (json!({"workload": "Embedding"}), "has none: remove them"),
        (format(json!({"type": "json_schema"})), "needs a schema"),
        (
            format(json!({"type": "json_object", "json_schema": {"schema": {}}})),
            "set responseFormat.type to json_schema",
        ),
        (with_stop, "remove stop"),
    ] {
        assert_mentions(&job(fields).expect_err(fix), fix);
    }

    // The API server has no schema for a user's schema, and must still keep it and guard it.
    let schema = |only| json!({"type": "json_schema", "json_schema": {"schema": {"const": only}}});
    job(format(schema(1))).unwrap();
    let stored = tenant.kubectl.get(&["ij/job"]);
    assert_eq!(stored["spec"]["parameters"]["responseFormat"], schema(1));
    let changed = job(format(schema(2))).unwrap_err();
    assert_mentions(&changed, "parameters cannot change");
}

pub fn five_adapters_cause_one_base_load_and_a_bad_one_harms_none(tenant: &Tenant) {
    let (base, _) = tenant.publish("base");
    let with_lora = |name: &str, adapter: SeededAdapter| {
        let (uri, folder) = tenant.repository(name);
        adapter.write(&folder).unwrap();
        json!({"uri": base, "adapter": {"uri": uri}})
    };
    let models = [1, 2, 3, 4, 5].map(|seed| {
        let adapter = SeededAdapter::new(Shape::TINY).seed(seed);
        with_lora(&format!("lora-{seed}"), adapter)
    });
    let jobs = models.each_ref().map(|model| succeeds(tenant, model));
    let starts = jobs.each_ref().map(|job| text(&job.attempt()["start"]));
    assert_eq!(starts, ["Cold", "Warm", "Warm", "Warm", "Warm"]);

    let mut narrow = Shape::TINY;
    narrow.hidden = 64;
    let misfit = with_lora("misfit", SeededAdapter::new(narrow));
    assert_fails(tenant, &misfit, "InvalidAdapter");

    let plain = succeeds(tenant, &json!({"uri": base}));
    let again = succeeds(tenant, &models[0]);
    assert_eq!(again.answer(0), jobs[0].answer(0));
    assert_eq!(again.attempt()["start"], "Warm");
    let all = || jobs.iter().chain([&plain]);
    assert!(all().all(|job| job.worker() == again.worker()));
    let answers: HashSet<_> = all().map(|job| job.answer(0)).collect();
    let adapters = all().map(|job| &job.status["model"]["adapterRevision"]);
    assert_eq!(
        [answers.len(), adapters.collect::<HashSet<_>>().len()],
        [6; 2]
    );
    await_tiers(tenant, again.gpu(), &["base Gpu"]);
    assert_unharmed(tenant, &again);
}

pub fn a_new_revision_is_written_over_the_old_and_a_bad_one_is_not(tenant: &Tenant) {
    let [v1, v2, v3] = [1, 2, 3].map(|seed| {
        let (uri, folder) = tenant.repository(&format!("model@v{seed}"));
        SeededLlama::tiny().seed(seed).write(&folder).unwrap();
        (json!({"uri": uri}), folder)
    });
    let old = succeeds(tenant, &v1.0);
    let new = succeeds(tenant, &v2.0);
    assert_eq!(new.attempt()["inPlace"], true, "{:#}", new.status);
    assert_ne!(new.answer(0), old.answer(0));
    let revision = |job: &Job| job.status["model"]["revision"].clone();
    assert_ne!(revision(&new), revision(&old));
    await_tiers(tenant, new.gpu(), &["model@v2 Gpu", "model@v1 Disk"]);

    // Its config promises a layer that its weights lack.
    let config = fs::read(v3.1.join("config.json")).unwrap();
    let mut shallow = Shape::TINY;
    shallow.layers = 1;
    SeededLlama::new(shallow).write(&v3.1).unwrap();
    fs::write(v3.1.join("config.json"), config).unwrap();
    assert_fails(tenant, &v3.0, "CorruptModel");
    let spared = succeeds(tenant, &v2.0);
    assert_eq!(spared.attempt()["start"], "Warm");
    assert_eq!(spared.answer(0), new.answer(0));

    let all_of_v1 = json!({"uri": v1.0["uri"], "alpha": 1});
    let blended = succeeds(tenant, &json!({"uri": v2.0["uri"], "blend": all_of_v1}));
    assert_eq!(blended.answer(0), old.answer(0));
    assert_eq!(blended.status["model"]["blendRevision"], revision(&old));
    for job in [&new, &spared, &blended] {
        assert_eq!(job.worker(), old.worker());
    }
    assert_unharmed(tenant, &old);
}

/// Submits a job that may go to any GPU, and returns its name.
fn submit(tenant: &Tenant, model: &Value) -> String {
    let name = format!("job-{}", tenant.kubectl.list(&["inferencejobs"]).len());
    let mut job = manifest(&name, "", &["Hello"]);
    job["spec"]["model"] = model.clone();
    job["spec"]["parameters"]["maxTokens"] = 24.into();
    tenant.submit(&job);
    name
}

#[track_caller]
fn succeeds(tenant: &Tenant, model: &Value) -> Job {
    tenant.succeeded(&submit(tenant, model))
}

#[track_caller]
fn assert_fails(tenant: &Tenant, model: &Value, reason: &str) {
    let name = submit(tenant, model);
    let job = Job::once(&tenant.kubectl, &name, "fails", |job| job.is("Failed"));
    assert_eq!(job.attempt()["reason"], reason, "{:#}", job.status);
}
