//! A busy worker downloads the next job's model.

use std::fs;

use warmset_core::{Download, Report, Stage, Tier};
use warmset_test_hub::Fault;
use warmset_test_models::SeededLlama;
use warmset_wire::ToWorker;

use crate::plugin::{Plugin, start_on_cpu, work};
use crate::sandbox::{Sandbox, TINY, eventually};
use crate::tasks::success;

const NEXT: &str = "hf://test/next";

fn ask(plugin: &mut Plugin, max_bytes: Option<u64>) {
    let download = Some(Download {
        model: NEXT.parse().unwrap(),
        for_runtime: false,
        max_bytes,
    });
    plugin.send(&ToWorker::Download { download });
}

fn await_log(sandbox: &Sandbox, words: &str) {
    let log = || fs::read_to_string(sandbox.path("worker.log")).unwrap();
    eventually(|| log().contains(words).then_some(()));
}

#[test]
fn the_next_model_is_on_disk_before_the_present_task_ends() {
    let sandbox = Sandbox::new();
    sandbox.publish("next", &SeededLlama::tiny());
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut endless = work(TINY, &["hello"].repeat(50_000));
    endless.parameters.max_tokens = Some(400);
    plugin.assign("present", endless);
    plugin.wait_for("present", |report| report.stage == Stage::Generating);

    ask(&mut plugin, Some(1));
    await_log(&sandbox, "may not fit the node's GPUs");
    ask(&mut plugin, None);
    await_log(&sandbox, "downloaded hf://test/next");
    let requests = sandbox.requests_to("next/resolve").len();

    plugin.cancel("present");
    let report = plugin.run("next", work(NEXT, &["hello"]));
    assert_eq!(report.loaded_from, Some(Tier::Disk));
    assert_eq!(sandbox.requests_to("next/resolve").len(), requests);
}

#[test]
fn a_task_takes_over_a_download_that_is_stopped() {
    let sandbox = Sandbox::new();
    sandbox.publish("next", &SeededLlama::tiny());
    let stall = Fault::Stall { after_bytes: 1000 };
    sandbox.hub.inject("model.safetensors", stall, 1);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    ask(&mut plugin, None);
    eventually(|| sandbox.requests_to("model.safetensors").pop());

    plugin.assign("next", work(NEXT, &["hello"]));
    plugin.send(&ToWorker::Download { download: None });
    success(plugin.wait_for("next", Report::is_finished));
}
