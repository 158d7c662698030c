//! The tasks of a batch, on a claim.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmset_core::{Failure, IfExists, Reason, Report, Work};
use warmset_mocks::cuda;
use warmset_test_models::SeededLlama;
use warmset_wire::ToWorker;

use crate::gpu::{OURS, serve_with_gpus};
use crate::plugin::{Plugin, serve_command, start, work};
use crate::scene::{
    Process, Scene, TINY, chat, chunk_paths, chunks_in, completion, cut_in_half, eventually,
    file_names, json_lines, read_json_lines,
};
use crate::tasks::{
    Job, assert_fails, assert_keeps, assert_whole, padded_requests, requests, success,
};

const PARTIAL: &str = "out.partial-0a1b2c3d.jsonl";

/// A worker with the claim `data`, which holds `in.jsonl`.
struct Pod {
    worker: Process,
    plugin: Plugin,
    claim: PathBuf,
    scene: Scene,
}

impl Pod {
    fn new(input: &str) -> Self {
        Self::with_command(input, |scene| serve_command(scene, "cpu"))
    }

    fn with_command(input: &str, command: impl FnOnce(&Scene) -> Command) -> Self {
        let scene = Scene::new();
        let claim = scene.path("claims/data");
        for folder in [&claim, &scene.path("cache")] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(claim.join("in.jsonl"), input).unwrap();
        let (worker, plugin) = Self::start(&scene, command(&scene));
        Self {
            worker,
            plugin,
            claim,
            scene,
        }
    }

    fn start(scene: &Scene, mut command: Command) -> (Process, Plugin) {
        start(
            scene,
            command.env("WARMSET_PVC_MOUNT_DIR", scene.path("claims")),
        )
    }

    fn prepare(&mut self) -> Job {
        Job::new("pvc://data").prepared(&mut self.plugin)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.claim.join(name)).unwrap()
    }
}

fn counts(report: &Report) -> (u64, u64, u64) {
    let skipped = report.batch.as_ref().unwrap().skipped;
    (report.requests.completed, report.requests.failed, skipped)
}

fn codes(path: &Path) -> Vec<String> {
    let code = |line: &Value| line["error"]["code"].as_str().unwrap_or("ok").to_owned();
    read_json_lines(path).iter().map(code).collect()
}

#[test]
fn ranges_that_overlap_give_one_line_each_and_repeat_nothing() {
    let mut pod = Pod::new(&requests(30));
    let job = pod.prepare();
    assert!(pod.scene.weight_downloads().is_empty());
    assert_eq!(counts(&pod.plugin.run("a", job.range(10, 20))), (10, 0, 0));
    assert_eq!(counts(&pod.plugin.run("b", job.range(0, 15))), (15, 0, 5));
    let chunks = chunks_in(&pod.claim);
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
    assert_eq!(file_names(&pod.claim), ["in.jsonl", "out.jsonl"]);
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
fn files_that_cannot_work_are_refused_before_any_work() {
    let mut pod = Pod::new(&requests(1));
    fs::write(pod.claim.join("table.csv"), "id,prompt\n1,secret prompt\n").unwrap();
    fs::write(pod.claim.join("old.jsonl"), "old").unwrap();
    symlink(pod.scene.path("work"), pod.claim.join("outside")).unwrap();
    symlink(pod.scene.path("worker.log"), pod.claim.join("link")).unwrap();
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
            "out of the claim",
        ),
        (
            "data/in.jsonl",
            "data/outside/new",
            Reason::InvalidStorage,
            "out of the claim",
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
    assert!(pod.scene.hub.requests().is_empty());
    assert_eq!(file_names(&pod.claim).len(), 5);
    assert!(file_names(&pod.scene.path("work")).is_empty());
}

#[test]
fn another_jobs_output_is_replaced_only_on_request_and_never_taken_for_ones_own() {
    let mut pod = Pod::new(&requests(2));
    let first = pod.prepare();
    let mut second = Job::new("pvc://data");
    second.batch.job_uid = "second".into();
    let mut second = second.prepared(&mut pod.plugin);
    for job in [&first, &second] {
        success(pod.plugin.run("run", job.range(0, 2)));
    }
    success(pod.plugin.run("finalize", first.finalize(None)));
    let chunks = chunks_in(&pod.claim);

    let refused = pod.plugin.run("finalize", second.finalize(None));
    assert_fails(refused, &Reason::OutputExists, "pvc://data/out.jsonl");
    second.batch.if_exists = IfExists::Replace;
    success(pod.plugin.run("finalize", second.finalize(None)));
    assert_keeps(&pod.read("out.jsonl"), &chunks);
}

#[test]
fn a_job_that_stops_publishes_what_it_has_beside_the_output() {
    for (reason, code) in [
        (Reason::Cancelled, "batch_cancelled"),
        (Reason::DeadlineExceeded, "batch_expired"),
        (Reason::WorkerLost, "batch_failed"),
    ] {
        let mut pod = Pod::new(&format!("\n{}", requests(4)));
        let job = pod.prepare();
        success(pod.plugin.run("run", job.range(1, 3)));
        let gap = pod.plugin.run("gap", job.finalize(None));
        let missing = &gap.batch.as_ref().unwrap().missing;
        let missing: Vec<_> = missing.iter().map(ToString::to_string).collect();
        assert_eq!(missing, ["0..1", "3..4"]);
        assert_fails(gap, &Reason::ResultsMissing, "request 1 is missing");

        for _ in 0..2 {
            let report = success(pod.plugin.run("stop", job.finalize(Some(reason.clone()))));
            assert_eq!(counts(&report), (2, 2, 0));
            let batch = report.batch.unwrap();
            assert!(batch.partial && batch.first_error.unwrap().starts_with("line 2: "));
        }
        assert_eq!(file_names(&pod.claim), ["in.jsonl", PARTIAL]);
        assert_eq!(codes(&pod.claim.join(PARTIAL)), [code, "ok", "ok", code]);
        assert_eq!(
            read_json_lines(&pod.claim.join(PARTIAL))[3]["custom_id"],
            "r3"
        );
    }
}

#[test]
fn too_many_failed_lines_keep_the_output_from_its_name() {
    for (max_failed_percent, name) in [(25, "out.jsonl"), (24, PARTIAL)] {
        let mut pod = Pod::new(&(requests(3) + &requests(1)));
        let mut job = pod.prepare();
        job.max_failed_percent = max_failed_percent;
        assert_eq!(counts(&pod.plugin.run("last", job.range(3, 4))), (0, 1, 0));
        success(pod.plugin.run("rest", job.range(0, 3)));
        let batch = success(pod.plugin.run("finalize", job.finalize(None)))
            .batch
            .unwrap();

        assert_eq!(batch.partial, name == PARTIAL);
        assert!(
            batch
                .first_error
                .unwrap()
                .starts_with("line 4: line 1 has the same")
        );
        assert_eq!(file_names(&pod.claim), ["in.jsonl", name]);
    }
}

#[test]
fn error_lines_alone_never_replace_an_output() {
    let mut pod = Pod::new("{}\n{}\n");
    fs::write(pod.claim.join("out.jsonl"), "old").unwrap();
    let mut job = Job::new("pvc://data");
    job.batch.if_exists = IfExists::Replace;
    let job = job.prepared(&mut pod.plugin);
    success(pod.plugin.run("run", job.range(0, 2)));
    let report = success(pod.plugin.run("finalize", job.finalize(None)));
    assert!(report.batch.unwrap().partial);
    assert_eq!(pod.read("out.jsonl"), b"old");
    assert_eq!(codes(&pod.claim.join(PARTIAL)), ["invalid_custom_id"; 2]);
}

#[test]
fn a_range_makes_a_damaged_index_again() {
    let mut pod = Pod::new(&requests(4));
    let job = pod.prepare();
    success(pod.plugin.run("first", job.range(0, 1)));
    let chunks = chunks_in(&pod.claim);
    let folder = chunk_paths(&pod.claim)[0]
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
fn a_changed_input_fails_the_job_and_its_answers_are_still_published() {
    let mut pod = Pod::new(&requests(3));
    let job = pod.prepare();
    success(pod.plugin.run("run", job.range(0, 1)));

    let input = pod.claim.join("in.jsonl");
    let modified = input.metadata().unwrap().modified().unwrap();
    fs::write(&input, requests(3).replace("Once", "ONCE")).unwrap();
    File::open(&input).unwrap().set_modified(modified).unwrap();
    let same_size_and_time = pod.plugin.run("run", job.range(1, 3));
    assert_fails(same_size_and_time, &Reason::InputChanged, "in.jsonl");
    fs::write(&input, requests(4)).unwrap();
    for work in [job.range(1, 3), job.finalize(None)] {
        assert_fails(
            pod.plugin.run("task", work),
            &Reason::InputChanged,
            "in.jsonl",
        );
    }

    success(
        pod.plugin
            .run("stop", job.finalize(Some(Reason::InputChanged))),
    );
    assert_eq!(
        codes(&pod.claim.join(PARTIAL)),
        ["ok", "batch_failed", "batch_failed"]
    );
    assert_eq!(
        read_json_lines(&pod.claim.join(PARTIAL))[1]["custom_id"],
        Value::Null
    );
}

#[test]
fn a_full_volume_gives_its_reason_and_loses_no_chunk() {
    let mut pod = Pod::new(&padded_requests(4, 100_000));
    let job = pod.prepare();
    success(pod.plugin.run("fits", job.range(0, 2)));
    let chunks = chunks_in(&pod.claim);

    pod.worker.limit_file_size(Some(90_000));
    let full = pod.plugin.run("full", job.range(0, 4));
    assert_eq!(counts(&full), (2, 0, 2));
    assert_fails(full, &Reason::StorageFull, "free some space");
    pod.worker.limit_file_size(None);
    success(pod.plugin.run("again", job.range(2, 4)));

    pod.worker.limit_file_size(Some(300_000));
    let full = pod.plugin.run("full", job.finalize(None));
    assert_fails(full, &Reason::StorageFull, "out.jsonl");
    assert!(!pod.claim.join("out.jsonl").exists());
    pod.worker.limit_file_size(None);
    success(pod.plugin.run("again", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 4);
    assert_keeps(&pod.read("out.jsonl"), &chunks);
}

#[test]
fn a_device_error_ends_each_queued_range_in_its_turn_and_the_worker_goes_on() {
    let short = |id| completion(id, &json!({"prompt": "a", "max_tokens": 1}));
    let mut pod = Pod::with_command(&json_lines(&["r0", "r1", "r2"].map(short)), |scene| {
        let mut command = serve_with_gpus(scene, OURS);
        command.env(cuda::FAULT_FILES, scene.path("fault"));
        command
    });
    let job = pod.prepare();
    success(pod.plugin.run("healthy", job.range(0, 1)));
    fs::write(pod.scene.path("fault"), cuda::Fault::LaunchFailure.text()).unwrap();
    pod.plugin.assign("a", job.range(1, 2));
    pod.plugin.assign("b", job.range(2, 3));
    for task in ["a", "b"] {
        let end = pod.plugin.wait_for(task, Report::is_finished);
        assert_eq!(end.failure.unwrap().reason, Reason::DeviceError);
    }

    fs::remove_file(pod.scene.path("fault")).unwrap();
    assert_eq!(counts(&pod.plugin.run("again", job.range(0, 3))), (3, 0, 1));
    success(pod.plugin.run("finalize", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 3);
}

#[test]
fn a_damaged_chunk_is_answered_again() {
    let mut pod = Pod::new(&requests(1));
    let job = pod.prepare();
    success(pod.plugin.run("run", job.range(0, 1)));
    cut_in_half(&chunk_paths(&pod.claim)[0]);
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
        let said = File::open(pod.scene.path("worker.log")).unwrap();
        if is_cancelled {
            pod.plugin.cancel("run");
        } else {
            pod.worker.signal(Signal::TERM);
            assert!(pod.worker.exit_status().success());
            fs::remove_file(pod.scene.path("worker.log")).unwrap();
            (pod.worker, pod.plugin) = Pod::start(&pod.scene, serve_command(&pod.scene, "cpu"));
        }
        success(
            pod.plugin
                .run("stop", job.finalize(Some(Reason::Cancelled))),
        );
        // A worker gives a slow disk only so long, and then says that it has given up.
        let has_given_up = std::io::read_to_string(said)
            .unwrap()
            .contains("not saved in time");
        assert!(has_given_up || codes(&pod.claim.join(PARTIAL))[0] == "invalid_json_line");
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
    assert_eq!(
        codes(&pod.claim.join("out.jsonl")),
        ["ok", "request_timeout"]
    );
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
    let output = pod.claim.join("out.jsonl");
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
    eventually(|| (file_names(&pod.claim) == ["in.jsonl"]).then_some(()));
}

#[test]
fn the_first_error_that_is_reported_has_no_text_of_the_request() {
    let lines = [chat("a", &json!({})), chat("secret", &json!({"secret": 1}))];
    let mut pod = Pod::new(&json_lines(&lines));
    let job = pod.prepare();
    success(pod.plugin.run("run", job.range(0, 2)));
    let published = success(pod.plugin.run("finalize", job.finalize(None)));
    let error = published.batch.unwrap().first_error.unwrap();
    assert!(
        error.starts_with("line 2: ") && !error.contains("secret"),
        "{error}"
    );
}

#[test]
fn a_chat_template_prints_the_date_of_the_job() {
    let mut pod = Pod::new(&json_lines(&[chat("a", &json!({}))]));
    let folder = pod.scene.publish("dated", &SeededLlama::tiny());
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
