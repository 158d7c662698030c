//! Workers that hold several GPUs. Their server answers with the GPUs that it was given.

use serde_json::{Value, json};
use warmset_mocks::nvml::{Event, Repair};
use warmset_test_models::{SeededLlama, Shape};

use super::allocation::gpus;
use super::batches::files::{PVC, Store, assert_kept, job_at};
use super::gpu_jobs::{Jobs, assert_attempts};
use crate::harness::{
    Gpu, Pvc, Tenant, assert_mentions, define_test_runtime, eventually, manifest, text,
};

/// A job's first range.
const FIRST_REQUESTS: usize = 32;
const REQUESTS: usize = 2 * FIRST_REQUESTS;

pub fn four_of_eight_gpus_go_to_one_worker_and_an_xid_on_one_moves_its_job(tenant: &Tenant) {
    let (gpus, singles) = (Gpu::eight(), Jobs::of(tenant));
    let (linked, broken) = (&gpus[4..], &gpus[6]);
    broken.once("has its peers", |it| it["nvlinkPeers"] == json!([4, 5, 7]));
    let _runtime = define_test_runtime(&tenant.kubectl.namespace);
    let pvc = Pvc::shared(tenant, PVC);
    pvc.write("wide/in.jsonl", &input(broken));
    let (store, model) = (Store::Pvc(pvc), publish(tenant));
    let held = [("a", &gpus[0]), ("b", &gpus[1])].map(|(name, gpu)| singles.hold(name, &[gpu]));

    submit(
        tenant,
        job_at(&format!("pvc://{PVC}"), "wide", &model),
        4,
        &gpus,
    );
    let committed = || store.committed("wide");
    let committed = eventually("the first range is written", committed, |lines| {
        lines.len() == FIRST_REQUESTS
    });
    let holder = |gpu: &Gpu| tenant.kubectl.get(&["gpu", &gpu.name])["spec"]["holder"].take();
    for gpu in linked {
        let status = gpu.becomes("Generating");
        assert_eq!(status["activeModel"], model);
        assert_eq!(holder(gpu), holder(broken));
    }
    assert!(gpus[2..4].iter().all(|gpu| holder(gpu).is_null()));

    // With this, the GPU fails each probe.
    broken.describe(|card| card.repair = Repair::RemapPending);
    broken.send(Event::Xid(74));
    let job = tenant.succeeded("wide");
    let attempts = job.begun();
    let struck = attempts.iter().find(|it| it["reason"] != "Succeeded");
    let (struck, moved) = (struck.expect("an attempt failed"), attempts.last().unwrap());
    assert_eq!(struck["gpus"], names(linked));
    assert_eq!(struck["reason"], "GpuUnhealthy");
    assert_mentions(
        text(&struck["message"]),
        &format!("GPU {} is unhealthy", broken.name),
    );
    let mut new = gpus[2..].to_vec();
    new.retain(|gpu| moved["gpus"].as_array().unwrap().contains(&json!(gpu.name)));
    assert_eq!(new.len(), 4, "{moved:#}");
    for gpu in &gpus {
        assert_eq!(
            gpu.status()["state"] == "Unhealthy",
            gpu.name == broken.name
        );
    }

    let output = store.published("wide", &job, REQUESTS);
    assert_kept(&committed, &output);
    for (n, line) in output.iter().enumerate() {
        let gpus = if n < FIRST_REQUESTS { linked } else { &new };
        assert_eq!(line["response"]["body"]["choices"][0]["text"], answer(gpus));
    }
    drop(held);
    for (name, gpu) in [("a", &gpus[0]), ("b", &gpus[1])] {
        assert_attempts(&tenant.succeeded(name), &[(gpu, "Succeeded")]);
    }
}

/// It runs beside NVIDIA's device plugin, and beside its DRA driver.
pub fn a_worker_gets_two_gpus_and_is_still_warm_after_our_plugin_restarts(tenant: &Tenant) {
    let (all, model) = (gpus(tenant), publish(tenant));
    let pair = &all[all.len() - 2..];
    let _runtime = define_test_runtime(&tenant.kubectl.namespace);
    let run = |name| {
        submit(tenant, manifest(name, &model, &["Hello"]), 2, pair);
        let job = tenant.succeeded(name);
        assert_eq!(job.attempt()["gpus"], names(pair));
        assert_eq!(job.answer(0), answer(pair));
        job
    };
    let cold = run("cold");
    let (node, container) = tenant.container(&cold);
    let mut visible = all.clone();
    visible.retain(|gpu| node.has_path(&container, &gpu.device_node()));
    assert_eq!(names(&visible), names(pair));
    for gpu in pair {
        gpu.once("lists the worker and its model", |it| {
            let first = &it["residentModels"][0];
            it["allocatedTo"]["pod"] == cold.worker()
                && first["uri"] == model
                && first["tier"] == "Gpu"
        });
    }

    drop(node.stop_plugin());
    let warm = run("warm");
    assert_eq!(
        (warm.worker(), text(&warm.attempt()["start"])),
        (cold.worker(), "Warm")
    );
}

/// Publishes a model whose heads divide among two or four GPUs.
fn publish(tenant: &Tenant) -> String {
    let (model, folder) = tenant.repository("wide");
    let shape = Shape {
        heads: 4,
        ..Shape::TINY
    };
    SeededLlama::new(shape).write(&folder).unwrap();
    model
}

/// The job runs on the runtime that has its namespace's name.
fn submit(tenant: &Tenant, mut job: Value, width: usize, among: &[Gpu]) {
    job["spec"]["runtime"] = json!(tenant.kubectl.namespace);
    job["spec"]["gpusPerWorker"] = json!(width);
    job["spec"]["placement"] = json!({"gpus": names(among)});
    tenant.submit(&job);
}

/// A server that has this GPU answers only the first range.
fn input(gpu: &Gpu) -> String {
    let lines = (0..REQUESTS).map(|n| {
        let body = json!({"prompt": if n < FIRST_REQUESTS { "Once" } else { gpu.uuid() }});
        json!({"custom_id": n.to_string(), "url": "/v1/completions", "body": body}).to_string()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// What a server on these GPUs answers.
fn answer(gpus: &[Gpu]) -> String {
    let uuids: Vec<_> = gpus.iter().map(Gpu::uuid).collect();
    format!("{} {}", gpus.len(), uuids.join(","))
}

fn names(gpus: &[Gpu]) -> Value {
    gpus.iter().map(|gpu| gpu.name.as_str()).collect()
}
