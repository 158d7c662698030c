//! Which files a server is given, and how much of a GPU.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use warmset_core::{Reason, Start};
use warmset_mocks::nvml;
use warmset_test_s3::{Keys, Server};

use super::Pod;
use crate::plugin::serve_command;
use crate::sandbox::Sandbox;
use crate::tasks::{assert_fails, success};

const MIB: u64 = 1 << 20;
const WANTED: [&str; 3] = [
    "model_index.json",
    "unet/config.json",
    "unet/model.safetensors",
];
const UNWANTED: [&str; 3] = ["README.md", "all.safetensors", "unet/model.bin"];

fn write_pipeline(folder: &Path) {
    fs::create_dir_all(folder.join("unet")).unwrap();
    for name in [WANTED, UNWANTED].concat() {
        fs::write(folder.join(name), name).unwrap();
    }
}

/// Its GPU has 1,000 MiB, of which others use 100 and a server 300.
fn pod_with_gpu(mut overrides: Value) -> Pod {
    overrides["env"] = json!({"AWAKE_MIB": "300"});
    Pod::on_gpus(&[100], &overrides)
}

#[test]
fn a_pipeline_comes_with_its_subfolders_from_the_hub_a_bucket_and_a_pvc() {
    let (sandbox, s3) = (Sandbox::new(), Server::start());
    let mut command = serve_command(&sandbox, "cpu");
    command.envs(Keys::READER.environment(&s3.endpoint()));
    let mut pod = Pod::with_command(sandbox, command, &json!({}));
    write_pipeline(&pod.sandbox.path("hub/test/pipeline"));
    write_pipeline(&pod.file("pipeline"));
    for name in [WANTED, UNWANTED].concat() {
        s3.put(&format!("pipeline/{name}"), name.as_bytes());
    }
    let uris = [
        "hf://test/pipeline",
        "s3://data/pipeline",
        "pvc://data/pipeline",
    ];
    for uri in uris {
        pod.work.model = uri.parse().unwrap();
        let report = success(pod.ask(&["a"]));
        let bytes = report.footprint.unwrap().weight_bytes;
        assert_eq!(bytes, WANTED.concat().len() as u64, "{uri}");
    }
    assert_eq!(pod.plugin.residency.len(), 1);
    let starts = pod.starts();
    assert_eq!(
        [&starts[0]["files"], &starts[1]["files"]],
        [&json!(WANTED); 2]
    );
    let first = format!("/proc/{}", starts[0]["pid"]);
    assert!(!Path::new(&first).exists(), "an evicted server lives");

    assert_eq!(pod.ask(&["a"]).start, Some(Start::Warm));
    fs::write(pod.file("pipeline/unet/model.safetensors"), "new").unwrap();
    assert_eq!(pod.ask(&["a"]).start, Some(Start::Cold));

    pod.work.model = "pvc://data/misspelt".parse().unwrap();
    assert_fails(pod.ask(&["a"]), &Reason::ModelNotFound, "no weights");
    assert_eq!(pod.plugin.residency.len(), 1, "it cost the warm model");
}

#[test]
fn every_part_of_a_split_gguf_file_is_fetched_for_a_server() {
    let mut pod = Pod::new(&json!({}));
    crate::split::copy_parts(&pod.sandbox.path("hub/test/split/BF16"));
    let first = warmset_test_models::gguf::PARTS[0];
    pod.work.model = format!("hf://test/split/BF16/{first}").parse().unwrap();
    let report = success(pod.ask(&["a"]));
    let snapshots = format!("cache/v1/test/split+BF16+{first}/snapshots");
    let folder = (pod.sandbox.path(&snapshots)).join(report.model.unwrap().revision);
    assert_eq!(
        crate::sandbox::file_names(&folder.join("BF16")),
        warmset_test_models::gguf::PARTS
    );
}

#[test]
fn a_server_is_told_its_share_and_what_it_holds_is_measured() {
    let mut pod = pod_with_gpu(json!({"footprint": {"from": "Measured"}}));
    pod.work.sizing.context_length = Some(64);
    let report = success(pod.ask(&["a"]));
    assert_eq!(report.footprint.unwrap().weight_bytes, 300 * MIB);
    assert_eq!(pod.plugin.residency[0].bytes, 300 * MIB);
    let start = &pod.starts()[0];
    assert_eq!(start["options"], json!(["-c", "64", "--mib=810"]));
    assert_eq!(start["env"]["CUDA_VISIBLE_DEVICES"], nvml::Gpu::new(1).uuid);
    assert_fails(pod.ask(&["oom"]), &Reason::CudaOutOfMemory, "larger GPU");
}

#[test]
fn too_large_a_model_is_not_fetched_unless_its_gpu_was_chosen_for_offloading() {
    let mut pod = pod_with_gpu(json!({"footprint": {"overheadMiB": 2000}, "canOffload": true}));
    let report = pod.ask(&["a"]);
    assert_fails(
        report.clone(),
        &Reason::InsufficientGpuMemory,
        "overhead 2000 MiB",
    );
    assert_eq!(report.usable_bytes, Some(900 * MIB));
    assert_eq!(pod.sandbox.weight_downloads(), [0; 0]);

    pod.work.runtime.as_mut().unwrap().offloads = true;
    success(pod.ask(&["a"]));
    assert_eq!(
        pod.starts()[0]["options"],
        json!(["--mib=810", "--offload=2"])
    );
}

#[test]
fn a_model_is_not_offloaded_to_a_pod_that_cannot_hold_it() {
    let spec = json!({"footprint": {"overheadMiB": 1 << 30}, "canOffload": true});
    let mut pod = pod_with_gpu(spec);
    pod.work.runtime.as_mut().unwrap().offloads = true;
    let reason = Reason::InsufficientGpuMemory;
    assert_fails(pod.ask(&["a"]), &reason, "raise spec.resources.memory");
    assert_eq!(pod.sandbox.weight_downloads(), [0; 0]);
}

#[test]
fn a_resident_model_says_whether_the_built_in_engine_could_run_it() {
    let mut pod = Pod::new(&json!({}));
    pod.sandbox.publish_mamba();
    for (name, needs_runtime) in [("mamba", true), ("tiny", false)] {
        pod.work.model = format!("hf://test/{name}").parse().unwrap();
        pod.plugin.succeed(pod.work.clone());
        assert_eq!(
            pod.plugin.residency[0].needs_runtime, needs_runtime,
            "{name}"
        );
    }
}
