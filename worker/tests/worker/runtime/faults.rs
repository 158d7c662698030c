//! Whatever a server does, each request gets one line, and only a bad one gets an error.

use std::fs;

use serde_json::{Value, json};
use warmset_core::{Reason, Report};

use super::Pod;
use crate::tasks::assert_fails;

/// Runs `prompt` among valid ones, checks those, and returns the range's report and its line.
#[track_caller]
fn amid_others(pod: &mut Pod, prompt: &str) -> (Report, Value) {
    let numbers: Vec<_> = (0..20).map(|number| number.to_string()).collect();
    let mut prompts: Vec<_> = numbers.iter().map(String::as_str).collect();
    prompts.insert(3, prompt);
    let (report, mut lines) = pod.batch("/v1/completions", &prompts);
    let own = lines.remove(3);
    let texts: Vec<_> = lines.iter().map(text).collect();
    assert_eq!(texts, numbers);
    (report, own)
}

fn text(line: &Value) -> &str {
    let text = &line["response"]["body"]["choices"][0]["text"];
    text.as_str().unwrap_or("no answer")
}

#[test]
fn a_server_that_fails_once_is_started_again_and_loses_nothing() {
    for (prompt, reason) in [
        ("crash once", Reason::RuntimeCrashed),
        ("freeze once", Reason::RuntimeHung),
        ("break once", Reason::RuntimeMalfunction),
    ] {
        let hang_seconds = if reason == Reason::RuntimeHung {
            3
        } else {
            100
        };
        let mut pod = Pod::new(&json!({"concurrency": 8, "hangSeconds": hang_seconds}));
        let (report, line) = amid_others(&mut pod, prompt);
        assert_eq!(text(&line), prompt);
        // The server prints each prompt after this word.
        let log = fs::read_to_string(pod.sandbox.path("worker.log")).unwrap();
        assert!(!format!("{report:?}{log}").contains("asked"), "{report:?}");
        assert_eq!(report.runtime_fault.unwrap().reason, reason);
    }
}

#[test]
fn a_request_that_no_server_can_answer_costs_one_line() {
    for (prompt, words, starts) in [
        ("crash", "each time that it was sent it (RuntimeCrashed)", 4),
        ("nonsense", "not a JSON object", 1),
        ("error", "cannot answer error", 1),
        ("endless", "request_timeout", 1),
    ] {
        let mut pod = Pod::new(&json!({"concurrency": 8, "env": {"GATHER": "8"}}));
        pod.work.request_timeout_seconds = (prompt == "endless").then_some(4);
        let (report, line) = amid_others(&mut pod, prompt);
        assert!(line.to_string().contains(words), "{line}");
        assert_eq!((report.requests.failed, pod.starts().len()), (1, starts));
    }
}

#[test]
fn a_server_that_answers_nothing_is_blamed_and_no_request_is() {
    let mut pod = Pod::new(&json!({"env": {"CRASH": ""}}));
    let report = pod.ask(&["a", "b"]);
    assert_fails(report.clone(), &Reason::RuntimeCrashed, "SIGKILL");
    assert_eq!(report.requests.failed, 0);
    assert_eq!(report.runtime_fault.unwrap().log, [""; 0]);
    assert_eq!(pod.plugin.residency, []);
}

#[test]
fn a_busy_server_is_sent_less_and_one_that_takes_nothing_has_hung() {
    let env = json!({"GATHER": "8", "CAPACITY": "2"});
    let mut pod = Pod::new(&json!({"concurrency": 8, "env": env}));
    let (report, _) = amid_others(&mut pod, "fine");
    assert_eq!((report.requests.failed, report.runtime_fault), (0, None));
    assert!(pod.sandbox.path("notes/busy").exists());

    let mut pod = Pod::new(&json!({"hangSeconds": 1, "env": {"CAPACITY": "0"}}));
    assert_fails(pod.ask(&["a"]), &Reason::RuntimeHung, "hangSeconds");
}

/// A server that is sent all of `prompts` at once and runs one at a time. Each has 2 s.
fn in_a_queue(prompts: &[&str], seconds_each: &str) -> (Report, Vec<Value>, usize) {
    let env = json!({"SECONDS_EACH": seconds_each});
    let mut pod = Pod::new(&json!({"concurrency": 64, "hangSeconds": 2, "env": env}));
    pod.work.request_timeout_seconds = Some(2);
    let (report, lines) = pod.batch("/v1/completions", prompts);
    (report, lines, pod.starts().len())
}

#[test]
fn a_wait_in_the_servers_queue_is_neither_a_timeout_nor_a_hang() {
    // The probe that follows the error waits behind all the others.
    let mut prompts = ["fine"; 30];
    prompts[0] = "error";
    let (report, lines, starts) = in_a_queue(&prompts, "0.1");
    assert_eq!(lines.iter().filter(|line| text(line) == "fine").count(), 29);
    assert_eq!((report.runtime_fault, starts), (None, 1));
}

#[test]
fn requests_that_never_end_time_out_and_their_server_is_kept() {
    let (report, lines, starts) = in_a_queue(&["endless", "endless", "endless", "fine"], "0");
    let timed_out = |line: &Value| line["error"]["code"] == "request_timeout";
    assert!(lines[..3].iter().all(timed_out), "{lines:?}");
    assert_eq!(text(&lines[3]), "fine");
    assert_eq!((report.runtime_fault, starts), (None, 1));
}

#[test]
fn a_server_that_is_ready_but_answers_nothing_has_hung() {
    let (report, _, starts) = in_a_queue(&["stall once"; 30], "0");
    assert_eq!((report.requests.completed, starts), (30, 2));
    assert_eq!(report.runtime_fault.unwrap().reason, Reason::RuntimeHung);
}

#[test]
fn out_of_memory_halves_the_requests_in_flight_until_one_is_too_many() {
    let mut pod = Pod::new(&json!({"concurrency": 8, "env": {"GATHER": "8"}}));
    let (report, line) = amid_others(&mut pod, "oom once");
    assert_eq!(text(&line), "oom once");
    assert!(matches!(report.shrunk_batch, Some(1..=4)), "{report:?}");
    assert_fails(pod.ask(&["oom"]), &Reason::HostOutOfMemory, "out of memory");
}

#[test]
fn a_server_that_does_not_start_says_why() {
    for (overrides, reason, words) in [
        (
            json!({"env": {"REFUSE": "no such layer"}}),
            Reason::RuntimeNotStarted,
            "exit status: 1",
        ),
        (
            json!({"env": {"REFUSE": "E: Out of memory"}}),
            Reason::HostOutOfMemory,
            "out of memory",
        ),
        (
            json!({"command": ["/nowhere"]}),
            Reason::RuntimeNotStarted,
            "cannot start \"/nowhere\"",
        ),
        (
            json!({"command": ["/bin/sleep", "100"], "startSeconds": 1}),
            Reason::RuntimeNotStarted,
            "within 1 s",
        ),
    ] {
        let report = Pod::new(&overrides).ask(&["a"]);
        assert_fails(report.clone(), &reason, words);
        let last_words: Vec<_> = overrides["env"]["REFUSE"].as_str().into_iter().collect();
        assert_eq!(report.runtime_fault.unwrap().log, last_words);
    }
}

#[test]
fn a_preempted_task_keeps_its_answers_and_the_server_stays_warm() {
    let mut pod = Pod::new(&json!({}));
    let mut work = pod.work.clone();
    work.prompts = vec!["a".into(), "endless".into()];
    pod.plugin.assign("low", work);
    (pod.plugin).wait_for("low", |report| report.requests.completed == 1);
    pod.plugin.stop("low");
    let stopped = pod.plugin.wait_for("low", Report::is_finished);
    assert_eq!(stopped.results[0].text.as_deref(), Some("a"));
    assert_eq!(pod.ask(&["b"]).requests.completed, 1);
    assert_eq!(pod.starts().len(), 1);
}

#[test]
fn a_server_that_hangs_up_on_each_reused_connection_loses_nothing() {
    let mut pod = Pod::new(&json!({"concurrency": 4, "env": {"HANG_UP": "1"}}));
    let (report, _) = pod.batch("/v1/completions", &["fine"; 40]);
    assert!(pod.sandbox.path("notes/hung up").exists());
    assert_eq!((report.requests.completed, report.requests.failed), (40, 0));
    assert_eq!((report.runtime_fault, pod.starts().len()), (None, 1));
}
