//! Jobs that list fallbacks.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, from_value, json};
use warmset_core::{Failure, Footprint, ModelUri, Reason, Report};
use warmset_crds::{GpuMemory, InferenceTask, Oom, Phase};

use super::cluster::Cluster;
use super::objects::{self, MODEL};
use super::priority::at;
use crate::meta::{Id, id};

const JOB: Id = ("team", "job");
const GIB: u64 = 1 << 30;

/// GPUs of 24 GiB, of which `used_gib` hold the workers' models.
fn cluster_of(nodes: &[&str], used_gib: u64) -> Cluster {
    let mut cluster = Cluster::new(nodes);
    for node in nodes {
        set_memory(&mut cluster, &format!("{node}.0"), 24, used_gib);
    }
    cluster
}

fn set_memory(cluster: &mut Cluster, gpu: &str, total_gib: u64, used_gib: u64) {
    cluster.edit_status(gpu, |status| {
        status.memory = Some(GpuMemory {
            total_bytes: total_gib * GIB,
            free_bytes: (total_gib - used_gib) * GIB,
            used_by_others_bytes: 0,
        });
    });
}

/// A spec whose model has these fields, and unless they say otherwise two fallbacks.
fn spec(fields: &Value) -> Value {
    let mut model = json!({"uri": MODEL, "fallbacks": [
        {"quantization": "Q4_0", "quality": 0.5},
        {"quantization": "Q8_0", "quality": 0.9},
    ]});
    (model.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    json!({"model": model})
}

/// The quantization that the status names, and why.
fn variant(cluster: &Cluster) -> (&str, &str) {
    let model = cluster.status(JOB).model.as_ref();
    let Some(variant) = model.and_then(|model| model.variant.as_ref()) else {
        return ("", "");
    };
    let [quantization, why] = [&variant.quantization, &variant.why].map(Option::as_deref);
    (quantization.unwrap_or(""), why.unwrap_or(""))
}

fn changes(cluster: &Cluster) -> usize {
    let events = cluster.events.iter();
    events.filter(|e| e.reason == "VariantChanged").count()
}

fn quantization(task: &InferenceTask) -> &str {
    (task.spec.work.quantization.as_ref()).map_or("", |name| name.as_str())
}

/// Has the first choice run out of memory on two GPUs just now, for another job.
fn cool_down(cluster: &mut Cluster) {
    let oom = Oom {
        namespace: JOB.0.to_owned(),
        model: MODEL.parse::<ModelUri>().unwrap().key(),
        footprint_bytes: 0,
        time: MicroTime(cluster.now),
    };
    for gpu in ["a.0", "b.0"] {
        cluster.edit_status(gpu, |status| status.recent_ooms.push(oom.clone()));
    }
}

fn refusal(weight_gib: u64) -> Report {
    Report {
        footprint: Some(Footprint {
            weight_bytes: weight_gib * GIB,
            ..Footprint::default()
        }),
        ..Report::failed(Failure::new(Reason::InsufficientGpuMemory, "too large"))
    }
}

#[test]
fn two_quantizations_of_one_model_are_two_resident_models() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.edit_status("a.0", |status| status.max_resident_models = Some(4));
    let starts = ["Q8_0", "Q4_0", "q8_0"].map(|name| {
        let job = ("team", name);
        let model = json!({"uri": MODEL, "quantization": name});
        cluster.submit_with(job, &json!({"model": model}));
        cluster.settle();
        json!(cluster.status(job).attempts[0].start)
    });
    assert_eq!(starts, ["Cold", "Cold", "Warm"]);
}

#[test]
fn a_job_that_can_run_as_it_asks_does_and_says_so() {
    let mut cluster = cluster_of(&["a"], 20);
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.settle();
    let shown = &cluster.status(JOB).model.as_ref().unwrap().variant;
    assert_eq!(json!(shown), json!({"uri": MODEL, "quality": 1.0}));
    assert_eq!(changes(&cluster), 0);
}

#[test]
fn each_variant_that_a_worker_finds_too_large_gives_way_to_the_next_best() {
    let mut cluster = cluster_of(&["a"], 0);
    cluster.behaviour.outcome = Some(refusal(30));
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.settle();
    let why = "hf://org/model fits no GPU that the job can have";
    assert_eq!(variant(&cluster), ("Q8_0", why));
    cluster.run_for(2);
    assert_eq!(variant(&cluster).0, "Q4_0");
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_for(4);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!((variant(&cluster).0, changes(&cluster)), ("Q4_0", 2));

    let next = ("team", "next");
    cluster.run_for(10);
    cluster.submit_with(next, &spec(&json!({})));
    cluster.settle();
    assert_eq!(cluster.attempts(next), ["a.0 Succeeded"]);
}

#[test]
fn no_variant_runs_that_is_not_listed_or_is_below_min_quality_or_the_floor() {
    let poor = json!([{"quantization": "Q4_0", "quality": 0.3}]);
    for (fields, runs) in [
        (json!({"fallbacks": []}), false),
        (json!({"minQuality": 0.95}), false),
        (json!({"fallbacks": poor}), false),
        (json!({"fallbacks": poor, "minQuality": 0.3}), true),
    ] {
        let (mut cluster, mut spec) = (cluster_of(&["a"], 0), spec(&fields));
        spec["model"]["gpuMemory"] = json!("30Gi");
        cluster.submit_with(JOB, &spec);
        cluster.run_for(2);
        let (phase, reason) = if runs {
            (Phase::Succeeded, "Succeeded")
        } else {
            (Phase::Pending, "InsufficientGpuMemory")
        };
        cluster.assert_job(JOB, phase, reason, "");
        assert_eq!(changes(&cluster), usize::from(runs), "{fields}");
    }
}

#[test]
fn a_model_that_cools_down_gives_way_and_the_retries_that_it_cost_stay_spent() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.behaviour.cramped = &["a.0", "b.0"];
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.run_for(2);
    cluster.behaviour.cramped = &[];
    cluster.restart_operator();
    cluster.run_for(4);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    let why = "hf://org/model is cooling down after running out of memory";
    assert_eq!(variant(&cluster), ("Q8_0", why));
    assert_eq!(cluster.status(JOB).retries, Some(2));
}

#[test]
fn a_job_that_is_still_waiting_when_the_cooldown_ends_gets_its_first_choice_back() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.behaviour.outcome = None;
    for name in ["one", "two"] {
        cluster.submit(("other", name));
    }
    cluster.settle();
    cool_down(&mut cluster);
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.run_for(59);
    assert_eq!(variant(&cluster).0, "Q8_0");
    cluster.run_for(1);
    assert_eq!((variant(&cluster).0, changes(&cluster)), ("", 2));
}

#[test]
fn a_job_fails_for_lack_of_memory_only_when_every_variant_has() {
    for reason in [Reason::HostOutOfMemory, Reason::CudaOutOfMemory] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.behaviour.outcome = Some(Report::failed(Failure::new(reason.clone(), "no room")));
        let mut spec = spec(&json!({}));
        spec["retryLimit"] = json!(0);
        cluster.submit_with(JOB, &spec);
        cluster.run_for(3);
        cluster.restart_operator();
        cluster.run_to_end(JOB);
        cluster.assert_job(JOB, Phase::Failed, reason.as_str(), "no room");
        let ruled_out = &cluster.status(JOB).model.as_ref().unwrap().ruled_out;
        assert_eq!(*ruled_out, [MODEL, "hf://org/model:Q8_0"]);
        // On the last variant, the prompt is run twice more in isolation.
        let isolated = 2 * usize::from(reason == Reason::HostOutOfMemory);
        assert_eq!(
            (variant(&cluster).0, cluster.attempts(JOB).len()),
            ("Q4_0", 3 + isolated)
        );
    }
}

#[test]
fn a_warm_fallback_is_taken_only_above_the_threshold() {
    for (used_gib, priority, warm, taken) in [
        (0, "Normal", "Q8_0", ""),
        (6, "Normal", "Q8_0", "Q8_0"),
        (6, "High", "Q8_0", ""),
        (0, "Low", "Q8_0", "Q8_0"),
        (6, "Low", "Q4_0", ""),
        (12, "Background", "Q4_0", "Q4_0"),
    ] {
        let mut cluster = cluster_of(&["a"], used_gib);
        let model = json!({"uri": MODEL, "quantization": warm});
        cluster.submit_with(("team", "earlier"), &json!({"model": model}));
        cluster.settle();
        let mut spec = spec(&json!({}));
        spec["priority"] = json!(priority);
        cluster.submit_with(JOB, &spec);
        cluster.settle();
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
        let (ran, why) = variant(&cluster);
        assert_eq!(ran, taken, "{used_gib} {priority}");
        assert_eq!(why.contains("s sooner"), !taken.is_empty());
    }
}

#[test]
fn while_its_only_large_gpu_is_busy_a_job_takes_a_small_one_only_with_a_good_fallback() {
    let names: Vec<_> = (0..70).map(|n| format!("n{n}")).collect();
    for (priority, taken, phase) in [
        ("Low", "Q8_0", Phase::Running),
        ("High", "", Phase::Pending),
    ] {
        let mut cluster = cluster_of(&names.iter().map(String::as_str).collect::<Vec<_>>(), 0);
        set_memory(&mut cluster, "n0.0", 80, 0);
        cluster.behaviour.outcome = None;
        let model = json!({"uri": "hf://org/other", "gpuMemory": "30Gi"});
        cluster.submit_with(("other", "job"), &json!({"model": model}));
        cluster.settle();
        let mut spec = spec(&json!({"gpuMemory": "30Gi"}));
        spec["priority"] = json!(priority);
        cluster.submit_with(JOB, &spec);
        cluster.run_for(2);
        assert_eq!(
            (variant(&cluster).0, cluster.status(JOB).phase),
            (taken, phase)
        );
    }
}

#[test]
fn only_the_variant_that_runs_has_its_claim_mounted() {
    let fallbacks = json!([
        {"uri": "pvc://absent/model", "quality": 0.9},
        {"uri": "pvc://models/small", "quality": 0.8},
    ]);
    for (needs, mounted) in [("1Gi", json!([])), ("30Gi", json!(["models"]))] {
        let mut cluster = cluster_of(&["a"], 0);
        let claim = json!({
            "metadata": {"namespace": "team", "name": "models"},
            "spec": {"accessModes": ["ReadWriteMany"]},
        });
        (cluster.pvcs).create(from_value(claim).unwrap(), cluster.now);
        cluster.behaviour.outcome = None;
        let spec = spec(&json!({"gpuMemory": needs, "fallbacks": fallbacks}));
        cluster.submit_with(JOB, &spec);
        cluster.settle();
        let volumes = cluster
            .only_pod()
            .spec
            .unwrap()
            .volumes
            .into_iter()
            .flatten();
        let claims = volumes.filter_map(|volume| Some(volume.persistent_volume_claim?.claim_name));
        assert_eq!(json!(claims.collect::<Vec<_>>()), mounted);
    }
}

#[test]
fn a_task_that_arrives_late_with_the_old_variant_is_not_believed() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.deliver(0);
    let late = cluster.decide().remove(0);
    cool_down(&mut cluster);
    cluster.restart_operator();
    let switch = cluster.decide().remove(0);
    cluster.execute(&switch);
    cluster.execute(&late);
    let [task] = cluster.tasks.all().try_into().unwrap();
    assert_eq!((quantization(&task), variant(&cluster).0), ("", "Q8_0"));
    let answer = |task: &mut InferenceTask| task.status = Some(objects::answered());
    cluster.tasks.edit(id(&task), answer);

    cluster.behaviour.outcome = None;
    cluster.restart_operator();
    cluster.run_for(1);
    cluster.assert_job(JOB, Phase::Running, "Generating", "");
    assert_eq!(quantization(&cluster.tasks.all()[0]), "Q8_0");
}

#[test]
fn a_preempted_job_changes_its_variant_only_if_it_kept_no_answer() {
    for (answered, resumed_as) in [(&[][..], "Q8_0"), (&[1], "")] {
        let mut cluster = cluster_of(&["a", "b"], 0);
        (cluster.gpus).edit(("", "b.0"), |gpu| gpu.spec.unschedulable = true);
        cluster.behaviour.outcome = None;
        cluster.behaviour.answered_when_preempted = Some(answered);
        let mut spec = spec(&json!({}));
        spec["input"] = json!({"prompts": ["one", "two"]});
        cluster.submit_with(JOB, &spec);
        cluster.run_for(1);
        let urgent = ("other", "urgent");
        cluster.submit_with(urgent, &at("Critical"));
        cluster.run_for(1);
        assert_eq!(cluster.preemptions(JOB), 1);

        cool_down(&mut cluster);
        cluster.restart_operator();
        cluster.jobs.remove(urgent);
        cluster.run_for(70);
        let [task] = cluster.tasks.all().try_into().unwrap();
        assert_eq!([quantization(&task), variant(&cluster).0], [resumed_as; 2]);
    }
}

#[test]
fn a_prepared_batch_takes_a_warm_fallback_once_it_knows_its_size() {
    let mut cluster = cluster_of(&["a"], 12);
    let model = json!({"uri": MODEL, "quantization": "Q8_0"});
    cluster.submit_with(("team", "earlier"), &json!({"model": model}));
    cluster.settle();
    cluster.storage.requests = 100;
    cluster.submit_batch(JOB, &spec(&json!({})));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "100 of 100");
    assert_eq!((variant(&cluster).0, changes(&cluster)), ("Q8_0", 1));
}

#[test]
fn a_prepared_batch_with_no_answer_is_prepared_again_for_its_fallback() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.storage.requests = 500;
    cluster.storage.fails = |task, _| {
        (task.range().is_some() && quantization(task).is_empty())
            .then(|| Failure::new(Reason::HostOutOfMemory, "no room"))
    };
    cluster.submit_batch(JOB, &spec(&json!({})));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "500 of 500");
    let why = "hf://org/model ran out of memory";
    assert_eq!(variant(&cluster), ("Q8_0", why));
    let prepared = cluster.events.iter().filter(|e| e.reason == "Prepared");
    assert_eq!(prepared.count(), 2);
}

#[test]
fn a_batch_that_has_an_answer_keeps_its_variant_through_a_cooldown_and_a_failure() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.submit_batch(JOB, &spec(&json!({})));
    cluster.run_for(5);
    cluster.patch(JOB, &json!({"suspend": true}));
    cluster.run_for(1);
    cool_down(&mut cluster);
    cluster.restart_operator();
    cluster.patch(JOB, &json!({"suspend": false}));
    cluster.run_for(30);
    cluster.assert_job(JOB, Phase::Pending, "ModelCoolingDown", "");

    cluster.storage.fails =
        |task, _| (task.range()).map(|_| Failure::new(Reason::HostOutOfMemory, "no room"));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Failed, "HostOutOfMemory", "");
    assert_eq!(changes(&cluster), 0);
}

#[test]
fn a_batch_that_fell_back_keeps_its_variant_when_a_larger_gpu_comes() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    let mut spec = spec(&json!({"gpuMemory": "30Gi"}));
    spec["parallelism"] = json!(2);
    cluster.storage.fails = |task, _| {
        assert_eq!(quantization(task), "Q8_0");
        None
    };
    cluster.submit_batch(JOB, &spec);
    cluster.run_for(5);
    cluster.patch(JOB, &json!({"suspend": true}));
    cluster.run_for(1);
    set_memory(&mut cluster, "b.0", 80, 0);
    cluster.restart_operator();
    cluster.patch(JOB, &json!({"suspend": false}));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    assert_eq!(changes(&cluster), 1);
}

#[test]
fn a_job_whose_variants_cool_down_in_turn_still_spends_its_retries() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    cluster.behaviour.cramped = &["a.0", "b.0"];
    cluster.submit_with(JOB, &spec(&json!({})));
    cluster.run_to_end(JOB);
    cluster.assert_job(JOB, Phase::Failed, "CudaOutOfMemory", "retryLimit is 3");
    // Each of the three variants has an attempt and three retries.
    assert_eq!(cluster.status(JOB).attempts.last().unwrap().number, 12);
}

#[test]
fn a_job_at_its_teams_limit_takes_no_fallback_for_a_gpu_that_it_cannot_have() {
    let mut cluster = cluster_of(&["a", "b"], 0);
    set_memory(&mut cluster, "a.0", 80, 0);
    cluster.set("teams", r#"{"default": {"maxGpus": 1}}"#);
    cluster.behaviour.outcome = None;
    let model = json!({"uri": "hf://org/other", "gpuMemory": "30Gi"});
    cluster.submit_with(("team", "earlier"), &json!({"model": model}));
    cluster.settle();
    let mut spec = spec(&json!({"gpuMemory": "30Gi"}));
    spec["priority"] = json!("Low");
    cluster.submit_with(JOB, &spec);
    cluster.run_for(2);
    cluster.assert_job(JOB, Phase::Pending, "AtGpuLimit", "");
    assert_eq!(changes(&cluster), 0);

    cluster.set("teams", "{}");
    cluster.run_for(2);
    assert_eq!(variant(&cluster).0, "Q8_0");
}
