//! Which models are admitted to a GPU, and where a model may come from.

use std::fs;

use serde_json::json;
use warmset_test_models::{SeededLlama, Shape};
use warmset_test_s3::Keys;

use super::common::assert_unharmed;
use super::residency::{CACHES, await_tiers, run_on};
use crate::harness::{Job, Node, Pvc, S3, Tenant, assert_mentions, manifest, text};

pub fn a_model_that_fits_no_gpu_waits_with_its_arithmetic_and_harms_nobody(tenant: &Tenant) {
    let gpu = tenant.first_gpu();
    let (tiny, _) = tenant.publish("tiny");
    let first = run_on(tenant, gpu, &tiny);

    // Its weights are small, and its KV cache takes 64 KiB a token.
    let shape = Shape {
        layers: 16,
        hidden: 64,
        heads: 16,
        kv_heads: 16,
        context: 1 << 21,
        ..Shape::TINY
    };
    let (model, folder) = tenant.publish("large");
    SeededLlama::new(shape).write(&folder).unwrap();
    let mut large = manifest("large", &model, &["Hello"]);
    large["spec"]["model"]["contextLength"] = shape.context.into();
    large["spec"]["placement"] = json!({"gpus": [gpu]});
    tenant.submit(&large);
    let waits = |job: &Job| {
        let placed = job.condition("Placed");
        let message = placed["message"].as_str().unwrap_or_default();
        placed["reason"] == "InsufficientGpuMemory" && message.contains("the largest has")
    };
    let large = Job::once(&tenant.kubectl, "large", "fits no GPU", waits);
    assert!(large.is("Pending"));
    let message = text(&large.condition("Placed")["message"]);
    assert_mentions(message, "KV cache 147456 MiB for 2097152 tokens");
    assert_eq!(large.status["model"]["footprint"]["kvBytesPerToken"], 65536);

    let next = run_on(tenant, gpu, &tiny);
    assert_eq!(next.attempt()["start"], "Warm");
    assert_eq!(next.worker(), first.worker());
    assert_unharmed(tenant, &next);
    await_tiers(tenant, gpu, &["tiny Gpu"]);
    let fetched = format!(
        "ls {CACHES}/{0}.*/v1/{0}/large/snapshots/*",
        tenant.kubectl.namespace
    );
    assert_eq!(Node::of(gpu).run(&["sh", "-c", &fetched]), "config.json");
    Job::once(&tenant.kubectl, "large", "still waits", waits);
}

pub fn a_model_is_loaded_from_a_bucket_and_from_a_pvc(tenant: &Tenant) {
    let (s3, pvc) = (S3::start(), Pvc::shared(tenant, "models"));
    s3.grant(tenant, "keys", Keys::READER);
    let (_, folder) = tenant.publish("tiny");
    for file in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
        let path = format!("tiny/{}", file.file_name().display());
        s3.server.put(&path, fs::read(file.path()).unwrap());
    }
    pvc.copy(&folder, "tiny");

    let gpu = tenant.first_gpu();
    let [from_bucket, from_pvc] = ["s3://data/tiny", "pvc://models/tiny"].map(|uri| {
        let name = &uri[..2];
        let mut job = manifest(name, uri, &["Hello"]);
        job["spec"]["secretName"] = "keys".into();
        job["spec"]["placement"] = json!({"gpus": [gpu]});
        tenant.submit(&job);
        tenant.succeeded(name)
    });
    assert_eq!(from_bucket.answer(0), from_pvc.answer(0));

    let pods = ["delete", "pods", "--all"];
    tenant.kubectl.run(&pods);
    await_tiers(tenant, gpu, &["tiny Disk"]);
}
