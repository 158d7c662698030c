//! Jobs that name no runtime, and that the built-in engine cannot run.

use jiff::SignedDuration;
use serde_json::{Value, from_value, json};
use warmset_core::{BatchReport, Failure, Footprint, Pinned, Reason, Report, Stage, Start};
use warmset_crds::Phase;

use super::cluster::Cluster;
use super::node::revisions;
use super::objects;
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");
const NEXT: Id = ("team", "next");
const NEED: &str = "the built-in engine does not run the architecture";

/// A cluster whose default runtime has these fields.
pub fn with_default(fields: &Value) -> Cluster {
    let mut cluster = Cluster::new(&["a"]);
    let mut spec = json!({
        "image": "server:1",
        "command": ["serve", "$(modelPath)", "$(port)", "$(gpus)", "$(quantization)", "$(toolParser)"],
        "workloads": ["LlmInference"],
        "readsGguf": false,
    });
    (spec.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    let runtime = json!({"metadata": {"name": "server"}, "spec": spec});
    (cluster.runtimes).create(from_value(runtime).unwrap(), cluster.now);
    cluster.set("defaultRuntime", "server");
    cluster
}

pub fn refusal(weight_bytes: u64) -> Report {
    Report {
        needs_runtime: Some(NEED.to_owned()),
        footprint: Some(Footprint {
            weight_bytes,
            ..Footprint::default()
        }),
        ..Report::failed(Failure::new(Reason::UnsupportedModel, "it is too new"))
    }
}

/// Ends the job's first task, which must be for the built-in engine, and runs on.
pub fn end_first_task(cluster: &mut Cluster, report: Report) {
    cluster.behaviour.start = SignedDuration::from_hours(1);
    cluster.settle();
    let [task] = cluster.tasks.all().try_into().unwrap();
    assert_eq!(task.spec.work.runtime, None);
    (cluster.tasks).edit(id(&task), |task| task.status = Some(report));
    cluster.behaviour.start = SignedDuration::ZERO;
    cluster.settle();
}

fn model(field: &str, value: &Value) -> Value {
    json!({"model": {"uri": objects::MODEL, field: value}})
}

#[track_caller]
fn assert_ran_on(cluster: &Cluster, job: Id, runtime: &str, why: &str) {
    cluster.assert_job(job, Phase::Succeeded, "Succeeded", "");
    let shown = cluster.status(job).runtime.as_ref().unwrap();
    assert!(
        shown.name == runtime && shown.why.contains(why),
        "{shown:?}"
    );
    let image = cluster.only_pod().spec.unwrap().containers.remove(0).image;
    assert_eq!(image.unwrap() == "server:1", runtime == "server");
}

fn with_refused_model() -> Cluster {
    let mut cluster = with_default(&json!({}));
    cluster.submit_with(JOB, &json!({"retryLimit": 0}));
    end_first_task(&mut cluster, refusal(1));
    cluster
}

#[test]
fn a_refused_model_runs_on_the_default_runtime_with_no_retry_and_no_wait() {
    let cluster = with_refused_model();
    assert_ran_on(&cluster, JOB, "server", NEED);
    assert_eq!(
        cluster.attempts(JOB),
        ["a.0 RuntimeChosen", "a.0 Succeeded"]
    );
    assert_eq!(cluster.warnings(), [""; 0]);
}

#[test]
fn the_status_names_the_engine_of_every_job() {
    for (fields, runtime, why) in [
        (json!({}), "builtin", "first choice"),
        (json!({"runtime": "builtin"}), "builtin", "spec.runtime"),
        (json!({"runtime": "server"}), "server", "spec.runtime"),
        (
            model("quantization", &json!("q8_0")),
            "builtin",
            "first choice",
        ),
        (
            model("quantization", &json!("fp8")),
            "server",
            "quantization",
        ),
        (
            model("parsers", &json!({"tools": "hermes"})),
            "server",
            "model.parsers",
        ),
    ] {
        let mut cluster = with_default(&json!({}));
        cluster.submit_with(JOB, &fields);
        cluster.run_for(1);
        assert_ran_on(&cluster, JOB, runtime, why);
        assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
    }
}

#[test]
fn the_next_job_for_the_model_finds_the_runtimes_worker_warm_even_after_a_restart() {
    for restarts in [false, true] {
        let mut cluster = with_refused_model();
        if restarts {
            cluster.edit_status("a.0", |it| it.resident_models[0].needs_runtime = true);
            cluster.restart_operator();
        }
        cluster.submit(NEXT);
        cluster.run_for(1);
        assert_ran_on(&cluster, NEXT, "server", "built-in engine");
        let [attempt] = &cluster.status(NEXT).attempts[..] else {
            panic!("{:?}", cluster.attempts(NEXT));
        };
        assert_eq!(attempt.start, Some(Start::Warm));
    }
}

#[test]
fn a_job_that_the_built_in_engine_may_run_is_not_sent_after_another() {
    let other_team = ("other", "job");
    let mut cluster = with_refused_model();
    cluster.submit(other_team);
    cluster.run_for(1);
    assert_ran_on(&cluster, other_team, "builtin", "");

    let mut cluster = with_default(&json!({}));
    cluster.submit_with(JOB, &json!({"runtime": "server"}));
    cluster.run_for(1);
    cluster.submit(NEXT);
    cluster.run_for(1);
    assert_ran_on(&cluster, NEXT, "builtin", "");

    let mut cluster = with_default(&json!({"command": ["serve", "$(adapterPath)"]}));
    cluster.submit_with(JOB, &model("adapter", &json!({"uri": "hf://org/adapter"})));
    end_first_task(&mut cluster, refusal(1));
    assert_ran_on(&cluster, JOB, "server", NEED);
    cluster.submit(NEXT);
    cluster.run_for(1);
    assert_ran_on(&cluster, NEXT, "builtin", "");
}

#[test]
fn a_job_that_cannot_be_sent_fails_with_the_cause_and_the_fix() {
    let blend = json!({"uri": "hf://org/other", "alpha": 0.5});
    for (default, fields, fix) in [
        ("", json!({}), "the chart's defaultRuntime"),
        (
            "server",
            json!({"runtime": "builtin"}),
            "remove spec.runtime",
        ),
        ("server", model("blend", &blend), "remove model.blend"),
        (
            "server",
            model("quantization", &json!("Q8_0")),
            "Q8_0 is for the built-in",
        ),
        (
            "server",
            model("uri", &json!("hf://a/b/c.gguf")),
            "does not read GGUF",
        ),
        (
            "server",
            model("contextLength", &json!(9)),
            "$(contextLength)",
        ),
    ] {
        let mut cluster = with_default(&json!({}));
        cluster.set("defaultRuntime", default);
        cluster.submit_with(JOB, &fields);
        end_first_task(&mut cluster, refusal(1));
        for words in ["it is too new", fix] {
            cluster.assert_job(JOB, Phase::Failed, "UnsupportedModel", words);
        }
    }
}

#[test]
fn a_setting_that_no_runtime_applies_fails_the_job_before_it_has_a_gpu() {
    let adapter = json!({"uri": objects::MODEL, "adapter": {"uri": "hf://org/adapter"}});
    let wide = json!({"gpusPerWorker": 2});
    for (default, fields, fix) in [
        ("", wide.clone(), "the chart's defaultRuntime"),
        ("server", wide, "$(gpus)"),
        (
            "server",
            model("parsers", &json!({"reasoning": "qwen3"})),
            "$(reasoningParser)",
        ),
        (
            "",
            json!({"runtime": "server", "model": adapter}),
            "$(adapterPath)",
        ),
    ] {
        let mut cluster = with_default(&json!({"command": ["serve"]}));
        cluster.set("defaultRuntime", default);
        cluster.submit_with(JOB, &fields);
        cluster.run_for(1);
        cluster.assert_job(JOB, Phase::Failed, "UnsupportedByRuntime", fix);
        cluster.assert_empty();
    }
}

#[test]
fn a_job_waits_for_a_default_runtime_that_does_not_exist_yet() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.set("defaultRuntime", "server");
    cluster.submit(JOB);
    end_first_task(&mut cluster, refusal(1));
    cluster.run_for(1);
    cluster.assert_job(JOB, Phase::Pending, "RuntimeNotFound", "server");
}

#[test]
fn a_batch_with_tools_is_prepared_again_on_the_default_runtime_if_there_is_one() {
    for (default, runtime, prepared) in [("server", "server", 2), ("", "builtin", 1)] {
        let mut cluster = with_default(&json!({}));
        cluster.set("defaultRuntime", default);
        cluster.storage.requests = 10;
        cluster.submit_batch(JOB, &json!({"retryLimit": 0}));
        cluster.behaviour.start = SignedDuration::from_hours(1);
        cluster.settle();
        let revisions = revisions(&cluster.tasks.all()[0].spec.work);
        let report = Report {
            stage: Stage::Finished,
            needs_runtime: Some("line 3 has tools".to_owned()),
            batch: Some(BatchReport {
                pinned: Some(Pinned::new(revisions, "version".to_owned(), 10)),
                ..BatchReport::default()
            }),
            ..Report::default()
        };
        end_first_task(&mut cluster, report);
        cluster.run_to_end(JOB);
        assert_ran_on(&cluster, JOB, runtime, "line 3 has tools");
        let attempts = cluster.status(JOB).attempts.iter();
        let steps = attempts.filter(|it| it.step.as_deref() == Some("Prepare"));
        assert_eq!(steps.count(), prepared);

        // The requests needed the runtime, and the model did not.
        cluster.submit(NEXT);
        cluster.run_for(1);
        assert_ran_on(&cluster, NEXT, "builtin", "");
    }
}
