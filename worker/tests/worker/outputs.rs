//! What the command writes at `--output`, and what it refuses to.

use std::fs;
use std::os::unix::fs::symlink;

use warmset_test_models::{SeededAdapter, SeededLlama, Shape};

use crate::sandbox::{Sandbox, TINY, file_names};
use crate::tasks::requests;

#[test]
fn swapped_files_keep_the_requests_and_fail() {
    let sandbox = Sandbox::new();
    sandbox.batch(TINY).bytes(requests(2)).succeeds();
    let swapped = (sandbox.batch(TINY).bytes(requests(2)))
        .flag("--input", "out.jsonl")
        .flag("--output", "in.jsonl")
        .answers_nothing();

    let kept = fs::read_to_string(sandbox.path("work/in.jsonl")).unwrap();
    assert_eq!(kept, requests(2));
    assert_eq!(swapped.lines.len(), 2);
    let log = swapped.stderr;
    assert!(log.contains("the first is on line 1: "), "{log}");
    let left = file_names(&sandbox.path("work/.warmset-in.jsonl"));
    assert_eq!(left, ["errors.jsonl"]);
}

#[test]
fn more_than_a_tenth_of_failed_lines_writes_the_output_and_exits_with_3() {
    let sandbox = Sandbox::new();
    let batch = |good| {
        let batch = sandbox.batch(TINY).without_flag("--max-failed-percent");
        batch.bytes(requests(good) + "{}\n")
    };
    batch(9).succeeds();
    let outcome = batch(8).exits_with(3);
    assert_eq!(outcome.lines.len(), 9);
    let log = outcome.stderr;
    assert!(log.contains("error: 1 of 9 requests failed"), "{log}");
    assert_eq!(file_names(&sandbox.path("work")), ["in.jsonl", "out.jsonl"]);
    batch(8).flag("--max-failed-percent", "12").succeeds();
    (batch(8).flag("--max-failed-percent", "101")).fails_with("0..=100");
}

#[test]
fn no_file_of_a_model_an_adapter_or_a_blend_is_overwritten() {
    let sandbox = Sandbox::new();
    let path = |name: &str| sandbox.path("work").join(name);
    for name in ["model", "blend"] {
        SeededLlama::tiny().write(&path(name)).unwrap();
    }
    let adapter = SeededAdapter::new(Shape::TINY);
    adapter.write(&path("adapter")).unwrap();
    fs::write(path("model.gguf"), "GGUF").unwrap();
    symlink("model.gguf", path("soft")).unwrap();
    fs::hard_link(path("model/config.json"), path("hard")).unwrap();
    // The hub's own client lays a model out like this.
    fs::rename(path("model/tokenizer.json"), path("blob")).unwrap();
    symlink("../blob", path("model/tokenizer.json")).unwrap();
    let commit = sandbox.batch(TINY).succeeds().commit().to_owned();
    let cached = format!("../cache/v1/test/tiny/snapshots/{commit}/config.json");

    let batch = |model, output: &str| {
        (sandbox.batch(model).flag("--output", output))
            .flag("--adapter", "adapter")
            .flag("--blend", "blend")
            .flag("--blend-alpha", "0.5")
    };
    for (model, output, what) in [
        ("model.gguf", "model.gguf", "it is the model"),
        ("model.gguf", "soft", "it is the model"),
        ("model", "model/config.json", "folder of the model;"),
        ("model", "hard", "folder of the model;"),
        ("model", "model/tokenizer.json", "folder of the model;"),
        ("model", "adapter/adapter_config.json", "of the adapter"),
        ("model", "blend/config.json", "of the model to blend in"),
        (TINY, &cached, "folder of the model;"),
    ] {
        let before = fs::read(path(output)).unwrap();
        batch(model, output).fails_with(what);
        assert_eq!(fs::read(path(output)).unwrap(), before);
    }
    for _ in 0..2 {
        batch("model", "model/out.jsonl").succeeds();
    }
}

#[test]
fn an_output_named_as_another_format_is_refused_before_any_download() {
    let sandbox = Sandbox::new();
    for (name, format) in [
        ("out.parquet", "a Parquet table"),
        ("OUT.CSV", "a CSV table"),
        ("out.tsv", "a TSV table"),
        ("out.xlsx", "a spreadsheet"),
        ("out.jsonl.gz", "a compressed file"),
    ] {
        sandbox
            .batch(TINY)
            .flag("--output", name)
            .fails_with(format);
    }
    assert!(sandbox.hub.requests().is_empty());
    assert_eq!(file_names(&sandbox.path("work")), ["in.jsonl"]);
}
