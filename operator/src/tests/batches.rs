//! Jobs with an input file that go well, and how they share GPUs.

use jiff::SignedDuration;
use serde_json::json;
use warmset_core::Requests;
use warmset_crds::{BatchRecord, Phase};

use super::cluster::Cluster;
use super::storage::OUTPUT;
use crate::meta::Id;

const JOB: Id = ("team", "batch");
const SECOND: Id = ("team", "second");

#[test]
fn a_batch_is_prepared_answered_and_published_and_counts_everything_once() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(40);
    cluster.assert_job(JOB, Phase::Running, "Generating", "");
    let status = cluster.status(JOB);
    let progress = status.progress.clone().unwrap();
    assert_eq!(
        (progress.workers, progress.requests_per_second),
        (1, Some(100.0))
    );
    assert_eq!(u64::from(progress.percent), status.requests.completed / 100);
    let left = cluster
        .now
        .duration_until(progress.expected_finish.unwrap().0);
    assert!((55..65).contains(&left.as_secs()), "{left}");
    let open = cluster.tasks.all().into_iter().filter(|t| !t.is_finished());
    assert_eq!(open.count(), 2, "the next range is queued");

    cluster.restart_operator();
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "10000 of 10000");
    let status = cluster.status(JOB);
    assert_eq!(status.output.as_ref().unwrap().uri, OUTPUT);
    assert_eq!((status.usage.prompt_tokens, &status.batch), (30_000, &None));
    assert_eq!(
        status.model.as_ref().unwrap().revision.as_deref(),
        Some("commit")
    );
    assert_eq!(
        status.attempts.last().unwrap().step.as_deref(),
        Some("Finalize")
    );
    assert_eq!(
        cluster.storage.published,
        [(OUTPUT.to_owned(), status.requests)]
    );
    assert_eq!(cluster.storage.answered.values().sum::<u64>(), 10_000);
    assert_eq!(cluster.tasks.all(), []);
    let reasons: Vec<_> = cluster.events.iter().map(|event| &event.reason).collect();
    assert_eq!(reasons, ["Prepared", "Succeeded"]);
}

#[test]
fn gpus_at_three_to_one_reach_nine_tenths_of_their_summed_speed_in_few_writes() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.storage.speeds.insert("b.0".to_owned(), 300);
    cluster.storage.requests = 400 * 120;
    cluster.submit_batch(JOB, &json!({"parallelism": 2}));
    let seconds = cluster.run_to_end(JOB);

    assert!(seconds * 9 <= 120 * 10, "{seconds} s");
    assert!(cluster.log.len() < 180, "{:#?}", cluster.log);
}

#[test]
fn a_gpu_that_falls_silent_is_relieved_and_does_not_get_to_publish() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.submit_batch(JOB, &json!({"parallelism": 2}));
    cluster.run_for(40);
    cluster.storage.speeds.insert("a.0".to_owned(), 0);
    let seconds = cluster.run_to_end(JOB);

    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert!(seconds < 40, "{seconds} s");
    let status = cluster.status(JOB);
    assert_eq!(status.attempts.last().unwrap().gpus, ["b.0"]);
    assert_eq!(status.usage.prompt_tokens, 30_000);
}

#[test]
fn parallelism_can_change_while_the_job_runs_and_the_fastest_gpu_stays() {
    let mut cluster = Cluster::new(&["a", "b", "c"]);
    cluster.storage.speeds.insert("b.0".to_owned(), 300);
    cluster.storage.requests = 100_000;
    cluster.submit_batch(JOB, &json!({}));
    for (parallelism, gpus) in [
        (1, &["a.0"][..]),
        (3, &["a.0", "b.0", "c.0"]),
        (1, &["b.0"]),
    ] {
        cluster.patch(JOB, &json!({"parallelism": parallelism}));
        cluster.run_for(30);
        assert_eq!(cluster.gpus_of(JOB), gpus);
        let progress = cluster.status(JOB).progress.as_ref();
        assert_eq!(progress.unwrap().workers, parallelism);
    }
}

#[test]
fn a_range_goes_only_where_the_job_may_still_run() {
    let mut cluster = Cluster::new(&["a", "b", "c"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(10);
    (cluster.gpus).edit(("", "a.0"), |gpu| gpu.spec.unschedulable = true);
    cluster.run_for(25);
    assert_eq!(cluster.gpus_of(JOB), ["b.0"]);
    cluster.patch(JOB, &json!({"placement": {"gpus": ["c.0"]}}));
    cluster.run_for(25);
    assert_eq!(cluster.gpus_of(JOB), ["c.0"]);
}

#[test]
fn another_job_gets_its_turn_within_two_ranges_whatever_its_namespace_or_policy() {
    for (namespace, policy) in [
        ("team", "Fastest"),
        ("other", "Fastest"),
        ("team", "LeastLoaded"),
        ("other", "Residency"),
    ] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.submit_batch(JOB, &json!({}));
        cluster.run_for(15);
        let inline = (namespace, "inline");
        cluster.submit_with(inline, &json!({"placement": {"policy": policy}}));
        assert!(cluster.run_to_end(inline) <= 21, "{namespace} {policy}");
        cluster.run_to_end(JOB);
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    }
}

#[test]
fn two_batches_split_the_gpus_evenly_and_then_keep_them() {
    let mut cluster = Cluster::new(&["a", "b", "c", "d"]);
    cluster.storage.requests = 1_000_000;
    for job in [JOB, SECOND] {
        cluster.submit_batch(job, &json!({"parallelism": 4}));
        cluster.run_for(60);
    }
    let shares = [JOB, SECOND].map(|job| cluster.gpus_of(job));
    assert_eq!(shares.each_ref().map(Vec::len), [2, 2]);
    for _ in 0..60 {
        cluster.run_for(1);
        assert_eq!([JOB, SECOND].map(|job| cluster.gpus_of(job)), shares);
    }
}

#[test]
fn two_batches_take_turns_on_one_gpu_that_are_long_enough_to_pay_for_their_loads() {
    for (other, load_seconds) in [(SECOND, 0), (("other", "batch"), 30)] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.storage.requests = 1_000_000;
        cluster.storage.load = SignedDuration::from_secs(load_seconds);
        for job in [JOB, other] {
            cluster.submit_batch(job, &json!({}));
        }
        cluster.run_for(1000);
        let done = [JOB, other].map(|job| cluster.status(job).requests.completed);
        assert!(done.iter().all(|&done| done > 35_000), "{done:?}");
    }
}

#[test]
fn failed_requests_are_judged_at_the_end_by_the_jobs_own_limit() {
    for (limit, phase, reason) in [
        (30, Phase::Succeeded, "Succeeded"),
        (29, Phase::Failed, "TooManyFailedRequests"),
    ] {
        let mut cluster = Cluster::new(&["a"]);
        (cluster.storage.requests, cluster.storage.failed_percent) = (1000, 30);
        cluster.submit_batch(JOB, &json!({"maxFailedPercent": limit}));
        cluster.run_to_end(JOB);

        let (uri, requests) = &cluster.storage.published[0];
        cluster.assert_job(
            JOB,
            phase,
            reason,
            &format!("700 of 1000 requests, in {uri}"),
        );
        assert_eq!(uri == OUTPUT, phase == Phase::Succeeded);
        assert_eq!(&cluster.status(JOB).output.as_ref().unwrap().uri, uri);
        assert_eq!(
            *requests,
            Requests {
                total: 1000,
                completed: 700,
                failed: 300
            }
        );
    }
}

#[test]
fn a_job_on_more_gpus_than_its_record_has_room_for_still_counts_everything_once() {
    let names: Vec<_> = (0..2 * BatchRecord::MAX_DONE + 20)
        .map(|n| format!("n{n}"))
        .collect();
    let mut cluster = Cluster::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    // Every other GPU answers nothing, and so leaves a hole.
    for (name, speed) in names.iter().zip([0, 100].into_iter().cycle()) {
        cluster.storage.speeds.insert(format!("{name}.0"), speed);
    }
    cluster.storage.requests = 40_000;
    cluster.submit_batch(JOB, &json!({"parallelism": names.len()}));
    let mut most_spans = 0;
    for _ in 0..25 {
        cluster.run_for(1);
        let record = cluster.jobs.get(JOB).unwrap().batch_record();
        most_spans = most_spans.max(record.done.len());
        assert!(record.counted.len() <= BatchRecord::MAX_COUNTED);
    }

    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert!((BatchRecord::MAX_DONE - 1..=BatchRecord::MAX_DONE).contains(&most_spans));
    assert_eq!(cluster.status(JOB).usage.prompt_tokens, 3 * 40_000);
}
