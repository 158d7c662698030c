//! How a server is sized for its model and its devices.

use std::fs::{self, File};

use serde_json::{Value, json};
use warmset_core::{Heads, Reason, Start};
use warmset_mocks::nvml;

use super::Pod;
use crate::plugin::serve_command;
use crate::sandbox::{Sandbox, json_lines};
use crate::tasks::{Job, assert_fails, success};

/// Gives the tiny model 128 KiB of KV cache for each token, and a long context.
fn enlarge(pod: &Pod) {
    let config = json!({
        "architectures": ["NewForCausalLM"], "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    });
    fs::write(
        pod.sandbox.path("hub/test/tiny/config.json"),
        config.to_string(),
    )
    .unwrap();
}

fn runtime() -> Value {
    let env = json!({
        "GPUS": "$(gpus)", "FRACTION": "$(memoryFraction)", "KV": "$(cpuKvCacheGiB)",
        "CACHE": "$(compileCache)", "AWAKE_MIB": "500",
    });
    json!({"env": env, "footprint": {"overheadMiB": 100}})
}

#[test]
fn a_server_gets_all_of_its_gpus_and_the_share_that_the_fullest_has_free() {
    let mut pod = Pod::on_gpus(&[100, 400], &runtime());
    enlarge(&pod);
    let footprint = success(pod.ask(&["a"])).footprint.unwrap();
    let (query, key_value) = (32, 8);
    assert_eq!(footprint.heads, Some(Heads { query, key_value }));
    assert_eq!(footprint.kv_bytes_per_token, 128 << 10);
    let env = &pod.starts()[0]["env"];
    let uuids = [1, 2].map(|serial| nvml::Gpu::new(serial).uuid).join(",");
    assert_eq!(env["CUDA_VISIBLE_DEVICES"], uuids);
    assert_eq!([&env["GPUS"], &env["FRACTION"]], ["2", "0.540"]);
    assert_eq!(env.get("KV"), None);
}

#[test]
fn a_model_that_cannot_be_split_or_does_not_fit_is_not_fetched() {
    for (used_mib, reason, words) in [
        (
            &[0, 0, 0][..],
            Reason::InvalidRequest,
            "cannot be split across 3 GPUs",
        ),
        (
            &[0, 900],
            Reason::InsufficientGpuMemory,
            "on each of its 2 GPUs",
        ),
    ] {
        let mut pod = Pod::on_gpus(used_mib, &runtime());
        enlarge(&pod);
        assert_fails(pod.ask(&["a"]), &reason, words);
        assert_eq!(pod.sandbox.weight_downloads(), [0; 0]);
    }
}

#[test]
fn one_server_runs_a_job_with_its_pinned_context_and_the_next_job_too() {
    let mut pod = Pod::on_gpus(&[100], &runtime());
    enlarge(&pod);
    let line = json!({"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}});
    fs::write(pod.file("in.jsonl"), json_lines(&[line])).unwrap();
    let mut job = Job::new("pvc://data");
    job.work = pod.work.clone();
    let prepared = success(pod.plugin.run("prepare", job.prepare()));
    let tokens = prepared.model.unwrap().context_length;
    assert_eq!(tokens, 2560);

    let mut start_with = |context_length| {
        pod.work.sizing.context_length = context_length;
        let report = success(pod.ask(&["a"]));
        (report.start.unwrap(), report.model.unwrap().context_length)
    };
    assert_eq!(start_with(Some(tokens)), (Start::Cold, tokens));
    assert_eq!(start_with(None), (Start::Warm, tokens));
    assert_eq!(start_with(Some(tokens)), (Start::Warm, tokens));
    // A job that began on a smaller GPU keeps its context, and does not pass it on to the next job.
    assert_eq!(start_with(Some(1024)), (Start::Cold, 1024));
    assert_eq!(start_with(None), (Start::Cold, tokens));
    assert_eq!(
        pod.starts()[0]["options"],
        json!(["-c", "2560", "--mib=810"])
    );
}

#[test]
fn cpu_slots_are_combined_and_each_has_a_kv_cache() {
    let sandbox = Sandbox::new();
    let command = serve_command(&sandbox, "cpu,cpu,cpu");
    let mut pod = Pod::with_command(sandbox, command, &runtime());
    success(pod.ask(&["a"]));
    let env = &pod.starts()[0]["env"];
    assert_eq!(
        [&env["GPUS"], &env["KV"], &env["CUDA_VISIBLE_DEVICES"]],
        ["3", "1", ""]
    );
    assert_eq!(env.get("FRACTION"), None);
}

#[test]
fn a_server_whose_host_memory_does_not_fit_is_refused_before_the_download() {
    let mut pod = Pod::new(&json!({"hostMemory": {"baseMiB": 1 << 30}}));
    assert_fails(
        pod.ask(&["a"]),
        &Reason::HostOutOfMemory,
        "the runtime's hostMemory",
    );
    assert_eq!(pod.sandbox.weight_downloads(), [0; 0]);
}

#[test]
fn each_image_has_a_compile_cache_that_is_locked_while_its_server_runs() {
    let mut pod = Pod::new(&runtime());
    success(pod.ask(&["a"]));
    pod.work.runtime.as_mut().unwrap().spec.image = "another".into();
    success(pod.ask(&["a"]));
    let is_locked = |start: &Value| {
        let folder = start["env"]["CACHE"].as_str().unwrap();
        assert!(folder.starts_with(pod.sandbox.path("cache/compiled/").to_str().unwrap()));
        File::open(folder).unwrap().try_lock().is_err()
    };
    assert_eq!(
        pod.starts().iter().map(is_locked).collect::<Vec<_>>(),
        [false, true]
    );
}
