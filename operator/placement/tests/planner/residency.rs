use warmset_core::Policy::Residency;

use crate::builders::{
    LLAMA, PHI, QWEN, empty, holding, job, measured, outcomes, placed, running, sized, snapshot,
};

#[test]
fn warm_and_idle_comes_first() {
    let gpus = [
        empty("empty"),
        holding("foreign", "b", &[&LLAMA]),
        holding("warm", "a", &[&LLAMA]),
    ];
    assert_eq!(placed(&gpus, &[job(Residency)]), ["warm"]);
}

#[test]
fn a_gpu_that_is_busy_with_an_empty_looking_cache_is_not_idle() {
    let gpus = [
        running(sized(empty("busy"), 16), "a", &QWEN),
        sized(empty("idle"), 80),
    ];
    assert!(gpus[0].resident.is_empty());
    assert_eq!(placed(&gpus, &[job(Residency)]), ["idle"]);
}

#[test]
fn of_two_empty_gpus_the_smallest_that_fits_wins() {
    let gpus = [
        sized(empty("large"), 80),
        sized(empty("small"), 24),
        sized(empty("tiny"), 16),
    ];
    assert_eq!(
        outcomes(&snapshot(&gpus, &[job(Residency)]), &measured(20)),
        ["small"]
    );
}

#[test]
fn a_second_job_for_a_running_model_spreads_to_an_empty_gpu_that_fits() {
    let gpus = [
        running(holding("warm", "a", &[&LLAMA]), "a", &LLAMA),
        empty("empty"),
    ];
    assert_eq!(
        outcomes(&snapshot(&gpus, &[job(Residency)]), &measured(20)),
        ["empty"]
    );
}

#[test]
fn a_second_job_for_a_running_model_queues_behind_the_warm_gpu_when_no_empty_one_fits() {
    let gpus = [
        sized(empty("tiny"), 16),
        holding("idle", "a", &[&QWEN]),
        running(holding("warm", "a", &[&LLAMA]), "a", &LLAMA),
    ];
    assert_eq!(
        outcomes(&snapshot(&gpus, &vec![job(Residency); 3]), &measured(20)),
        [
            "warm",
            "warm",
            "waiting for warm, which is busy and holds the model"
        ]
    );
}

#[test]
fn of_two_warm_and_busy_gpus_the_one_with_fewer_in_flight_wins() {
    let busy = |name| running(holding(name, "a", &[&LLAMA]), "a", &LLAMA);
    let gpus = [running(busy("two"), "a", &LLAMA), busy("one")];
    assert_eq!(placed(&gpus, &[job(Residency)]), ["one"]);
}

#[test]
fn when_all_are_busy_with_other_models_the_most_headroom_wins() {
    let gpus = [
        running(sized(holding("large", "a", &[&QWEN, &PHI]), 44), "a", &QWEN),
        running(sized(holding("roomy", "a", &[&QWEN]), 40), "a", &QWEN),
        running(sized(holding("small", "a", &[&QWEN]), 24), "a", &QWEN),
    ];
    assert_eq!(placed(&gpus, &[job(Residency)]), ["roomy"]);
}
