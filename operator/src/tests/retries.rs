//! Jobs with an input file whose tasks fail.

use serde_json::json;
use warmset_core::limits::MAX_MESSAGE_BYTES;
use warmset_core::{Failure, Range, Reason, Step};
use warmset_crds::{InferenceTask, Phase};

use super::cluster::Cluster;
use super::storage::OUTPUT;
use crate::meta::{Id, id};

const JOB: Id = ("team", "batch");

fn failure(reason: Reason) -> Failure {
    Failure::new(reason, "the cause")
}

fn is_finalize(task: &InferenceTask) -> bool {
    matches!(task.step(), Some(Step::Finalize { .. }))
}

fn answered(cluster: &Cluster) -> u64 {
    cluster.storage.answered.values().sum()
}

#[test]
fn each_range_has_its_own_retries_and_nothing_committed_is_answered_again() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.storage.requests = 40_000;
    cluster.submit_batch(JOB, &json!({"parallelism": 2, "retryLimit": 1}));
    for _ in 0..4 {
        cluster.run_for(40);
        for pod in cluster.pods.all() {
            cluster.pods.remove(id(&pod));
        }
        cluster.settle();
        cluster.assert_job(JOB, Phase::Pending, "WorkerLost", "retrying in 2s");
    }
    cluster.run_to_end(JOB);

    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!(answered(&cluster), 40_000);
    assert_eq!(cluster.status(JOB).usage.prompt_tokens, 120_000);
}

#[test]
fn a_task_that_vanishes_costs_only_a_look_at_what_it_committed() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({"retryLimit": 0}));
    cluster.run_for(25);
    for task in cluster.tasks.all() {
        cluster.tasks.remove(id(&task));
    }
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!(answered(&cluster), 10_000);
    assert_eq!(cluster.status(JOB).usage.prompt_tokens, 30_000);
}

#[test]
fn a_range_that_always_fails_stops_the_job_which_publishes_what_was_done() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.storage.fails = |task, next| {
        let is_near = |end| (3000..3100).contains(&next) && end > 3000;
        (task.range().is_some_and(|range| is_near(range.end))).then(|| failure(Reason::DeviceError))
    };
    cluster.submit_batch(JOB, &json!({"parallelism": 2, "retryLimit": 2}));
    cluster.run_to_end(JOB);

    cluster.assert_job(
        JOB,
        Phase::Failed,
        "DeviceError",
        "since retryLimit is 2: the cause",
    );
    let status = cluster.status(JOB);
    assert_eq!(status.attempts.iter().filter(|a| a.has_failed()).count(), 3);
    assert_eq!(status.requests.completed, answered(&cluster));
    let uri = &status.output.as_ref().unwrap().uri;
    assert!(uri.starts_with("s3://bucket/out.partial-"), "{uri}");
    assert_eq!(cluster.tasks.all(), []);
}

#[test]
fn a_users_mistake_fails_an_unprepared_job_at_once_with_no_output() {
    for reason in [Reason::OutputExists, Reason::StorageAccessDenied] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.storage.fails = match reason {
            Reason::OutputExists => |_, _| Some(failure(Reason::OutputExists)),
            _ => |_, _| Some(failure(Reason::StorageAccessDenied)),
        };
        cluster.submit_batch(JOB, &json!({}));
        cluster.settle();
        cluster.assert_job(JOB, Phase::Failed, reason.as_str(), "the cause");
        assert_eq!(cluster.status(JOB).output, None);
    }
}

#[test]
fn a_full_volume_holds_the_job_with_a_reason_for_as_long_as_it_takes() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({"retryLimit": 0}));
    cluster.run_for(30);
    cluster.storage.fails = |_, _| Some(failure(Reason::StorageFull));
    cluster.log.clear();
    cluster.run_for(1000);
    cluster.assert_job(JOB, Phase::Pending, "StorageFull", "retrying in 1m");
    assert!(cluster.log.len() < 150, "{}", cluster.log.len());

    cluster.storage.fails =
        |task, _| is_finalize(task).then(|| failure(Reason::StorageAccessDenied));
    cluster.run_for(300);
    cluster.assert_job(JOB, Phase::Pending, "StorageAccessDenied", "the cause");
    cluster.storage.fails = |_, _| None;
    cluster.run_to_end(JOB);
    assert_eq!(cluster.status(JOB).output.as_ref().unwrap().uri, OUTPUT);
    assert_eq!(answered(&cluster), 10_000);
}

#[test]
fn a_cancelled_job_that_cannot_publish_ends_and_says_where_its_answers_are() {
    for seconds in [30, 200] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.storage.fails = |task, _| is_finalize(task).then(|| failure(Reason::StorageFull));
        cluster.submit_batch(JOB, &json!({}));
        cluster.run_for(seconds);
        cluster.patch(JOB, &json!({"cancel": true}));
        cluster.run_to_end(JOB);
        let reason = if seconds == 30 {
            "Cancelled"
        } else {
            "StorageFull"
        };
        cluster.assert_job(JOB, Phase::Failed, reason, "kept in s3://bucket/.warmset-");
    }
}

#[test]
fn lines_that_are_found_damaged_at_the_end_are_answered_again_for_a_retry() {
    for (limit, phase, reason, answered) in [
        (1, Phase::Succeeded, "Succeeded", 10_030),
        (0, Phase::Failed, "ResultsMissing", 10_000),
    ] {
        let mut cluster = Cluster::new(&["a"]);
        let damaged = [(10, 20), (9000, 9020)].map(|(first, end)| Range { first, end });
        cluster.storage.damaged = damaged.into();
        cluster.submit_batch(JOB, &json!({"retryLimit": limit}));
        cluster.run_to_end(JOB);
        cluster.assert_job(JOB, phase, reason, "of 10000 requests");
        assert_eq!(cluster.storage.answered["a.0"], answered);
    }
}

#[test]
fn a_job_that_answers_nothing_fails_though_it_allows_any_number_of_failures() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.storage.failed_percent = 100;
    cluster.submit_batch(JOB, &json!({"maxFailedPercent": 100}));
    cluster.run_to_end(JOB);
    let reason = "TooManyFailedRequests";
    cluster.assert_job(JOB, Phase::Failed, reason, "every request failed");
}

#[test]
fn an_output_that_appears_meanwhile_is_left_alone_and_the_answers_go_beside_it() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.storage.fails = |task, _| {
        let is_whole = matches!(task.step(), Some(Step::Finalize { stopped: None, .. }));
        is_whole.then(|| failure(Reason::OutputExists))
    };
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_to_end(JOB);
    let message = "10000 of 10000 requests, in s3://bucket/out.partial-";
    cluster.assert_job(JOB, Phase::Failed, "OutputExists", message);
}

#[test]
fn the_job_stays_under_16_kib_for_a_million_lines_however_many_failures() {
    let names: Vec<_> = (0..64)
        .map(|n| format!("ip-10-0-0-{n}.eu-central-1.compute.internal"))
        .collect();
    let mut cluster = Cluster::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    cluster.storage.requests = 1_000_000;
    (cluster.storage.speeds).extend(names.iter().map(|name| (format!("{name}.0"), 400)));
    cluster.storage.fails = |task, next| {
        let reasons = [
            Reason::CudaOutOfMemory,
            Reason::GpuDegraded,
            Reason::DeviceError,
        ];
        let reason = reasons.get(task.spec.attempt as usize % 7)?.clone();
        let has_begun = next > task.range()?.first;
        has_begun.then(|| Failure::new(reason, "x".repeat(MAX_MESSAGE_BYTES)))
    };
    cluster.submit_batch(JOB, &json!({"parallelism": 64, "retryLimit": 100}));
    let mut largest = 0;
    while !cluster.jobs.get(JOB).unwrap().phase().is_finished() {
        cluster.run_for(1);
        largest = largest.max(json!(cluster.jobs.get(JOB)).to_string().len());
    }

    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "1000000 of 1000000");
    assert!(cluster.events.iter().filter(|event| event.warning).count() > 100);
    // The API server adds about 2 KiB of managed fields.
    assert!(largest < 13 * 1024, "{largest}");
}

#[test]
fn a_range_that_fails_does_not_go_straight_back_to_a_gpu_that_holds_another() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(20);
    cluster.storage.fails = |_, _| Some(failure(Reason::StorageFull));
    cluster.log.clear();
    cluster.run_for(1);
    assert!(
        !cluster
            .log
            .iter()
            .any(|line| line.starts_with("create task"))
    );
    cluster.assert_job(JOB, Phase::Pending, "StorageFull", "retrying in");
}

#[test]
fn a_cancelled_job_ends_even_if_no_worker_can_start_to_publish() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(20);
    cluster.refuses = |write| write.to_string().starts_with("create pod");
    cluster.delete_pod(&cluster.only_pod());
    cluster.patch(JOB, &json!({"cancel": true}));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Failed, "Cancelled", "could not be published");
}

#[test]
fn a_wide_job_that_is_cancelled_waits_for_its_last_commits_and_counts_all_its_usage() {
    let nodes: Vec<_> = (0..60).map(|node| format!("n{node}")).collect();
    let mut cluster = Cluster::new(&nodes.iter().map(String::as_str).collect::<Vec<_>>());
    cluster.storage.requests = 1_000_000;
    cluster.submit_batch(JOB, &json!({"parallelism": 60}));
    cluster.run_for(6);
    cluster.patch(JOB, &json!({"cancel": true}));
    assert!(cluster.run_to_end(JOB) >= 9);
    let status = cluster.status(JOB);
    assert_eq!(
        status.usage.completion_tokens,
        5 * status.requests.completed
    );
}

#[test]
fn a_job_that_succeeds_with_error_lines_shows_their_count_and_the_first() {
    for (failed_percent, first_error) in [(0, None), (5, Some("line 1: too long"))] {
        let mut cluster = Cluster::new(&["a"]);
        (cluster.storage.requests, cluster.storage.failed_percent) = (40, failed_percent);
        cluster.submit_batch(JOB, &json!({}));
        cluster.run_to_end(JOB);
        let status = cluster.status(JOB);
        assert_eq!(status.phase, Phase::Succeeded);
        assert_eq!(status.requests.failed, 40 * failed_percent / 100);
        assert_eq!(status.first_error.as_deref(), first_error);
    }
}

#[test]
fn a_job_whose_tasks_vanish_stops_listing_them_even_if_it_gets_no_gpu() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(25);
    (cluster.gpus).edit(("", "a.0"), |gpu| gpu.spec.unschedulable = true);
    for task in cluster.tasks.all() {
        cluster.tasks.remove(id(&task));
    }
    cluster.run_for(1);
    let status = cluster.status(JOB);
    assert!(status.attempts.iter().all(|it| it.ended_at.is_some()));
    assert_eq!(status.progress.as_ref().unwrap().workers, 0);
}
