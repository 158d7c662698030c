//! New revisions of resident models, and models of other workloads.

use std::slice;
use std::sync::LazyLock;

use warmset_core::{ModelKey, Policy, Workload};
use warmset_placement::{Assignment, Gpu, Job, Learner, Outcome, Snapshot, Warmth, plan};

use crate::builders::{
    LLAMA, NOW, PHI, QWEN, empty, footprint, holding, job, placed, ran, running, sized, snapshot,
    uri,
};

static LLAMA_V2: LazyLock<ModelKey> = LazyLock::new(|| uri("llama@v2").key());

fn update(policy: Policy) -> Job<'static> {
    Job {
        model: &LLAMA_V2,
        ..job(policy)
    }
}

/// It has seen jobs for these models arrive, in this order.
fn after(arrivals: &[&str]) -> Learner {
    let mut learner = Learner::default();
    for name in arrivals {
        learner.arrived("a", &uri(name), true, NOW);
    }
    learner
}

/// The first decision, which must place its job.
fn assignment(snapshot: &Snapshot, learner: &Learner) -> Assignment {
    match plan(snapshot, learner, NOW).decisions.remove(0).outcome {
        Outcome::Place(assignment) => assignment,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_new_revision_goes_over_the_old_one_in_a_small_fleet_and_in_a_large() {
    let learner = after(&["llama", "llama", "llama@v2"]);
    for policy in [Policy::Fastest, Policy::Residency] {
        for others in [1, 100] {
            let mut gpus = vec![holding("spare", "a", &[]); others];
            gpus.extend([empty("empty"), holding("old", "a", &[&LLAMA])]);
            let snapshot = snapshot(&gpus, &[update(policy)]);
            let assignment = assignment(&snapshot, &learner);
            assert_eq!(gpus[assignment.gpus[0]].name, "old", "{policy:?}");
            assert_eq!(assignment.warmth, Warmth::OtherRevision);
            assert_eq!(assignment.evict, slice::from_ref(&*LLAMA));
        }
    }
}

#[test]
fn the_old_revision_makes_the_room_under_any_policy() {
    let gpus = [holding("full", "a", &[&QWEN, &LLAMA])];
    for policy in [Policy::Fastest, Policy::RoundRobin] {
        let snapshot = snapshot(&gpus, &[update(policy)]);
        let assignment = assignment(&snapshot, &after(&["llama", "llama@v2"]));
        assert_eq!(assignment.evict, slice::from_ref(&*LLAMA), "{policy:?}");
    }
}

#[test]
fn a_revision_that_is_still_wanted_is_not_overwritten() {
    let old = holding("old", "a", &[&LLAMA]);
    let evicts = |gpu: &Gpu, jobs: &[Job], arrivals: &[&str]| {
        let gpus = slice::from_ref(gpu);
        !(assignment(&snapshot(gpus, jobs), &after(arrivals)).evict).is_empty()
    };
    let (jobs, once) = ([update(Policy::RoundRobin)], ["llama", "llama@v2"]);
    assert!(evicts(&old, &jobs, &once));
    assert!(evicts(&old, &jobs, &["llama@v2"]), "as after a restart");

    let in_turns = ["llama", "llama@v2", "llama", "llama@v2"];
    assert!(!evicts(&old, &jobs, &in_turns));
    assert!(!evicts(&running(old.clone(), "a", &LLAMA), &jobs, &once));
    let both = [update(Policy::RoundRobin), job(Policy::RoundRobin)];
    assert!(!evicts(&old, &both, &once));
    assert!(!evicts(&holding("theirs", "b", &[&LLAMA]), &jobs, &once));
    assert!(!evicts(&holding("other", "a", &[&PHI]), &jobs, &once));
}

#[test]
fn a_superseded_revision_is_not_prefetched() {
    let gpus = [holding("spare", "a", &[])];
    let loads = |last: &str| {
        let mut learner = after(&[vec!["llama"; 50], vec![last]].concat());
        learner.measured("a", &LLAMA, footprint(8), NOW);
        ran(&mut learner, &LLAMA, "A100", 1.0);
        let snapshot = snapshot(&gpus, &[]);
        plan(&snapshot, &learner, NOW).prefetches.len()
    };
    assert_eq!([loads("qwen"), loads("llama@v2")], [1, 0]);
}

#[test]
fn an_unmeasured_embedding_model_is_taken_to_be_small() {
    let gpus = [sized(empty("large"), 16), sized(empty("small"), 4)];
    let embedding = Job {
        workload: Workload::Embedding,
        ..job(Policy::Residency)
    };
    assert_eq!(placed(&gpus, &[job(Policy::Residency)]), ["large"]);
    assert_eq!(placed(&gpus, &[embedding]), ["small"]);
}
