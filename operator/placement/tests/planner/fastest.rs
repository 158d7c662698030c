use warmset_core::Policy::Fastest;
use warmset_core::{ModelKey, Tier};
use warmset_placement::{
    Assignment, Gpu, Job, Learner, Observation, Outcome, Time, Warmth, WorkerAge, plan,
};

use crate::builders::{
    LLAMA, NOW, PHI, QWEN, empty, footprint, holding, job, measured, outcomes, placed, ran,
    running, sized, snapshot, uri,
};

const WAITS: &str = "waiting for warm, which should finish the job sooner than any idle GPU";

/// Teaches that the model has had this many jobs, ten seconds apart, up to now.
fn wanted(learner: &mut Learner, name: &str, jobs: u64) {
    for ago in (0..jobs).rev() {
        learner.arrived(
            "a",
            &uri(name),
            true,
            NOW.saturating_sub(Time::from_secs(10 * ago)),
        );
    }
    learner.measured("a", &uri(name).key(), footprint(8), NOW);
    ran(learner, &uri(name).key(), "A100", 5.0);
}

fn assignment(gpus: &[Gpu], learner: &Learner) -> Assignment {
    match plan(&snapshot(gpus, &[job(Fastest)]), learner, NOW)
        .decisions
        .remove(0)
        .outcome
    {
        Outcome::Place(assignment) => assignment,
        other => panic!("{other:?}"),
    }
}

fn prefetches(gpus: &[Gpu], learner: &Learner, now: Time) -> Vec<(usize, ModelKey, Vec<ModelKey>)> {
    let snapshot = snapshot(gpus, &[]);
    let loads = plan(&snapshot, learner, now).prefetches.into_iter();
    loads
        .map(|load| (load.gpu, load.model.key(), load.evict))
        .collect()
}

#[test]
fn the_nearest_tier_wins_even_among_thousands_of_gpus() {
    let at = |name, tier| {
        let mut gpu = holding(name, "a", &[&LLAMA]);
        gpu.resident[0].tier = tier;
        gpu
    };
    let mut gpus = vec![
        holding("foreign", "b", &[&LLAMA]),
        empty("empty"),
        holding("worker", "a", &[]),
        at("disk", Tier::Disk),
        at("host", Tier::Host),
        at("warm", Tier::Gpu),
    ];
    for crowd in [0, 2000] {
        gpus.splice(..0, vec![holding("foreign", "b", &[&QWEN]); crowd]);
        for best in (crowd..gpus.len()).rev() {
            assert_eq!(placed(&gpus[..=best], &[job(Fastest)]), [gpus[best].name]);
        }
    }
}

#[test]
fn a_job_waits_for_a_warm_gpu_only_if_that_is_sooner_than_a_load() {
    let gpus = [
        running(holding("warm", "a", &[&LLAMA]), "a", &LLAMA),
        holding("cold", "a", &[]),
    ];
    let snapshot = snapshot(&gpus, &vec![job(Fastest); 1]);
    for (run_seconds, expected) in [(5.0, WAITS), (60.0, "cold")] {
        let mut learner = Learner::default();
        ran(&mut learner, &LLAMA, "A100", run_seconds);
        assert_eq!(outcomes(&snapshot, &learner), [expected]);
    }
}

#[test]
fn a_job_does_not_wait_beside_an_idle_gpu_for_another_teams_new_worker() {
    let mut learner = Learner::default();
    wanted(&mut learner, "llama", 100);
    let jobs = [Job {
        namespace: "b",
        ..job(Fastest)
    }];
    for (worker_age, expected) in [
        (WorkerAge::Established, WAITS),
        (WorkerAge::New, "idle"),
        (WorkerAge::Starting, "idle"),
    ] {
        let busy = Gpu {
            worker_age,
            ..running(holding("warm", "c", &[&QWEN]), "c", &QWEN)
        };
        let gpus = [busy, holding("idle", "a", &[&LLAMA])];
        assert_eq!(outcomes(&snapshot(&gpus, &jobs), &learner), [expected]);
    }
}

#[test]
fn a_long_line_for_a_warm_gpu_spills_to_a_cold_one() {
    let gpus = [
        running(holding("warm", "a", &[&LLAMA]), "a", &LLAMA),
        holding("cold", "a", &[]),
    ];
    let mut learner = Learner::default();
    ran(&mut learner, &LLAMA, "A100", 5.0);
    let outcomes = outcomes(&snapshot(&gpus, &vec![job(Fastest); 30]), &learner);
    assert_eq!(outcomes[0], WAITS);
    assert!(outcomes.contains(&"cold".to_owned()));
}

#[test]
fn a_job_stops_waiting_for_a_task_that_overruns() {
    let mut warm = running(holding("warm", "a", &[&LLAMA]), "a", &LLAMA);
    warm.tasks[0].since -= Time::from_mins(5);
    let mut learner = Learner::default();
    ran(&mut learner, &LLAMA, "A100", 5.0);
    assert_eq!(
        outcomes(&snapshot(&[warm, empty("cold")], &[job(Fastest)]), &learner),
        ["cold"]
    );
}

#[test]
fn a_large_job_loads_on_a_quick_product_and_a_small_one_stays_warm_on_a_slow_one() {
    let gpus = [
        Gpu {
            product: "T4",
            ..holding("slow", "a", &[&LLAMA])
        },
        empty("quick"),
    ];
    let mut learner = Learner::default();
    ran(&mut learner, &LLAMA, "T4", 8.0);
    ran(&mut learner, &LLAMA, "A100", 1.0);
    for (size, expected) in [(1, "slow"), (100, "quick")] {
        assert_eq!(
            outcomes(
                &snapshot(
                    &gpus,
                    &[Job {
                        size,
                        ..job(Fastest)
                    }]
                ),
                &learner
            ),
            [expected]
        );
    }
}

#[test]
fn the_least_wanted_model_is_evicted() {
    for (popular, victim) in [("qwen", &*PHI), ("phi", &*QWEN)] {
        let mut learner = Learner::default();
        wanted(&mut learner, popular, 20);
        let assignment = assignment(&[holding("gpu", "a", &[&QWEN, &PHI])], &learner);
        assert_eq!(assignment.evict, std::slice::from_ref(victim));
        assert_eq!(
            assignment.to_string(),
            "Fastest: it should finish in 25.0 s; its worker holds other models"
        );
    }
}

#[test]
fn a_large_model_evicts_until_it_has_room() {
    let gpus = [Gpu {
        max_models: 8,
        ..sized(holding("gpu", "a", &[&QWEN, &PHI]), 24)
    }];
    for (gib, victims) in [(8, 0), (9, 1), (17, 2)] {
        assert_eq!(assignment(&gpus, &measured(gib)).evict.len(), victims);
    }
}

#[test]
fn a_task_never_names_another_namespaces_models() {
    let assignment = assignment(
        &[holding("gpu", "b", &[&LLAMA, &QWEN])],
        &Learner::default(),
    );
    assert_eq!(
        (assignment.warmth, assignment.evict),
        (Warmth::OtherNamespace, vec![])
    );
}

#[test]
fn a_model_in_demand_is_prefetched_in_place_of_one_that_is_not() {
    let mut learner = Learner::default();
    wanted(&mut learner, "llama", 20);
    wanted(&mut learner, "qwen", 2);
    let gpus = [holding("gpu", "a", &[&QWEN, &PHI])];
    assert_eq!(
        prefetches(&gpus, &learner, NOW),
        [(0, LLAMA.clone(), vec![PHI.clone()])]
    );
    assert_eq!(
        prefetches(&[holding("gpu", "a", &[&QWEN, &LLAMA])], &learner, NOW),
        []
    );
    assert_eq!(prefetches(&gpus, &learner, NOW + Time::from_mins(5)), []);
    learner.failed("a", &LLAMA);
    assert_eq!(prefetches(&gpus, &learner, NOW), []);
}

#[test]
fn only_an_idle_worker_of_the_same_namespace_prefetches() {
    let mut learner = Learner::default();
    wanted(&mut learner, "llama", 20);
    let gpus = [
        empty("no worker"),
        holding("foreign", "b", &[]),
        running(empty("busy"), "a", &QWEN),
        sized(holding("tiny", "a", &[]), 4),
        Gpu {
            schedulable: false,
            ..holding("cordoned", "a", &[])
        },
    ];
    assert_eq!(prefetches(&gpus, &learner, NOW), []);
}

#[test]
fn a_model_that_will_not_stay_is_not_prefetched_again_until_its_next_job() {
    let mut learner = Learner::default();
    wanted(&mut learner, "llama", 20);
    let gpus = [holding("gpu", "a", &[])];
    for _ in 0..2 {
        assert_eq!(prefetches(&gpus, &learner, NOW).len(), 1);
        learner.finished(&Observation {
            namespace: "a",
            model: &LLAMA,
            product: "A100",
            size: 0,
            load: None,
            run_seconds: 0.0,
        });
    }
    assert_eq!(prefetches(&gpus, &learner, NOW), []);
    wanted(&mut learner, "llama", 1);
    assert_eq!(prefetches(&gpus, &learner, NOW).len(), 1);
}
