//! Jobs on an external runtime: the chart's own llama.cpp runtime, with the real llama-server.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::batches::files::{PVC, Store, assert_kept, is_answer, job_at};
use super::common::assert_unharmed;
use crate::harness::{
    Job, Node, Pvc, Tenant, assert_mentions, eventually, manifest, repository_file, text,
};

const RUNTIME: &str = "llama-cpp";
const GGUF: &str = "smollm2-135m-Q8_0.gguf";
/// A job's first range. Its answers are short, so that something is soon committed.
const FIRST_REQUESTS: usize = 32;
const REQUESTS: usize = FIRST_REQUESTS + 8;

pub fn llama_server_stays_warm_outlives_a_kill_and_gives_its_gpu_up(tenant: &Tenant) {
    let pvc = Pvc::shared(tenant, PVC);
    pvc.copy(&real_gguf(), GGUF);
    let model = format!("pvc://{PVC}/{GGUF}");
    pvc.write("batch/in.jsonl", &input());
    let store = Store::Pvc(pvc);

    let example = fs::read_to_string(repository_file("examples/runtimes/llama-cpp.yaml")).unwrap();
    let example = example.replace("pvc://models/", &format!("pvc://{PVC}/"));
    tenant.submit(&serde_yaml::from_str(&example).unwrap());
    let cold = tenant.succeeded("llama-cpp");
    assert_eq!(cold.attempt()["start"], "Cold");
    assert_mentions(cold.answer(0), "Paris");
    let (gpu, node) = (cold.gpu(), Node::of(cold.gpu()));
    let first_server = server(&node).expect("the server outlives its job");
    let held = || in_memory(tenant, gpu);
    let resident = eventually("the model is resident", held, |models| !models.is_empty());
    assert_eq!(
        [&resident[0]["uri"], &resident[0]["runtime"]],
        [&model, RUNTIME]
    );
    assert!(resident[0]["bytes"].as_u64().unwrap() > 100 << 20);

    let submit = |mut job: Value, runtime: Option<&str>| {
        job["spec"]["runtime"] = json!(runtime);
        job["spec"]["placement"] = json!({"gpus": [gpu]});
        tenant.submit(&job);
    };
    submit(manifest("warm", &model, &["Hello"]), Some(RUNTIME));
    assert_eq!(tenant.succeeded("warm").attempt()["start"], "Warm");
    assert_eq!(server(&node).as_ref(), Some(&first_server));
    assert_unharmed(tenant, &cold);

    submit(
        job_at(&format!("pvc://{PVC}"), "batch", &model),
        Some(RUNTIME),
    );
    let committed = || store.committed("batch");
    let committed = eventually("a chunk is written", committed, |lines| !lines.is_empty());
    let busy_server = server(&node).unwrap();
    kill_at_work(&node, &busy_server);
    let done = tenant.succeeded("batch");
    let output = store.published("batch", &done, REQUESTS);
    assert!(output.iter().all(is_answer), "{output:#?}");
    assert_kept(&committed, &output);
    assert_crash_is_reported(tenant, &done);
    assert!(server(&node).is_some_and(|pid| pid != busy_server));

    let (tiny, _) = tenant.publish("tiny");
    submit(manifest("built-in", &tiny, &["Hello"]), None);
    assert_eq!(tenant.succeeded("built-in").gpu(), gpu);
    assert_eq!(server(&node), None);
    eventually(
        "only the built-in engine's model is resident",
        held,
        |models| matches!(&models[..], [only] if only["uri"] == tiny && only["runtime"].is_null()),
    );
}

pub fn an_unsupported_model_goes_to_the_default_runtime_and_stays_warm(tenant: &Tenant) {
    // Of the two engines, only llama.cpp splits text as Falcon's tokenizer does.
    let mut bytes = fs::read(real_gguf()).unwrap();
    let find = |text: &[u8], bytes: &[u8]| bytes.windows(text.len()).position(|it| it == text);
    let key = find(b"tokenizer.ggml.pre", &bytes).unwrap();
    let value = key + find(b"smollm", &bytes[key..]).unwrap();
    bytes[value..][..6].copy_from_slice(b"falcon");
    let staged = tempfile::NamedTempFile::new().unwrap();
    fs::write(&staged, bytes).unwrap();
    let pvc = Pvc::shared(tenant, PVC);
    pvc.copy(staged.path(), GGUF);

    let run = |name| {
        let mut job = manifest(name, &format!("pvc://{PVC}/{GGUF}"), &["Hello"]);
        job["spec"]["retryLimit"] = json!(0);
        tenant.submit(&job);
        tenant.succeeded(name)
    };
    let first = run("first");
    assert_eq!(first.status["runtime"]["name"], RUNTIME);
    assert_mentions(text(&first.status["runtime"]["why"]), "falcon");
    assert_eq!(first.status["attempts"][0]["reason"], "RuntimeChosen");
    let gpu = text(&first.status["attempts"][1]["gpus"][0]);
    let resident = || in_memory(tenant, gpu);
    let is_marked = |models: &Vec<Value>| models.iter().any(|it| it["needsRuntime"] == true);
    eventually("a restarted operator would know", resident, is_marked);

    let attempts = run("second").status["attempts"].take();
    assert_eq!(attempts.as_array().unwrap().len(), 1, "{attempts:#}");
    assert_eq!(attempts[0]["start"], "Warm");
}

pub fn a_missing_runtime_and_an_unserved_workload_say_so(tenant: &Tenant) {
    let submit = |name: &str, runtime: &str, workload: &str| {
        let mut job = manifest(name, "hf://my-org/model/model.gguf", &["Hello"]);
        job["spec"].as_object_mut().unwrap().remove("parameters");
        job["spec"]["runtime"] = json!(runtime);
        job["spec"]["workload"] = json!(workload);
        tenant.submit(&job);
    };
    submit("missing", "llama", "LlmInference");
    submit("unserved", RUNTIME, "Embedding");

    let waits = |job: &Job| job.condition("Placed")["reason"] == "RuntimeNotFound";
    let missing = Job::once(&tenant.kubectl, "missing", "waits for its runtime", waits);
    assert!(missing.is("Pending"));
    assert_mentions(text(&missing.condition("Placed")["message"]), RUNTIME);
    let unserved = Job::once(&tenant.kubectl, "unserved", "fails", |job| job.is("Failed"));
    let failure = unserved.condition("Failed");
    assert_eq!(failure["reason"], "WorkloadNotServed");
    assert_mentions(text(&failure["message"]), "LlmInference");
}

pub fn a_bad_choice_of_engine_is_refused_with_its_fix(tenant: &Tenant) {
    for (runtime, gpus, parser, fix) in [
        ("builtin", 2, None, "remove gpusPerWorker"),
        ("builtin", 1, Some("hermes"), "remove model.parsers"),
        (RUNTIME, 1, Some("--help"), "write a parser's name"),
    ] {
        let mut job = manifest("bad", "hf://my-org/model", &["Hello"]);
        job["spec"]["runtime"] = json!(runtime);
        job["spec"]["gpusPerWorker"] = json!(gpus);
        job["spec"]["model"]["parsers"] = json!(parser.map(|name| json!({"tools": name})));
        assert_mentions(&tenant.kubectl.apply(&job).expect_err(fix), fix);
    }
    let mut runtime = tenant.kubectl.get(&["inferenceruntime", RUNTIME]);
    runtime["metadata"] = json!({"name": "builtin"});
    runtime["spec"]["mediaHosts"] = json!(["*.example.com"]);
    let refusal = tenant.kubectl.apply(&runtime).unwrap_err();
    assert_mentions(&refusal, "stands for the built-in engine");
    assert_mentions(&refusal, "no scheme, port or wildcard");
}

fn real_gguf() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("../xtask/llama")
        .join(GGUF)
}

fn input() -> String {
    let lines = (0..REQUESTS).map(|n| {
        let tokens = if n < FIRST_REQUESTS { 1 } else { 12 };
        let body = json!({"prompt": "Once", "max_tokens": tokens, "temperature": 0});
        json!({"custom_id": n.to_string(), "url": "/v1/completions", "body": body}).to_string()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// The id of the node's llama-server process.
fn server(node: &Node) -> Option<String> {
    let find = "grep --no-messages -lx llama-server /proc/[0-9]*/comm | cut -d/ -f3";
    Some(node.run(&["sh", "-c", find])).filter(|pid| !pid.is_empty())
}

/// Between two ranges it has no request to lose, so this waits until it uses the processor.
fn kill_at_work(node: &Node, pid: &str) {
    let kill = r#"ticks() { cut -d' ' -f14 "/proc/$1/stat"; }
        busy=$(($(ticks "$1") + 10))
        while [ "$(ticks "$1")" -lt $busy ]; do sleep 0.02; done
        kill -KILL "$1""#;
    node.run(&["timeout", "3m", "sh", "-c", kill, "sh", pid]);
}

fn assert_crash_is_reported(tenant: &Tenant, job: &Job) {
    let fault = &job.status["runtimeFault"];
    assert_eq!(fault["reason"], "RuntimeCrashed", "{:#}", job.status);
    assert_mentions(text(&fault["message"]), "SIGKILL");
    assert!(fault["log"].is_null(), "a server's log may quote requests");
    let is_lost = |attempt: &&Value| attempt["reason"] == "RuntimeCrashed";
    assert!(!job.begun().iter().any(is_lost), "{:#}", job.status);
    let warning = "--field-selector=type=Warning,reason=RuntimeCrashed";
    let events = || tenant.kubectl.list(&["events", warning]);
    eventually("an Event reports it", events, |events| !events.is_empty());
}

fn in_memory(tenant: &Tenant, gpu: &str) -> Vec<Value> {
    let status = tenant.kubectl.get(&["gpu", gpu])["status"].take();
    let models = status["residentModels"].as_array().into_iter().flatten();
    (models.filter(|model| model["tier"] == "Gpu").cloned()).collect()
}
