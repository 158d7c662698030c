//! The working folders and the model cache that the first release wrote.

use std::fs;

use serde_json::{Value, from_value, json};
use warmset_core::{Reason, Step, Work, Workload};
use warmset_test_models::Family;
use warmset_test_releases::{CACHE, MODEL, MODEL_COMMIT, path, resources, restore};

use crate::plugin::{Plugin, serve_command, start, work};
use crate::sandbox::{Process, Sandbox, chunk_paths, chunks_in, file_names, json_lines};
use crate::tasks::{Job, assert_fails, assert_keeps, assert_whole, success};

/// Returns a sandbox with the release's cache, and with the cached model on its hub.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    restore(CACHE, &sandbox.path("cache"));
    let snapshot = path(CACHE).join("v1/test/micro/snapshots");
    let (snapshot, repository) = (snapshot.join(MODEL_COMMIT), sandbox.path("hub/test/micro"));
    fs::create_dir(&repository).unwrap();
    for name in file_names(&snapshot) {
        fs::copy(snapshot.join(&name), repository.join(&name)).unwrap();
    }
    sandbox
}

fn start_with_volumes(sandbox: &Sandbox) -> (Process, Plugin) {
    let mut command = serve_command(sandbox, "cpu");
    command.env("WARMSET_PVC_MOUNT_DIR", sandbox.path("pvcs"));
    start(sandbox, &mut command)
}

#[test]
fn a_running_task_finishes_with_the_stored_answers_and_the_cached_model() {
    let sandbox = sandbox();
    let volume = sandbox.path("pvcs/data");
    restore("volume", &volume);
    let committed = chunks_in(&volume);
    let (_worker, mut plugin) = start_with_volumes(&sandbox);

    let mut task: Value = resources("inferencetasks").remove(0);
    let mut work: Work = from_value(task["spec"]["work"].take()).unwrap();
    let report = success(plugin.run("range", work.clone()));
    let skipped = report.batch.unwrap().skipped;
    assert_eq!((report.requests.completed, skipped), (64, 56));

    let batch = work.batch.as_mut().unwrap();
    let Step::Run { pinned, .. } = batch.step.clone() else {
        panic!("the stored task answers a range");
    };
    batch.step = Step::Finalize {
        pinned,
        max_failed_percent: 0,
        stopped: None,
    };
    success(plugin.run("finalize", work));
    let output = fs::read(volume.join("out.jsonl")).unwrap();
    assert_whole(&output, 96);
    assert_keeps(&output, &committed);
    assert_eq!(file_names(&volume), ["in.jsonl", "out.jsonl"]);
    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn an_interrupted_command_resumes_with_the_stored_answers_and_the_cached_model() {
    let sandbox = sandbox();
    let (command, folder) = (sandbox.batch(MODEL), sandbox.path("work"));
    restore("command", &folder);
    let committed = chunks_in(&folder);

    assert_eq!(command.succeeds().commit(), MODEL_COMMIT);
    let output = fs::read(folder.join("out.jsonl")).unwrap();
    assert_whole(&output, 24);
    assert_keeps(&output, &committed);
    assert_eq!(file_names(&folder), ["in.jsonl", "out.jsonl"]);
    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn a_job_does_not_add_shortened_vectors_to_those_that_ignored_truncate_dim() {
    let sandbox = Sandbox::new();
    let settings = json!({"config_sentence_transformers.json": {"truncate_dim": 8}});
    let model = Family::Bert.seeded(0).with_files(&settings);
    model.write(&sandbox.path("hub/test/bert")).unwrap();
    let volume = sandbox.path("pvcs/data");
    fs::create_dir_all(&volume).unwrap();
    let line = |id| json!({"custom_id": id, "url": "/v1/embeddings", "body": {"input": id}});
    fs::write(volume.join("in.jsonl"), json_lines(&["a", "b"].map(line))).unwrap();
    let (_worker, mut plugin) = start_with_volumes(&sandbox);
    let mut job = Job::new("pvc://data");
    job.work = work("hf://test/bert", &[]);
    job.work.workload = Workload::Embedding;
    let job = job.prepared(&mut plugin);
    success(plugin.run("first", job.range(0, 1)));

    // Without this file, the folder is as the release would have left it.
    let chunk = chunk_paths(&volume).remove(0);
    fs::remove_file(chunk.ancestors().nth(3).unwrap().join("checksums")).unwrap();
    let second = plugin.run("second", job.range(1, 2));
    assert_fails(second, &Reason::ModelChanged, "truncate_dim");
}
