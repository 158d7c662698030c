//! Jobs that go well.

use serde_json::json;

use super::common::{SMOLLM2, assert_unharmed, endless_job, running};
use crate::harness::{Job, Tenant, assert_mentions, eventually, manifest, repository_file, text};

pub fn hello_succeeds_cold_then_warm_in_the_same_pod(tenant: &Tenant) {
    let kubectl = &tenant.kubectl;
    let hello = repository_file("examples/hello.yaml");
    let run_hello = || {
        kubectl.run(&["apply", "--filename", &hello]);
        kubectl.run(&[
            "wait",
            "--for=condition=Complete",
            "ij/hello",
            "--timeout=10m",
        ]);
        let job = Job::get(kubectl, "hello");
        let pod = kubectl.get(&["pod", job.worker()]);
        kubectl.run(&["delete", "--filename", &hello]);
        (job, pod)
    };

    let (cold, first_pod) = run_hello();
    let (warm, second_pod) = run_hello();

    assert_eq!(cold.attempt()["start"], "Cold");
    assert_eq!(warm.attempt()["start"], "Warm");
    assert_eq!(first_pod["metadata"]["uid"], second_pod["metadata"]["uid"]);
    assert_unharmed(tenant, &warm);
    for job in [cold, warm] {
        // The manifest samples with no seed, so another scenario checks what the model says.
        assert_ne!(job.answer(0), "");
        assert_eq!(
            job.status["requests"],
            json!({"total": 1, "completed": 1, "failed": 0})
        );
        assert_eq!(text(&job.status["model"]["revision"]).len(), 40);
        assert!(job.status["usage"]["completionTokens"].as_u64() > Some(0));
    }
}

pub fn kubectl_shows_a_job_and_its_events(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    tenant.submit(&manifest("shown", &model, &["A private prompt", "Another"]));
    let job = tenant.succeeded("shown");

    let table = tenant.kubectl.run(&["get", "ij"]);
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    let headings = [
        "NAME", "PHASE", "MODEL", "DONE", "FAILED", "TOTAL", "GPU", "REASON", "AGE", "ERROR",
    ];
    assert_eq!(rows[0], headings);
    assert_eq!(
        rows[1][..8],
        [
            "shown",
            "Succeeded",
            &model,
            "2",
            "0",
            "2",
            job.gpu(),
            "Succeeded"
        ]
    );

    let events = eventually(
        "the Events tell of the placement and the end",
        || tenant.kubectl.run(&["events", "--for=inferencejob/shown"]),
        |events| events.contains("Placed") && events.contains("Succeeded"),
    );
    assert_mentions(&events, job.gpu());
    tenant.await_worker(&job);
    let log = tenant.kubectl.run(&["logs", job.worker()]);
    assert!(!(events + &log).contains("private prompt"));

    let manual = tenant.kubectl.run(&["explain", "ij.spec.model.uri"]);
    assert_mentions(&manual, "hf://org/name");
}

pub fn the_real_model_answers_each_prompt_in_order(tenant: &Tenant) {
    let capitals = [("Japan", "Tokyo"), ("Italy", "Rome"), ("France", "Paris")];
    let prompts = capitals.map(|(country, _)| format!("What is the capital of {country}?"));
    let mut job = manifest("capitals", SMOLLM2, &prompts.each_ref().map(String::as_str));
    job["spec"]["parameters"] = json!({"maxTokens": 32, "temperature": 0, "stop": ["."]});
    tenant.submit(&job);

    let job = tenant.succeeded("capitals");
    for (index, (_, capital)) in capitals.into_iter().enumerate() {
        assert_mentions(job.answer(index), capital);
        assert!(!job.answer(index).contains('.'), "{}", job.answer(index));
        assert_eq!(job.status["results"][index]["index"], index);
        assert_eq!(job.status["results"][index]["finishReason"], "stop");
    }
}

pub fn jobs_beyond_the_slots_wait_with_a_reason_and_then_run(tenant: &Tenant) {
    for name in ["busy-1", "busy-2"] {
        tenant.submit(&endless_job(name));
        Job::once(&tenant.kubectl, name, "is placed", |job| {
            job.condition("Placed")["status"] == "True"
        });
    }
    let (model, _) = tenant.publish("tiny");
    tenant.submit(&manifest("third", &model, &["Hello"]));

    let waiting = Job::once(&tenant.kubectl, "third", "waits", |job| {
        job.condition("Placed")["status"] == "False"
    });
    assert!(waiting.is("Pending"));
    assert_mentions(text(&waiting.condition("Placed")["message"]), "2 busy");

    let freed = Job::get(&tenant.kubectl, "busy-1");
    tenant.kubectl.run(&["delete", "ij/busy-1"]);
    assert_eq!(tenant.succeeded("third").gpu(), freed.gpu());
}

pub fn a_second_namespace_gets_its_own_worker(first: &Tenant) {
    let (model, _) = first.publish("tiny");
    let second = first.neighbour();

    let ours = first.run("ours", &model);
    let theirs = second.run("theirs", &model);

    assert_eq!(theirs.attempt()["start"], "Cold");
    assert_eq!(theirs.answer(0), ours.answer(0));
    assert_unharmed(&second, &theirs);
    assert_eq!(first.run("again", &model).worker(), ours.worker());
}

pub fn deleting_a_job_stops_its_work(tenant: &Tenant) {
    tenant.submit(&endless_job("endless"));
    let endless = running(tenant, "endless");
    let state = || tenant.kubectl.get(&["gpu", endless.gpu()])["status"]["state"].take();
    eventually("its GPU is generating", state, |state| {
        state == "Generating"
    });

    tenant.kubectl.run(&["delete", "ij/endless"]);

    eventually("its GPU is idle", state, |state| state == "Idle");
    assert!(tenant.kubectl.list(&["inferencetasks"]).is_empty());
    // A worker runs one task at a time, so it has truly let go of the last one.
    let next = tenant.run("next", SMOLLM2);
    assert_eq!(next.worker(), endless.worker());
    assert_eq!(next.attempt()["start"], "Warm");
}
