//! Two commands on one output.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::json;
use warmset_test_hub::Fault;

use crate::sandbox::{Sandbox, TINY, completion, eventually, file_names};

const IN_USE: &str = "another command is writing the output";

/// Leaves the lease of a command on another machine, and returns its path.
fn foreign_lease(sandbox: &Sandbox) -> PathBuf {
    let path = sandbox.path("work/.warmset-out.jsonl/lock");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, "elsewhere run 0\n").unwrap();
    path
}

#[test]
fn a_second_command_is_refused_until_the_first_is_killed() {
    let sandbox = Sandbox::new();
    symlink("work", sandbox.path("link")).unwrap();
    let stall = Fault::Stall { after_bytes: 0 };
    sandbox.hub.inject("/cdn/", stall, 1);
    let first = sandbox.batch(TINY).spawn();
    eventually(|| sandbox.weight_downloads().pop());
    for output in ["out.jsonl", "../link/out.jsonl"] {
        let second = sandbox.batch(TINY).flag("--output", output);
        second.fails_with(IN_USE);
    }
    drop(first);
    let log = sandbox.batch(TINY).succeeds().stderr;
    assert!(!log.contains("waiting"), "{log}");
}

#[test]
fn a_lease_that_is_renewed_elsewhere_refuses_the_command() {
    let sandbox = Sandbox::new();
    let lease = foreign_lease(&sandbox);
    let (mut second, mut renewal) = (sandbox.batch(TINY).spawn(), 0);
    let status = eventually(|| {
        renewal += 1;
        fs::write(&lease, format!("elsewhere run {renewal}\n")).unwrap();
        second.0.try_wait().unwrap()
    });
    assert_eq!(status.code(), Some(1));
    assert!(sandbox.hub.requests().is_empty());
}

#[test]
fn a_lease_that_is_not_renewed_is_taken_over() {
    let sandbox = Sandbox::new();
    foreign_lease(&sandbox);
    sandbox.batch(TINY).succeeds();
    assert_eq!(file_names(&sandbox.path("work")), ["in.jsonl", "out.jsonl"]);
}

#[test]
fn a_command_renews_its_lease_and_stops_when_it_is_taken_over() {
    let sandbox = Sandbox::new();
    let long = |index: usize| completion(&index.to_string(), &json!({"max_tokens": 400, "n": 64}));
    let lines: Vec<_> = (0..2000).map(long).collect();
    let mut first = sandbox.batch(TINY).lines(&lines).spawn();
    let lease = sandbox.path("work/.warmset-out.jsonl/lock");
    let read = || fs::read_to_string(&lease).ok();
    let written = eventually(read);
    eventually(|| read().filter(|renewed| *renewed != written));

    let status = eventually(|| {
        foreign_lease(&sandbox);
        first.0.try_wait().unwrap()
    });
    assert_eq!(status.code(), Some(1));
    assert!(read().unwrap().starts_with("elsewhere"));
    assert!(!sandbox.path("work/out.jsonl").exists());
}
