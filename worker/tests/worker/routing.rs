//! What the built-in engine tells the operator about the models and batches that need a runtime.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use warmset_core::{Heads, Work};
use warmset_test_models::{SeededAdapter, SeededLlama, Shape};

use crate::plugin::{Plugin, serve_command, start, work};
use crate::sandbox::{Process, Sandbox, TINY, chat, cut_in_half, json_lines};
use crate::tasks::{Job, success};

const WEIGHTS: &str = "model.safetensors";

fn start_with_pvcs(sandbox: &Sandbox) -> (Process, Plugin) {
    fs::create_dir_all(sandbox.path("cache")).unwrap();
    let mut command = serve_command(sandbox, "cpu");
    start(
        sandbox,
        command.env("WARMSET_PVC_MOUNT_DIR", sandbox.path("hub")),
    )
}

fn configure(folder: &Path, name: &str, value: Value) {
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config[name] = value;
    fs::write(path, config.to_string()).unwrap();
}

fn rename(folder: &Path, from: &str, to: &str) {
    fs::rename(folder.join(from), folder.join(to)).unwrap();
}

fn tiny_heads() -> Heads {
    Heads {
        query: Shape::TINY.heads as u64,
        key_value: Shape::TINY.kv_heads as u64,
    }
}

#[test]
fn only_a_model_that_a_runtime_may_run_asks_for_one_and_is_measured_unfetched() {
    type Change = fn(&Path);
    let cases: [(&str, Change, Option<&str>); 8] = [
        (
            "vision",
            |it| configure(it, "architectures", json!(["NewVision"])),
            Some("NewVision"),
        ),
        (
            "awq",
            |it| configure(it, "quantization_config", json!({"quant_method": "awq"})),
            Some("quanti"),
        ),
        (
            "pickled",
            |it| rename(it, WEIGHTS, "pytorch_model.bin"),
            Some("no model.safetensors"),
        ),
        (
            "pieces",
            |it| rename(it, "tokenizer.json", "tokenizer.model"),
            Some("no tokenizer.json"),
        ),
        (
            "no-tokenizer",
            |it| rename(it, "tokenizer.json", "other"),
            None,
        ),
        ("no-weights", |it| rename(it, WEIGHTS, "other"), None),
        ("no-config", |it| rename(it, "config.json", "other"), None),
        ("cut-off", |it| _ = cut_in_half(&it.join(WEIGHTS)), None),
    ];
    let sandbox = Sandbox::new();
    let weight_bytes = fs::metadata(sandbox.path("hub/test/tiny").join(WEIGHTS))
        .unwrap()
        .len();
    for (name, change, _) in cases {
        change(&sandbox.publish(name, &SeededLlama::tiny()));
    }
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    for (name, _, need) in cases {
        for uri in [format!("hf://test/{name}"), format!("pvc://test/{name}")] {
            let report = plugin.run("task", work(&uri, &["hi"]));
            assert!(report.failure.is_some(), "{uri}");
            assert_eq!(
                report.needs_runtime.is_some(),
                need.is_some(),
                "{uri}: {report:?}"
            );
            if let Some((said, need)) = report.needs_runtime.zip(need) {
                assert!(said.contains(need) && !said.contains("choose"), "{said}");
                let footprint = report.footprint.unwrap();
                assert_eq!(footprint.heads, Some(tiny_heads()), "{uri}");
                assert!(footprint.weight_bytes >= weight_bytes, "{uri}");
            }
        }
    }
    assert_eq!(sandbox.weight_downloads(), [0; 0]);

    let runs = plugin.succeed(work(TINY, &["hi"]));
    assert_eq!(runs.needs_runtime, None);
    assert_eq!(runs.footprint.unwrap().heads, Some(tiny_heads()));
}

#[test]
fn an_adapter_asks_for_a_runtime_only_if_it_is_plain_and_adapts_more_than_the_layers() {
    let sandbox = Sandbox::new();
    let plain = SeededAdapter::new(Shape::TINY);
    plain.write(&sandbox.path("hub/test/beyond")).unwrap();
    let path = sandbox.path("hub/test/beyond/adapter_model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(6).position(|it| it == b"layers").unwrap();
    bytes[at..at + 6].copy_from_slice(b"output");
    fs::write(path, bytes).unwrap();
    let dora = plain.with(&json!({"use_dora": true}));
    dora.write(&sandbox.path("hub/test/dora")).unwrap();

    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    for (name, needs_runtime) in [("beyond", true), ("dora", false), ("absent", false)] {
        let adapter = Some(format!("hf://test/{name}").parse().unwrap());
        let report = plugin.run(
            "task",
            Work {
                adapter,
                ..work(TINY, &["hi"])
            },
        );
        assert!(report.failure.is_some());
        assert_eq!(report.needs_runtime.is_some(), needs_runtime, "{report:?}");
    }
}

#[test]
fn preparing_a_batch_names_the_first_line_that_needs_a_runtime() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    let tools = json!({"tools": [{"type": "function", "function": {"name": "private"}}]});
    let lines = [chat("a", &json!({})), chat("b", &tools), chat("c", &tools)];
    let need = "line 2 of the input uses tools, which the built-in engine does not support";
    for (count, need) in [(1, None), (3, Some(need))] {
        let folder = sandbox.path(&format!("hub/data{count}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("in.jsonl"), json_lines(&lines[..count])).unwrap();
        let job = Job::new(&format!("pvc://data{count}"));
        let report = success(plugin.run("prepare", job.prepare()));
        assert_eq!(report.needs_runtime.as_deref(), need);
        assert_eq!(report.batch.unwrap().pinned.unwrap().requests, count as u64);
    }
}
