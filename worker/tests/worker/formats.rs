//! GGUF files from each place, and models that are quantised while they load.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};
use warmset_core::{Reason, Start, Tier, Work};
use warmset_test_models::{SeededLlama, Shape, gguf};
use warmset_test_s3::{Keys, Server};

use crate::plugin::{serve_command, start, start_on_cpu, work};
use crate::sandbox::{Sandbox, TINY, completion, cut_in_half, file_names};

const ON_HUB: &str = "hf://test/gguf/every-type.gguf";

fn copy_fixtures(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for name in ["bf16.gguf", "every-type.gguf"] {
        fs::copy(gguf::path(name), folder.join(name)).unwrap();
    }
    fs::write(folder.join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    copy_fixtures(&sandbox.path("hub/test/gguf"));
    sandbox
}

fn quantized(model: &str, quantization: &str) -> Work {
    Work {
        quantization: Some(quantization.parse().unwrap()),
        ..work(model, &["hi"])
    }
}

fn inspect(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut command = sandbox.worker();
    command.args(["inspect", "--json", "--device", "cpu", "--model"]);
    serde_json::from_slice(&command.args(arguments).output().unwrap().stdout).unwrap()
}

#[test]
fn a_gguf_file_answers_alike_from_the_hub_a_pvc_a_bucket_and_a_path() {
    let (sandbox, server) = (sandbox(), Server::start());
    copy_fixtures(&sandbox.path("pvcs/data"));
    let file = gguf::path("every-type.gguf");
    server.put("models/a b.gguf", fs::read(&file).unwrap());
    let mut command = serve_command(&sandbox, "cpu");
    command
        .env("WARMSET_PVC_MOUNT_DIR", sandbox.path("pvcs"))
        .envs(Keys::READER.environment(&server.endpoint()));
    let (_worker, mut plugin) = start(&sandbox, &mut command);
    let first = plugin.succeed(work(ON_HUB, &["hi"]));
    for uri in ["pvc://data/every-type.gguf", "s3://data/models/a b.gguf"] {
        assert_eq!(plugin.succeed(work(uri, &["hi"])).results, first.results);
    }
    let other = plugin.succeed(work("hf://test/gguf/bf16.gguf", &["hi"]));
    assert_ne!(other.results, first.results);
    assert_eq!(
        file_names(&sandbox.path("cache/v1/test")),
        ["gguf+bf16.gguf", "gguf+every-type.gguf"]
    );

    // As in the hub's own cache, where a name is a link to a blob.
    fs::copy(&file, sandbox.path("work/blob")).unwrap();
    symlink("blob", sandbox.path("work/model.gguf")).unwrap();
    let [local, cached] = ["model.gguf", ON_HUB].map(|model| sandbox.batch(model).succeeds());
    assert_eq!(local.text(0), cached.text(0));
    assert_eq!(cached.body(0)["model"], "test/gguf/every-type.gguf");
    assert_eq!(sandbox.weight_downloads().len(), 2);
}

#[test]
fn a_gguf_file_that_is_unnamed_misspelt_cut_off_or_out_of_its_pvc_is_refused_unfetched() {
    let sandbox = sandbox();
    copy_fixtures(&sandbox.path("pvcs/data"));
    symlink(gguf::path("bf16.gguf"), sandbox.path("pvcs/data/link.gguf")).unwrap();
    cut_in_half(&sandbox.path("hub/test/gguf/bf16.gguf"));
    let mut command = serve_command(&sandbox, "cpu");
    command.env("WARMSET_PVC_MOUNT_DIR", sandbox.path("pvcs"));
    let (_worker, mut plugin) = start(&sandbox, &mut command);
    let listed = "bf16.gguf, every-type.gguf";
    for (uri, reason, cause) in [
        ("hf://test/gguf", Reason::UnsupportedModel, listed),
        ("pvc://data", Reason::UnsupportedModel, listed),
        ("hf://test/gguf/b16.gguf", Reason::ModelNotFound, listed),
        ("pvc://data/b16.gguf", Reason::ModelNotFound, "b16.gguf"),
        ("hf://test/gguf/bf16.gguf", Reason::CorruptModel, "cut off"),
        ("pvc://data/link.gguf", Reason::InvalidStorage, "PVC"),
    ] {
        let failure = plugin.run("task", work(uri, &[])).failure.unwrap();
        assert_eq!(failure.reason, reason, "{uri}");
        assert!(failure.message.contains(cause), "{}", failure.message);
    }
    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn two_quantizations_are_two_resident_models_and_one_download() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let eight = plugin.succeed(quantized(TINY, "Q8_0"));
    let four = plugin.succeed(quantized(TINY, "Q4_0"));
    assert_eq!(four.loaded_from, Some(Tier::Disk));
    assert!(four.footprint.unwrap().weight_bytes < eight.footprint.unwrap().weight_bytes);
    let again = plugin.succeed(quantized(TINY, "q8_0"));
    assert_eq!(again.start, Some(Start::Warm));
    assert_eq!(again.results, eight.results);
    let held = plugin.residency.iter();
    assert_eq!(held.filter(|model| model.quantization.is_some()).count(), 2);
    assert_eq!(plugin.succeed(work(TINY, &["hi"])).start, Some(Start::Cold));
    assert_eq!(sandbox.weight_downloads().len(), 1);

    let failure = plugin.run("task", quantized(TINY, "AWQ")).failure.unwrap();
    assert_eq!(failure.reason, Reason::UnsupportedModel);
    assert!(failure.message.contains("Q8_0 or Q4_0"));
}

#[test]
fn a_footprint_is_known_from_the_header_and_follows_the_quantization() {
    let sandbox = sandbox();
    assert_eq!(inspect(&sandbox, &[ON_HUB])["weightTypes"][10], "Q6_K");
    let shape = Shape {
        intermediate: 8192,
        ..Shape::TINY
    };
    sandbox.publish("wide", &SeededLlama::new(shape));
    let stored = inspect(&sandbox, &["hf://test/wide"]);
    let eight = inspect(&sandbox, &["hf://test/wide", "--quantization", "Q8_0"]);
    assert_eq!(eight["weightTypes"], json!(["Q8_0"]));
    for term in ["/footprint/host/fileBytes", "/footprint/weightBytes"] {
        let bytes = |verdict: &Value| verdict.pointer(term).unwrap().as_u64().unwrap();
        // 34 bytes in place of 64.
        assert_eq!(100 * bytes(&eight) / bytes(&stored), 53, "{term}");
    }
    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn a_batch_is_quantized_as_its_flag_says() {
    let sandbox = sandbox();
    let batch = |model, quantization| {
        let line = completion("a", &json!({"logprobs": 1}));
        (sandbox.batch(model).lines(&[line])).flag("--quantization", quantization)
    };
    let [eight, four] = ["Q8_0", "Q4_0"].map(|to| batch(TINY, to).succeeds());
    assert_eq!(four.body(0)["model"], "test/tiny:Q4_0");
    assert_ne!(eight.choice(0), four.choice(0));
    batch(TINY, "Q4_K_M").fails_with("Q8_0 or Q4_0");
    batch(ON_HUB, "Q4_0").fails_with("quantised already");
}
