//! Adapters, blends, new revisions and embeddings.

use serde_json::{Value, json};
use warmset_core::{
    Failure, Footprint, PromptResult, Reason, Report, Revisions, Start, Work, Workload,
};
use warmset_crds::{Attempt, GpuMemory, Phase};

use super::cluster::Cluster;
use super::objects::{self, MODEL};
use super::{priority, profiles};
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");
const GIB: u64 = 1 << 30;

fn adapted(adapter: &str) -> Value {
    json!({"model": {"uri": MODEL, "adapter": {"uri": adapter}}})
}

fn blended(alpha: f64) -> Value {
    json!({"model": {"uri": MODEL, "blend": {"uri": "hf://org/other", "alpha": alpha}}})
}

fn at(revision: &str) -> Value {
    json!({"model": {"uri": format!("{MODEL}@{revision}")}})
}

fn with_everything() -> Value {
    let mut spec = blended(0.25);
    spec["model"]["adapter"] = json!({"uri": "hf://org/adapter"});
    spec
}

fn every_revision() -> Revisions {
    Revisions {
        model: "commit".to_owned(),
        blend: Some("blended".to_owned()),
        adapter: Some("adapted".to_owned()),
    }
}

/// Two GPUs that each have room for four models.
fn roomy() -> Cluster {
    let mut cluster = Cluster::new(&["a", "b"]);
    for gpu in ["a.0", "b.0"] {
        cluster.edit_status(gpu, |status| status.max_resident_models = Some(4));
    }
    cluster
}

/// Runs one more job to its end, and returns its last attempt.
fn run(cluster: &mut Cluster, spec: &Value) -> Attempt {
    let name = format!("job-{}", cluster.jobs.iter().count());
    cluster.submit_with(("team", &name), spec);
    cluster.run_to_end(("team", &name));
    let attempts = &cluster.status(("team", &name)).attempts;
    attempts.last().unwrap().clone()
}

fn only_work(cluster: &Cluster) -> Work {
    let tasks = cluster.tasks.all();
    assert_eq!(tasks.len(), 1);
    tasks[0].spec.work.clone()
}

fn resident(cluster: &Cluster, gpu: &str) -> Vec<String> {
    let status = cluster.gpus.get(("", gpu)).unwrap().status.as_ref();
    let models = status.unwrap().resident_models.iter();
    models.map(|model| model.variant().name()).collect()
}

#[test]
fn adapters_of_one_base_all_find_it_warm() {
    let mut cluster = roomy();
    let first = run(&mut cluster, &adapted("hf://org/first"));
    for spec in [adapted("hf://org/second"), json!({}), adapted("s3://b/c")] {
        let attempt = run(&mut cluster, &spec);
        assert_eq!(attempt.worker, first.worker);
        assert_eq!(attempt.start, Some(Start::Warm));
        assert!(attempt.why.ends_with("holds the model"), "{}", attempt.why);
    }
}

#[test]
fn each_blend_is_a_model_of_its_own_and_a_sweep_takes_the_memory_of_one() {
    let mut cluster = roomy();
    let attempts = [0.25, 0.25, 0.5].map(|alpha| run(&mut cluster, &blended(alpha)));
    let loads = attempts.each_ref().map(|a| (a.start.unwrap(), a.in_place));
    let (cold, warm) = (Start::Cold, Start::Warm);
    assert_eq!(loads, [(cold, false), (warm, false), (cold, true)]);
    assert_eq!(resident(&cluster, &attempts[0].gpus[0]).len(), 1);
}

#[test]
fn a_new_revision_replaces_the_old_unless_both_are_in_use() {
    let mut cluster = roomy();
    let mut elsewhere = json!({"model": {"uri": "hf://org/else"}, "placement": {"gpus": ["a.0"]}});
    run(&mut cluster, &elsewhere);
    elsewhere["model"] = at("v1")["model"].take();
    elsewhere["placement"]["gpus"][0] = "b.0".into();
    let old = run(&mut cluster, &elsewhere);

    let new = run(&mut cluster, &at("v2"));
    assert!(new.in_place && new.worker == old.worker, "{new:?}");
    assert_eq!(resident(&cluster, "b.0"), ["org/model@v2"]);

    let starts = ["v1", "v2", "v1"].map(|revision| run(&mut cluster, &at(revision)).start.unwrap());
    assert_eq!(starts, [Start::Cold, Start::Warm, Start::Warm]);
}

#[test]
fn a_batch_runs_every_range_with_what_it_pinned_and_shows_it() {
    let mut cluster = roomy();
    cluster.submit_batch(JOB, &with_everything());
    cluster.run_for(5);
    let tasks = cluster.tasks.all();
    assert!(tasks.iter().any(|task| task.range().is_some()));
    for work in tasks.iter().map(|task| &task.spec.work) {
        assert_eq!(work.pinned_revisions(), Some(every_revision()));
        assert!(work.adapter.is_some() && work.blend.is_some());
    }
    cluster.run_to_end(JOB);
    let model = cluster.status(JOB).model.as_ref().unwrap();
    assert_eq!(model.revisions(), Some(every_revision()));
}

/// A job of two prompts runs again, after a preemption that left it with these answers.
fn resumed(answered: &'static [u64]) -> Cluster {
    const URGENT: Id = ("team", "urgent");
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.outcome = None;
    cluster.behaviour.answered_when_preempted = Some(answered);
    let mut spec = with_everything();
    spec["input"] = json!({"prompts": ["one", "two"]});
    cluster.submit_with(JOB, &spec);
    cluster.run_for(2);
    cluster.submit_with(URGENT, &priority::at("Critical"));
    cluster.run_for(1);
    cluster.jobs.remove(URGENT);
    cluster.settle();
    assert_eq!(cluster.preemptions(JOB), 1);
    cluster
}

#[test]
fn prompts_are_held_to_their_revisions_only_once_answers_are_kept() {
    assert_eq!(only_work(&resumed(&[])).pinned_revisions(), None);
    let pinned = only_work(&resumed(&[0])).pinned_revisions();
    assert_eq!(pinned, Some(every_revision()));
}

#[test]
fn prompts_are_all_answered_again_if_their_revisions_are_gone() {
    let mut cluster = resumed(&[0]);
    let [task] = cluster.tasks.all().try_into().unwrap();
    cluster.tasks.edit(id(&task), |task| {
        let failure = Failure::new(Reason::ModelChanged, "it was overwritten");
        task.status = Some(Report::failed(failure));
    });
    cluster.run_for(6);
    let work = only_work(&cluster);
    assert_eq!((work.prompts.len(), work.pinned_revisions()), (2, None));
    assert_eq!(cluster.status(JOB).retries, None);
}

#[test]
fn the_claims_of_an_adapter_and_of_a_blend_are_mounted_read_only() {
    let blend = json!({"model": {"uri": MODEL, "blend": {"uri": "pvc://data/b", "alpha": 0.5}}});
    for spec in [adapted("pvc://data/adapter"), blend] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.behaviour.outcome = None;
        cluster.submit_with(JOB, &spec);
        cluster.run_for(1);
        cluster.assert_job(JOB, Phase::Pending, "ClaimNotFound", "data");

        profiles::create_claim(&mut cluster, "ReadWriteMany", &[]);
        cluster.run_for(1);
        let claims = json!(cluster.tasks.all()[0].spec.profile.pvcs);
        assert_eq!(claims, json!([{"name": "data", "writable": false}]));
    }
}

#[test]
fn a_fallback_keeps_the_jobs_adapter_and_blend() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.outcome = None;
    give_memory(&mut cluster, 4 * GIB);
    let mut spec = with_everything();
    spec["model"]["gpuMemory"] = "8Gi".into();
    spec["model"]["fallbacks"] = json!([{"quantization": "Q4_0", "quality": 0.9}]);
    cluster.submit_with(JOB, &spec);
    cluster.run_for(2);

    let work = only_work(&cluster);
    assert_eq!(work.variant().name(), "org/model:Q4_0");
    assert!(work.adapter.is_some() && work.blend.is_some());
}

fn give_memory(cluster: &mut Cluster, total_bytes: u64) {
    cluster.edit_status("a.0", |status| {
        status.memory = Some(GpuMemory {
            total_bytes,
            free_bytes: total_bytes,
            used_by_others_bytes: 0,
        });
    });
}

#[test]
fn a_bad_adapter_or_blend_fails_its_job_at_once_and_costs_no_worker() {
    for reason in [Reason::InvalidAdapter, Reason::InvalidBlend] {
        let mut cluster = Cluster::new(&["a"]);
        let keyed = json!({"secretName": "keys"});
        let before = run(&mut cluster, &keyed);

        let failure = Failure::new(reason.clone(), "it does not match");
        cluster.behaviour.outcome = Some(Report::failed(failure));
        let mut spec = with_everything();
        spec["secretName"] = "keys".into();
        cluster.submit_with(JOB, &spec);
        cluster.run_to_end(JOB);
        cluster.assert_job(JOB, Phase::Failed, reason.as_str(), "it does not match");
        assert_eq!(cluster.status(JOB).attempts.len(), 1);

        cluster.behaviour.outcome = Some(objects::answered());
        assert_eq!(run(&mut cluster, &keyed).worker, before.worker);
    }
}

#[test]
fn an_adapter_that_is_too_large_holds_up_no_other_job_for_its_base() {
    const PLAIN: Id = ("team", "plain");
    let mut cluster = Cluster::new(&["a"]);
    give_memory(&mut cluster, 4 * GIB);
    cluster.behaviour.outcome = Some(Report {
        footprint: Some(Footprint {
            weight_bytes: 5 * GIB,
            ..Footprint::default()
        }),
        ..Report::failed(Failure::new(Reason::InsufficientGpuMemory, "too large"))
    });
    cluster.submit_with(JOB, &adapted("hf://org/huge"));
    // It is there before the refusal, which it would otherwise take for hearsay.
    cluster.submit_with(PLAIN, &json!({"suspend": true}));
    cluster.run_for(30);
    cluster.assert_job(JOB, Phase::Pending, "InsufficientGpuMemory", "5120 MiB");

    cluster.behaviour.outcome = Some(objects::answered());
    cluster.patch(PLAIN, &json!({"suspend": false}));
    cluster.run_for(5);
    assert_eq!(cluster.status(PLAIN).phase, Phase::Succeeded);
}

#[test]
fn an_embedding_job_says_so_and_gets_its_vectors() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.outcome = None;
    cluster.submit_with(JOB, &json!({"workload": "Embedding"}));
    cluster.run_for(2);
    assert_eq!(only_work(&cluster).workload, Workload::Embedding);
    cluster.assert_job(JOB, Phase::Running, "Generating", "embedding on a.0");

    cluster.behaviour.outcome = Some(Report {
        results: vec![PromptResult::embedded(0, &[0.6, -0.8])],
        ..objects::answered()
    });
    cluster.run_to_end(JOB);
    let results = json!(cluster.status(JOB).results);
    assert_eq!(results, json!([{"index": 0, "embedding": [0.6, -0.8]}]));
}
