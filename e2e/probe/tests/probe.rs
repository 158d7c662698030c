//! The CPU back end against transformers, and the CUDA back end against both, through the double.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Output};

use warmset_doubles::cuda;
use warmset_test_models::SeededLlama;

fn probe(arguments: &[&str], settings: &[(&str, &str)]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_warmset-probe"))
        .args(arguments)
        .env("LD_LIBRARY_PATH", warmset_doubles::library_dir())
        .env_remove(cuda::VISIBLE_DEVICES)
        .envs(settings.iter().copied())
        .output()
        .unwrap()
}

fn succeeds(arguments: &[&str], settings: &[(&str, &str)]) -> String {
    let output = probe(arguments, settings);
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        output.status.success(),
        "{}\n{stdout}{stderr}",
        output.status
    );
    stdout
}

fn fails_with(cause: &str, arguments: &[&str], settings: &[(&str, &str)]) {
    let output = probe(arguments, settings);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains(cause), "{stderr}");
}

fn kernels_in(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.split(".entry ")
        .skip(1)
        .filter_map(|entry| entry.split('(').next())
}

/// Checks the answers on an emulated GPU, and that getting them ran each kernel of `ptx`.
fn agrees_using_all_of(ptx: &str, settings: &[(&str, &str)]) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let settings = [
        settings,
        &[(cuda::LAUNCH_LOG, log.path().to_str().unwrap())],
    ]
    .concat();
    succeeds(&["agree", "--gpu=0"], &settings);
    let log = fs::read_to_string(log.path()).unwrap();
    let launched: BTreeSet<&str> = log.lines().collect();
    let unused: Vec<_> = kernels_in(ptx)
        .filter(|kernel| !launched.contains(kernel))
        .collect();
    assert!(
        kernels_in(ptx).count() > 0 && unused.is_empty(),
        "never launched: {unused:?}"
    );
}

const PLAIN: &str = include_str!("../../../worker/engine/kernels/ptx/plain.ptx");
const TENSOR: &str = include_str!("../../../worker/engine/kernels/ptx/tensor.ptx");

#[test]
fn the_cpu_agrees_with_transformers() {
    assert!(succeeds(&["agree", "--large"], &[]).contains("large-bf16"));
}

#[test]
fn the_tensor_kernels_agree_in_both_thread_orders() {
    for reversed in ["0", "1"] {
        agrees_using_all_of(TENSOR, &[(cuda::REVERSED, reversed)]);
    }
}

#[test]
fn the_plain_kernels_agree_in_both_thread_orders() {
    for reversed in ["0", "1"] {
        agrees_using_all_of(
            PLAIN,
            &[(cuda::CAPABILITY, "7"), (cuda::REVERSED, reversed)],
        );
    }
}

const SMALL_GPU: &[(&str, &str)] = &[(cuda::MEMORY_BYTES, "100000000")];

fn tiny_model() -> tempfile::TempDir {
    let model = tempfile::tempdir().unwrap();
    SeededLlama::tiny().write(model.path()).unwrap();
    model
}

#[test]
fn a_model_survives_resting_parking_and_running_out_of_memory() {
    let folder = tiny_model();
    let model = folder.path().to_str().unwrap();
    succeeds(&["memory", model], SMALL_GPU);
    let report = succeeds(&["oom", model], SMALL_GPU);
    assert!(
        report.contains("CUDA_ERROR_OUT_OF_MEMORY while allocating"),
        "{report}"
    );
}

#[test]
fn a_footprint_is_held_to_the_measured_one() {
    let folder = tiny_model();
    let verdict = folder.path().join("verdict.json");
    let [model, path] = [folder.path(), &verdict].map(|path| path.to_str().unwrap());
    let claim = |need_mib: u64| {
        let claimed = serde_json::json!({
            "contextLength": 512,
            "kvCacheTokens": 512,
            "footprint": {"weightBytes": 1},
            "gpu": {"needBytes": need_mib << 20},
        });
        fs::write(&verdict, claimed.to_string()).unwrap();
    };
    claim(10);
    succeeds(&["footprint", model, path], SMALL_GPU);
    claim(5);
    fails_with("not 100% to 135%", &["footprint", model, path], SMALL_GPU);
}

#[test]
fn an_illegal_address_is_reported_as_a_lost_context() {
    fails_with(
        "the CUDA context is lost",
        &["agree", "--gpu=0"],
        &[(cuda::FAULT_AT_LAUNCH, "5")],
    );
}

#[test]
fn a_gpu_that_is_absent_or_too_old_is_refused() {
    fails_with("there is no GPU 1", &["agree", "--gpu=1"], &[]);
    fails_with(
        "shows no GPU",
        &["uuids"],
        &[(cuda::VISIBLE_DEVICES, "void")],
    );
    fails_with("too old", &["agree", "--gpu=0"], &[(cuda::CAPABILITY, "5")]);
}

#[test]
fn uuids_are_written_as_nvml_writes_them() {
    let uuids = [
        "GPU-00ff1122-3344-5566-7788-99aabbccddee",
        "GPU-80000000-0000-0000-0000-000000000001",
    ];
    let listed = succeeds(&["uuids"], &[(cuda::VISIBLE_DEVICES, &uuids.join(","))]);
    assert_eq!(listed.lines().collect::<Vec<_>>(), uuids);
}
