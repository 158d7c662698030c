//! The number of GPUs that a job gets before its runtime has measured the model.

use jiff::SignedDuration;
use serde_json::{Value, json};
use warmset_core::{BatchReport, Failure, Footprint, Heads, Pinned, Reason, Report, Stage};
use warmset_crds::Allocation::Exclusive;
use warmset_crds::Phase;

use super::wide_jobs::{cluster_of, finish, refuse, too_large, width, widths, with_runtime};
use super::{node, objects, routing};
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");
const NEXT: Id = ("team", "next");

#[test]
fn a_job_that_is_sent_to_the_default_runtime_gets_gpus_for_its_overhead_too() {
    let runtime = json!({"footprint": {"overheadMiB": 3072}});
    let mut cluster = with_runtime(Exclusive, 4, &runtime);
    cluster.submit(JOB);
    let report = Report {
        footprint: too_large(76).footprint,
        ..routing::refusal(0)
    };
    refuse(&mut cluster, report);
    finish(&mut cluster);
    assert_eq!(widths(&cluster, JOB), [1, 4]);

    // It is sent there by what the first job has shown.
    cluster.submit(NEXT);
    finish(&mut cluster);
    assert_eq!(widths(&cluster, NEXT), [4]);
}

#[test]
fn a_gguf_fallback_goes_before_more_gpus_only_if_the_default_runtime_reads_it() {
    let gguf = "hf://org/small/model.gguf";
    let model = json!({
        "uri": objects::MODEL,
        "parsers": {"tools": "hermes"},
        "fallbacks": [{"uri": gguf, "quality": 0.9}],
    });
    for (reads_gguf, uri, gpus) in [(false, objects::MODEL, 2), (true, gguf, 1)] {
        let mut cluster = with_runtime(Exclusive, 4, &json!({"readsGguf": reads_gguf}));
        cluster.submit_with(JOB, &json!({"model": model}));
        refuse(&mut cluster, too_large(60));
        cluster.run_for(3);
        let [task] = cluster.tasks.all().try_into().unwrap();
        assert_eq!(task.spec.work.model, uri.parse().unwrap());
        assert_eq!(task.spec.gpus.len(), gpus);
    }
}

/// The refusal of a model whose heads divide by 1, 2, 5 and 10.
fn uneven_heads(weight_bytes: u64) -> Report {
    let heads = Some(Heads {
        query: 40,
        key_value: 10,
    });
    Report {
        footprint: Some(Footprint {
            weight_bytes,
            heads,
            ..Footprint::default()
        }),
        ..Report::failed(Failure::new(Reason::InvalidRequest, "it cannot be split"))
    }
}

fn stated_memory() -> Value {
    json!({"retryLimit": 0, "model": {"uri": objects::MODEL, "gpuMemory": "100Gi"}})
}

#[test]
fn a_guessed_number_of_gpus_that_does_not_divide_the_heads_is_chosen_again() {
    // A runtime with no rule for its footprint reports only the heads.
    for weight_bytes in [28 << 30, 0] {
        let mut cluster = cluster_of(Exclusive, 8);
        cluster.submit_with(JOB, &stated_memory());
        refuse(&mut cluster, uneven_heads(weight_bytes));
        finish(&mut cluster);
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
        assert_eq!(widths(&cluster, JOB), [4, 5]);
        assert_eq!(cluster.warnings(), [""; 0]);
    }
}

#[test]
fn a_batch_drops_all_its_tasks_for_a_wrong_guess() {
    let mut cluster = cluster_of(Exclusive, 8);
    let mut fields = stated_memory();
    fields["parallelism"] = json!(2);
    cluster.storage.requests = 1_000_000;
    cluster.submit_batch(JOB, &fields);
    cluster.behaviour.start = SignedDuration::from_hours(1);
    cluster.settle();
    let [prepare] = cluster.tasks.all().try_into().unwrap();
    let revisions = node::revisions(&prepare.spec.work);
    let prepared = Report {
        stage: Stage::Finished,
        batch: Some(BatchReport {
            pinned: Some(Pinned::new(revisions, "version".to_owned(), 1_000_000)),
            ..BatchReport::default()
        }),
        ..Report::default()
    };
    refuse(&mut cluster, prepared);
    let ranges = cluster.tasks.all();
    assert!(ranges.len() > 1);
    (cluster.tasks).edit(id(&ranges[0]), |task| task.status = Some(uneven_heads(1)));
    cluster.run_for(3);
    let mut widths: Vec<_> = cluster.tasks.iter().map(|it| it.spec.gpus.len()).collect();
    widths.dedup();
    assert_eq!(widths, [5]);
}

#[test]
fn a_wrong_guess_is_not_tried_again_and_a_stated_number_is_the_users_fault() {
    let mut cluster = cluster_of(Exclusive, 4);
    cluster.submit_with(JOB, &stated_memory());
    refuse(&mut cluster, uneven_heads(1));
    finish(&mut cluster);
    cluster.assert_job(JOB, Phase::Pending, "InsufficientGpuMemory", "needs 5 GPUs");

    let mut cluster = cluster_of(Exclusive, 4);
    cluster.submit_with(NEXT, &width(4));
    refuse(&mut cluster, uneven_heads(1));
    cluster.assert_job(NEXT, Phase::Failed, "InvalidRequest", "cannot be split");
}
