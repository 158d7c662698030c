use warmset_core::Policy::{BestCompute, LeastLoaded, MostMemoryFree, RoundRobin, WeightedRandom};
use warmset_placement::{Gpu, Health, Learner};

use crate::builders::{GIB, QWEN, empty, job, outcomes, placed, running, sized, snapshot};

#[test]
fn round_robin_goes_on_from_the_last_pass_and_skips_what_is_ruled_out() {
    let gpus = [
        empty("0"),
        Gpu {
            health: Health::Unhealthy,
            ..empty("1")
        },
        empty("2"),
        empty("3"),
    ];
    let mut snapshot = snapshot(&gpus, &vec![job(RoundRobin); 4]);
    snapshot.last_in_turn = Some("2");
    assert_eq!(
        outcomes(&snapshot, &Learner::default()),
        ["3", "0", "2", "3"]
    );
}

#[test]
fn least_loaded_levels_the_queues_up_to_their_bound() {
    let busy = |gpu| running(gpu, "a", &QWEN);
    let full = "0 of 2 GPUs can take the job: 2 busy";
    assert_eq!(
        placed(
            &[busy(busy(empty("two"))), busy(empty("one"))],
            &vec![job(LeastLoaded); 4]
        ),
        ["one", "two", "one", full]
    );
}

#[test]
fn most_memory_free_goes_by_free_and_not_total_memory() {
    let mut large = sized(empty("large"), 80);
    large.memory.as_mut().unwrap().free_bytes = 10 * GIB;
    let gpus = [large, running(empty("busy"), "a", &QWEN), empty("idle")];
    assert_eq!(placed(&gpus, &[job(MostMemoryFree)]), ["idle"]);
}

#[test]
fn best_compute_takes_the_least_loaded_of_the_best() {
    let blackwell = |name| Gpu {
        compute_capability: (10, 0),
        ..empty(name)
    };
    let gpus = [
        empty("ampere"),
        running(blackwell("busy"), "a", &QWEN),
        blackwell("idle"),
    ];
    assert_eq!(placed(&gpus, &vec![job(BestCompute); 2]), ["idle", "busy"]);
}

#[test]
fn weighted_random_follows_the_weights_and_the_seed() {
    let weighing = |name, weight| Gpu {
        weight,
        max_tasks: usize::MAX,
        ..empty(name)
    };
    let gpus = [
        weighing("never", 0),
        weighing("light", 1),
        weighing("heavy", 3),
    ];
    let mut snapshot = snapshot(&gpus, &vec![job(WeightedRandom); 2000]);
    let learner = Learner::default();
    let draws = outcomes(&snapshot, &learner);
    let count = |name| draws.iter().filter(|&drawn| drawn == name).count();
    assert_eq!(count("never"), 0);
    assert!((1400..1600).contains(&count("heavy")));

    assert_eq!(outcomes(&snapshot, &learner), draws);
    snapshot.seed += 1;
    assert_ne!(outcomes(&snapshot, &learner), draws);
    assert_eq!(placed(&gpus[..1], &[job(WeightedRandom)]), ["never"]);
}
