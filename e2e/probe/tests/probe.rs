//! The CPU back end against transformers, and the CUDA back end against both, through the mock.

use std::collections::BTreeSet;
use std::process::{Command, Output};
use std::{env, fs, thread};

use warmset_mocks::cuda;
use warmset_test_models::SeededLlama;

/// The setting that lets the engine use the mock of cuBLASLt.
const CUBLAS: (&str, &str) = (DISABLE, "");
const DISABLE: &str = "WARMSET_CUDA_DISABLE";

fn probe(arguments: &[&str], settings: &[(&str, &str)]) -> Output {
    let libraries = [warmset_mocks::library_dir(), warmset_mocks::cublas_dir()];
    Command::new(env!("CARGO_BIN_EXE_warmset-probe"))
        .args(arguments)
        .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
        .env(DISABLE, "cublaslt")
        .env_remove(cuda::VISIBLE_DEVICES)
        .envs(settings.iter().copied())
        .output()
        .unwrap()
}

fn texts(output: Output) -> [String; 2] {
    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
}

fn succeeds(arguments: &[&str], settings: &[(&str, &str)]) -> String {
    let output = probe(arguments, settings);
    let (status, [stdout, stderr]) = (output.status, texts(output));
    assert!(status.success(), "{status}\n{stdout}{stderr}");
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

/// The lines of [`cuda::LAUNCH_LOG`] after a run that succeeds.
fn launches(arguments: &[&str], settings: &[(&str, &str)]) -> Vec<String> {
    let log = tempfile::NamedTempFile::new().unwrap();
    let path = log.path().to_str().unwrap();
    succeeds(arguments, &[settings, &[(cuda::LAUNCH_LOG, path)]].concat());
    let log = fs::read_to_string(log.path()).unwrap();
    log.lines().map(String::from).collect()
}

fn count(launches: &[String], start: &str) -> usize {
    launches
        .iter()
        .filter(|name| name.starts_with(start))
        .count()
}

const PLAIN: &str = include_str!("../../../worker/engine/kernels/ptx/plain.ptx");
const TENSOR: &str = include_str!("../../../worker/engine/kernels/ptx/tensor.ptx");

const AGREE: &[&str] = &["agree", "--gpu=0"];
const QUANTIZED: &[&str] = &["quantized"];
const BEFORE_AMPERE: (&str, &str) = (cuda::CAPABILITY, "7");
/// With it, small matrices are dequantised in several slices.
const ONE_MULTIPROCESSOR: (&str, &str) = (cuda::MULTIPROCESSORS, "1");

#[test]
fn the_cpu_agrees_with_transformers() {
    assert!(succeeds(&["agree", "--large"], &[]).contains("large-bf16"));
}

/// The kernels that ran while the answers were checked, for one model on tensor cores and another
/// without them, and likewise for some families.
fn agreeing_kernels(
    reversed: &str,
    [tensor, plain]: [&str; 2],
    [tensor_families, plain_families]: [&str; 2],
) -> BTreeSet<String> {
    let folder = tiny_model();
    let agree = |model| vec!["agree", "--gpu=0", model];
    let processors = vec![
        "logits-processors",
        "--gpu=0",
        folder.path().to_str().unwrap(),
    ];
    let families = |names| {
        ["families", "--gpu=0"]
            .into_iter()
            .chain(str::split(names, ' '))
    };
    let runs = [
        (families(tensor_families).collect(), vec![]),
        (
            families(plain_families).collect(),
            vec![BEFORE_AMPERE, CUBLAS],
        ),
        (agree(tensor), vec![]),
        (agree(plain), vec![BEFORE_AMPERE, CUBLAS]),
        (agree("odd-sizes"), vec![CUBLAS]),
        (QUANTIZED.into(), vec![ONE_MULTIPROCESSOR]),
        (
            QUANTIZED.into(),
            vec![ONE_MULTIPROCESSOR, BEFORE_AMPERE, CUBLAS],
        ),
        (processors, vec![CUBLAS]),
    ];
    let run = |(arguments, mut settings): (Vec<_>, Vec<_>)| {
        settings.push((cuda::REVERSED, reversed));
        launches(&arguments, &settings)
    };
    runs.into_iter().flat_map(run).collect()
}

/// What is left of a kernel's name without its precision or its heads' width.
fn template_of(kernel: &str) -> &str {
    let variants = ["_bf16", "_f16", "_f32", "_32", "_64", "_96", "_128", "_256"].into_iter();
    let mut stems = variants.filter_map(|variant| kernel.strip_suffix(variant));
    stems.next().unwrap_or(kernel)
}

#[test]
fn every_kernel_agrees_and_each_template_does_in_both_thread_orders() {
    let orders = thread::scope(|scope| {
        let reversed = scope.spawn(|| {
            let families = [
                "qwen3:f16 phi3:f16 qwen2:bf16 xlm-roberta:f32",
                "gemma3-vision:f16 bert:q8_0",
            ];
            agreeing_kernels("1", ["sharded", "tied"], families)
        });
        let families = [
            "mistral:f16 gemma3:f16 qwen2:q8_0 bert:f32",
            "qwen2:f32 bert:f16",
        ];
        let forward = agreeing_kernels("0", ["tied", "sharded"], families);
        [forward, reversed.join().unwrap()]
    });
    assert!(kernels_in(PLAIN).count() > 0 && kernels_in(TENSOR).count() > 0);
    for kernel in kernels_in(PLAIN)
        .chain(kernels_in(TENSOR))
        .chain(["cublasLt"])
    {
        let is_alike = |other: &String| template_of(other) == template_of(kernel);
        assert!(
            orders.iter().any(|launched| launched.contains(kernel)),
            "{kernel} never ran"
        );
        let in_both = orders.iter().all(|launched| launched.iter().any(is_alike));
        assert!(in_both, "{kernel} ran in one order only");
    }
}

#[test]
fn adapters_and_new_weights_agree_with_the_cpu_with_cublaslt_and_without() {
    assert!(count(&launches(&["weights"], &[]), "matmul_thin") > 0);
    assert!(count(&launches(&["weights"], &[CUBLAS]), "cublasLt") > 0);
}

#[test]
fn a_cublaslt_without_bf16_is_not_taken_for_broken() {
    let folder = tiny_model();
    let paths = ["paths", folder.path().to_str().unwrap()];
    let [stdout, stderr] = texts(probe(&paths, &[BEFORE_AMPERE, CUBLAS]));
    assert!(stderr.contains("no way to multiply BF16"), "{stderr}");
    assert!(stdout.contains("cublaslt is on"), "{stdout}");
}

#[test]
fn plain_kernels_are_a_whole_engine() {
    let none = (DISABLE, "Graphs, cublaslt,tensor-products,tensor-attention");
    let launched = launches(QUANTIZED, &[none]);
    let is_plain = |name: &String| kernels_in(PLAIN).any(|kernel| kernel == name);
    assert!(launched.iter().all(is_plain) && count(&launched, "matmul_plain_quantized") > 0);
    fails_with("choose among", QUANTIZED, &[(DISABLE, "tensor")]);
}

/// The errors that are logged on the way to right answers.
fn survives(fault: (&str, &str)) -> Vec<String> {
    let [stdout, stderr] = texts(probe(&["agree", "--gpu=0", "tied"], &[CUBLAS, fault]));
    assert!(stderr.contains("had to do without"), "{stdout}{stderr}");
    let errors = stderr.lines().filter(|line| line.starts_with("ERROR"));
    errors.map(String::from).collect()
}

#[test]
fn a_fast_path_that_fails_its_self_test_is_turned_off_loudly_and_alone() {
    let folder = tiny_model();
    let paths = ["paths", folder.path().to_str().unwrap()];
    assert_eq!(succeeds(&paths, &[CUBLAS]).matches("is on").count(), 4);
    for (name, path) in [
        ("matmul_streaming_8", "tensor-products"),
        ("matmul_tiled_128", "tensor-products"),
        ("attend_64", "tensor-attention"),
        ("merge_splits", "tensor-attention"),
        ("cublasLt", "cublaslt"),
        ("finish_sums", "cublaslt"),
        ("graph", "graphs"),
    ] {
        for fault in [cuda::WRONG, cuda::REFUSED] {
            let [stdout, stderr] = texts(probe(&paths, &[CUBLAS, (fault, name)]));
            let logged = stderr.matches(&format!("{path} is broken")).count();
            let still_on = stdout.matches("is on").count();
            assert_eq!((logged, still_on), (1, 3), "{fault} {name}: {stderr}");
        }
    }
}

#[test]
fn answers_stay_right_when_a_fast_path_is_wrong_or_fails_in_mid_run() {
    for (fault, path) in [
        ((cuda::WRONG, "matmul_streaming"), "tensor-products"),
        ((cuda::WRONG, "attend_64"), "tensor-attention"),
        ((cuda::REFUSED_LATER, "cublasLt"), "cublaslt"),
        ((cuda::REFUSED_LATER, "graph"), "graphs"),
    ] {
        let errors = survives(fault);
        assert!(errors.len() == 1 && errors[0].contains(path), "{errors:?}");
    }
}

#[test]
fn the_self_test_stops_what_no_plain_path_can_fix() {
    fails_with("reading of Q8_0", QUANTIZED, &[(cuda::WRONG, "dequantize")]);
    let faulting = [CUBLAS, (cuda::FAULTING, "cublasLt")];
    fails_with("WARMSET_CUDA_DISABLE=cublaslt", AGREE, &faulting);
}

#[test]
fn a_library_that_lacks_cublaslts_functions_is_done_without() {
    let folder = tiny_model();
    let driver = warmset_mocks::library_dir();
    let not_cublas = driver.join("libnvidia-ml.so.1");
    fs::copy(not_cublas, folder.path().join("libcublasLt.so.12")).unwrap();
    let libraries = env::join_paths([driver, folder.path()]).unwrap();
    let settings = [CUBLAS, ("LD_LIBRARY_PATH", libraries.to_str().unwrap())];
    let report = succeeds(&["paths", folder.path().to_str().unwrap()], &settings);
    assert!(report.contains("has no cublasLtCreate"), "{report}");
}

#[test]
fn a_batch_that_shrinks_keeps_to_a_few_graphs_and_steps_allocate_nothing() {
    let folder = tiny_model();
    let steady = ["steady", "--gpu=0", folder.path().to_str().unwrap()];
    let launched = launches(&steady, &[CUBLAS]);
    let [steps, recorded, replayed] =
        ["sample", "record graph", "replay graph"].map(|name| count(&launched, name));
    assert!(
        recorded <= 4 && 2 * replayed > steps,
        "{recorded} graphs made {replayed} of {steps} steps"
    );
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
    let report = succeeds(&["memory", model], &[SMALL_GPU[0], CUBLAS]);
    assert!(report.contains("of a pinned copy's"), "{report}");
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
fn a_sticky_error_or_one_that_a_later_driver_adds_is_reported_as_a_lost_context() {
    let folder = tiny_model();
    let steady = ["steady", "--gpu=0", folder.path().to_str().unwrap()];
    // The last is met by cuBLASLt, which reports it as a failure of its own.
    let (in_a_step, in_cublas) = ((cuda::FAULT_AT_LAUNCH, "5"), (cuda::FAULTING, "cublasLt"));
    for (code, name, fault) in [
        ("700", "CUDA_ERROR_ILLEGAL_ADDRESS", in_a_step),
        ("226", "CUDA_ERROR_CONTAINED", in_a_step),
        ("220", "CUDA error 220", in_a_step),
        ("4321", "CUDA error 4321", in_a_step),
        ("226", "CUDA_ERROR_CONTAINED", in_cublas),
    ] {
        let [_, stderr] = texts(probe(&steady, &[CUBLAS, fault, (cuda::FAULT_CODE, code)]));
        let is_lost = stderr.contains("the CUDA context is lost");
        assert!(is_lost && stderr.contains(name), "{stderr}");
    }
}

#[test]
fn activations_beyond_the_range_of_f16_are_never_clamped() {
    succeeds(&["overflow"], &[]);
    for settings in [&[CUBLAS][..], &[BEFORE_AMPERE]] {
        succeeds(&["overflow", "--gpu=0"], settings);
    }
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
