//! What a batch publishes.

use std::fs::{self, File};

use serde_json::{Value, json};
use warmset_core::{IfExists, Reason};

use super::{PARTIAL, Pod, codes, counts};
use crate::sandbox::{chat, chunks_in, file_names, json_lines, read_json_lines};
use crate::tasks::{
    Job, assert_fails, assert_keeps, assert_whole, padded_requests, requests, success,
};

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
    let chunks = chunks_in(&pod.pvc);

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
        assert_eq!(file_names(&pod.pvc), ["in.jsonl", PARTIAL]);
        assert_eq!(codes(&pod.pvc.join(PARTIAL)), [code, "ok", "ok", code]);
        assert_eq!(
            read_json_lines(&pod.pvc.join(PARTIAL))[3]["custom_id"],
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
        assert_eq!(file_names(&pod.pvc), ["in.jsonl", name]);
    }
}

#[test]
fn error_lines_alone_never_replace_an_output() {
    let mut pod = Pod::new("{}\n{}\n");
    fs::write(pod.pvc.join("out.jsonl"), "old").unwrap();
    let mut job = Job::new("pvc://data");
    job.batch.if_exists = IfExists::Replace;
    let job = job.prepared(&mut pod.plugin);
    success(pod.plugin.run("run", job.range(0, 2)));
    let report = success(pod.plugin.run("finalize", job.finalize(None)));
    assert!(report.batch.unwrap().partial);
    assert_eq!(pod.read("out.jsonl"), b"old");
    assert_eq!(codes(&pod.pvc.join(PARTIAL)), ["invalid_custom_id"; 2]);
}

#[test]
fn a_changed_input_fails_the_job_and_its_answers_are_still_published() {
    let mut pod = Pod::new(&requests(3));
    let job = pod.prepare();
    success(pod.plugin.run("run", job.range(0, 1)));

    let input = pod.pvc.join("in.jsonl");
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
        codes(&pod.pvc.join(PARTIAL)),
        ["ok", "batch_failed", "batch_failed"]
    );
    assert_eq!(
        read_json_lines(&pod.pvc.join(PARTIAL))[1]["custom_id"],
        Value::Null
    );
}

#[test]
fn a_full_volume_gives_its_reason_and_loses_no_chunk() {
    let mut pod = Pod::new(&padded_requests(4, 100_000));
    let job = pod.prepare();
    success(pod.plugin.run("fits", job.range(0, 2)));
    let chunks = chunks_in(&pod.pvc);

    pod.worker.limit_file_size(Some(90_000));
    let full = pod.plugin.run("full", job.range(0, 4));
    assert_eq!(counts(&full), (2, 0, 2));
    assert_fails(full, &Reason::StorageFull, "free some space");
    pod.worker.limit_file_size(None);
    success(pod.plugin.run("again", job.range(2, 4)));

    pod.worker.limit_file_size(Some(300_000));
    let full = pod.plugin.run("full", job.finalize(None));
    assert_fails(full, &Reason::StorageFull, "out.jsonl");
    assert!(!pod.pvc.join("out.jsonl").exists());
    pod.worker.limit_file_size(None);
    success(pod.plugin.run("again", job.finalize(None)));
    assert_whole(&pod.read("out.jsonl"), 4);
    assert_keeps(&pod.read("out.jsonl"), &chunks);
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
