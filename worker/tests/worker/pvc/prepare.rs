//! What is refused before any request is answered.

use std::fs;
use std::os::unix::fs::symlink;

use warmset_core::{Failure, Reason, Revisions};

use super::Pod;
use crate::sandbox::file_names;
use crate::tasks::{Job, assert_fails, requests, success};

#[test]
fn files_that_cannot_work_are_refused_before_any_work() {
    let mut pod = Pod::new(&requests(1));
    fs::write(pod.pvc.join("table.csv"), "id,prompt\n1,secret prompt\n").unwrap();
    fs::write(pod.pvc.join("old.jsonl"), "old").unwrap();
    symlink(pod.sandbox.path("work"), pod.pvc.join("outside")).unwrap();
    symlink(pod.sandbox.path("worker.log"), pod.pvc.join("link")).unwrap();
    for (input, output, reason, cause) in [
        (
            "data/typo",
            "data/new",
            Reason::InputNotFound,
            "pvc://data/typo",
        ),
        ("data/table.csv", "data/new", Reason::InvalidInput, "CSV"),
        (
            "data/link",
            "data/new",
            Reason::InvalidStorage,
            "out of the PVC",
        ),
        (
            "data/in.jsonl",
            "data/outside/new",
            Reason::InvalidStorage,
            "out of the PVC",
        ),
        (
            "data/in.jsonl",
            "data/old.jsonl",
            Reason::OutputExists,
            "ifExists",
        ),
        (
            "data/in.jsonl",
            "data/in.jsonl",
            Reason::InvalidStorage,
            "it is the input",
        ),
        (
            "data/in.jsonl",
            "data/old.jsonl/new",
            Reason::InvalidStorage,
            "check its path",
        ),
        (
            "data/in.jsonl",
            "data/new.parquet",
            Reason::InvalidStorage,
            "a Parquet table",
        ),
        (
            "data/in.jsonl",
            "other/new",
            Reason::InvalidStorage,
            "not mounted",
        ),
    ] {
        let mut job = Job::new("pvc://data");
        job.batch.input = format!("pvc://{input}").parse().unwrap();
        job.batch.output = format!("pvc://{output}").parse().unwrap();
        let message = assert_fails(pod.plugin.run("prepare", job.prepare()), &reason, cause);
        assert!(!message.contains("secret"), "{message}");
    }
    assert!(pod.sandbox.hub.requests().is_empty());
    assert_eq!(file_names(&pod.pvc).len(), 5);
    assert!(file_names(&pod.sandbox.path("work")).is_empty());
}

#[test]
fn a_task_that_contradicts_itself_is_refused_and_the_worker_goes_on() {
    let mut pod = Pod::new(&requests(1));
    let job = pod.prepare();
    let other_revisions = Revisions {
        model: "other".into(),
        blend: None,
        adapter: None,
    };
    let [mut with_prompts, mut repinned] = [job.range(0, 1), job.range(0, 1)];
    let mut rejected = job.finalize(None);
    with_prompts.prompts.push("a".into());
    repinned.revisions = Some(other_revisions);
    rejected.rejection = Some(Failure::new(Reason::RequestCrashedWorker, "it crashed"));
    for (work, cause) in [
        (with_prompts, "both prompts and a batch"),
        (repinned, "revisions other than"),
        (rejected, "no range"),
    ] {
        assert_fails(pod.plugin.run("task", work), &Reason::InvalidRequest, cause);
    }
    success(pod.plugin.run("run", job.range(0, 1)));
}
