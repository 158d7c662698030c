//! How a range's requests are answered and committed.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::json;
use warmset_core::{Failure, Reason, Report, Work};
use warmset_mocks::cuda;
use warmset_test_models::SeededLlama;
use warmset_wire::ToWorker;

use super::{PARTIAL, Pod, codes, counts};
use crate::gpu::{OURS, serve_with_gpus};
use crate::plugin::{serve_command, work};
use crate::sandbox::{
    TINY, chat, chunk_paths, chunks_in, completion, cut_in_half, eventually, file_names,
    json_lines, read_json_lines,
};
use crate::tasks::{Job, assert_fails, assert_keeps, assert_whole, requests, success};

#[test]
fn ranges_that_overlap_give_one_line_each_and_repeat_nothing() {
    let mut pod = Pod::new(&requests(30));
    let job = pod.prepare();
    assert!(pod.sandbox.weight_downloads().is_empty());
    assert_eq!(counts(&pod.plugin.run("a", job.range(10, 20))), (10, 0, 0));
    assert_eq!(counts(&pod.plugin.run("b", job.range(0, 15))), (15, 0, 5));
    let chunks = chunks_in(&pod.pvc);
    let again = pod.plugin.run("c", job.range(5, 30));
    assert_eq!(
        (counts(&again), again.usage.completion_tokens),
        ((25, 0, 15), 25 * 8)
    );

    let published = success(pod.plugin.run("finalize", job.finalize(None)));
    assert_eq!(counts(&published), (30, 0, 0));
    let output = pod.read("out.jsonl");
    assert_whole(&output, 30);
    assert_keeps(&output, &chunks);

    for stopped in [None, Some(Reason::Cancelled)] {
        let repeated = success(pod.plugin.run("again", job.finalize(stopped)));
        assert_eq!(
            (repeated.requests, &repeated.batch),
            (published.requests, &published.batch)
        );
    }
    let late = pod.plugin.run("late", job.range(0, 30));
    assert_fails(late, &Reason::ResultsMissing, "was removed");
    assert_eq!(pod.read("out.jsonl"), output);
    assert_eq!(file_names(&pod.pvc), ["in.jsonl", "out.jsonl"]);
}

#[test]
fn a_lines_own_values_win_over_the_jobs_parameters() {
    let lines = [
        chat("a", &json!({"max_tokens": null})),
        chat("b", &json!({"max_tokens": 5})),
    ];
    let mut pod = Pod::new(&json_lines(&lines));
    let job = pod.prepare();
    let mut range = job.range(0, 2);
    range.parameters.max_tokens = Some(3);
    assert_eq!(pod.plugin.run("run", range).usage.completion_tokens, 3 + 5);
}

#[test]
fn a_range_makes_a_damaged_index_again() {
    let mut pod = Pod::new(&requests(4));
    let job = pod.prepare();
    success(pod.plugin.run("first", job.range(0, 1)));
    let chunks = chunks_in(&pod.pvc);
    let folder = chunk_paths(&pod.pvc)[0]
        .ancestors()
        .nth(3)
        .unwrap()
        .to_owned();
    cut_in_half(&folder.join("index"));
    success(pod.plugin.run("rest", job.range(1, 4)));
    success(pod.plugin.run("finalize", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 4);
    assert_keeps(&pod.read("out.jsonl"), &chunks);
}

#[test]
fn a_device_error_ends_each_queued_range_in_its_turn_and_the_worker_goes_on() {
    let short = |id| completion(id, &json!({"prompt": "a", "max_tokens": 1}));
    let mut pod = Pod::with_command(&json_lines(&["r0", "r1", "r2"].map(short)), |sandbox| {
        let mut command = serve_with_gpus(sandbox, OURS);
        command.env(cuda::FAULT_FILES, sandbox.path("fault"));
        command
    });
    let job = pod.prepare();
    success(pod.plugin.run("healthy", job.range(0, 1)));
    fs::write(pod.sandbox.path("fault"), cuda::Fault::LaunchFailure.text()).unwrap();
    pod.plugin.assign("a", job.range(1, 2));
    pod.plugin.assign("b", job.range(2, 3));
    for task in ["a", "b"] {
        let end = pod.plugin.wait_for(task, Report::is_finished);
        assert_eq!(end.failure.unwrap().reason, Reason::DeviceError);
    }

    fs::remove_file(pod.sandbox.path("fault")).unwrap();
    assert_eq!(counts(&pod.plugin.run("again", job.range(0, 3))), (3, 0, 1));
    success(pod.plugin.run("finalize", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 3);
}

#[test]
fn a_damaged_chunk_is_answered_again() {
    let mut pod = Pod::new(&requests(1));
    let job = pod.prepare();
    success(pod.plugin.run("run", job.range(0, 1)));
    cut_in_half(&chunk_paths(&pod.pvc)[0]);
    assert_eq!(counts(&pod.plugin.run("again", job.range(0, 1))), (1, 0, 0));
    success(pod.plugin.run("finalize", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 1);
}

#[test]
fn what_is_finished_is_committed_on_a_cancellation_and_on_sigterm() {
    let long = |index: usize| completion(&index.to_string(), &json!({"max_tokens": 400}));
    let long_ones = json_lines(&(0..500).map(long).collect::<Vec<_>>());
    for is_cancelled in [true, false] {
        let mut pod = Pod::new(&format!("{{refused at once\n{long_ones}"));
        let job = pod.prepare();
        pod.plugin.assign("run", job.range(0, 501));
        pod.plugin.wait_for("run", |report| {
            report.batch.as_ref().unwrap().concurrency > 0
        });
        let said = File::open(pod.sandbox.path("worker.log")).unwrap();
        if is_cancelled {
            pod.plugin.cancel("run");
        } else {
            pod.worker.signal(Signal::TERM);
            assert!(pod.worker.exit_status().success());
            fs::remove_file(pod.sandbox.path("worker.log")).unwrap();
            (pod.worker, pod.plugin) = Pod::start(&pod.sandbox, serve_command(&pod.sandbox, "cpu"));
        }
        success(
            pod.plugin
                .run("stop", job.finalize(Some(Reason::Cancelled))),
        );
        // A worker gives a slow disk only so long, and then says that it has given up.
        let has_given_up = std::io::read_to_string(said)
            .unwrap()
            .contains("not saved in time");
        assert!(has_given_up || codes(&pod.pvc.join(PARTIAL))[0] == "invalid_json_line");
    }
}

#[test]
fn a_request_past_its_time_limit_is_an_error_line() {
    let lengths = [("short", 1), ("long", 2)];
    let lines = lengths.map(|(id, tokens)| completion(id, &json!({"max_tokens": tokens})));
    let mut pod = Pod::new(&json_lines(&lines));
    let job = pod.prepare();
    let mut range = job.range(0, 2);
    range.request_timeout_seconds = Some(0);
    assert_eq!(counts(&success(pod.plugin.run("run", range))), (1, 1, 0));
    success(pod.plugin.run("finalize", job.finalize(None)));
    assert_eq!(codes(&pod.pvc.join("out.jsonl")), ["ok", "request_timeout"]);
}

#[test]
fn a_rejected_request_gets_its_error_line_and_is_not_run() {
    let mut pod = Pod::new(&requests(3));
    let job = pod.prepare();
    let mut rejected = job.range(1, 2);
    rejected.rejection = Some(Failure::new(Reason::RequestCrashedWorker, "it crashed"));
    assert_eq!(counts(&pod.plugin.run("rejected", rejected)), (0, 1, 0));
    success(pod.plugin.run("rest", job.range(0, 3)));
    let published = success(pod.plugin.run("finalize", job.finalize(None)));
    let first_error = published.batch.unwrap().first_error;
    assert_eq!(first_error.as_deref(), Some("line 2: it crashed"));
    let output = pod.pvc.join("out.jsonl");
    assert_eq!(codes(&output), ["ok", "request_crashed_worker", "ok"]);
    assert_eq!(read_json_lines(&output)[1]["custom_id"], "r1");
}

#[test]
fn a_deleted_jobs_answers_are_removed_and_those_of_a_cancelled_task_stay() {
    let mut pod = Pod::new(&requests(5000));
    let job = pod.prepare();
    success(pod.plugin.run("first", job.range(0, 2)));
    pod.plugin.assign("cancelled", job.range(2, 5000));
    pod.plugin.cancel("cancelled");
    assert_eq!(counts(&pod.plugin.run("again", job.range(0, 2))), (2, 0, 2));

    pod.plugin.assign("deleted", job.range(0, 5000));
    (pod.plugin).wait_for("deleted", |report| report.requests.completed >= 2);
    pod.plugin.cancel("deleted");
    let batch = job.batch.clone().into();
    pod.plugin.send(&ToWorker::Discard { batch });
    // The next task starts only once the range has made its last commit.
    success(pod.plugin.run("next", work(TINY, &["a"])));
    eventually(|| (file_names(&pod.pvc) == ["in.jsonl"]).then_some(()));
}

#[test]
fn a_chat_template_prints_the_date_of_the_job() {
    let mut pod = Pod::new(&json_lines(&[chat("a", &json!({}))]));
    let folder = pod.sandbox.publish("dated", &SeededLlama::tiny());
    let template = "{% if strftime_now('%Y-%m-%d') != '2001-09-09' %}\
                    {{ raise_exception('another day') }}{% endif %}Hello";
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
    let mut job = Job::new("pvc://data");
    job.work = work("hf://test/dated", &[]);
    job.work.job_created_seconds = Some(1_000_000_000);
    let job = job.prepared(&mut pod.plugin);
    let inline = |job_created_seconds| Work {
        job_created_seconds,
        ..work("hf://test/dated", &["a"])
    };
    for (work, completed) in [
        (job.range(0, 1), 1),
        (inline(Some(1_000_000_000)), 1),
        (inline(None), 0),
    ] {
        assert_eq!(pod.plugin.run("task", work).requests.completed, completed);
    }
}
