use warmset_core::Policy::{Fastest, LeastLoaded};
use warmset_core::Priority;
use warmset_placement::{Job, Learner, Outcome, Time, WorkerAge, plan};

use crate::builders::{
    LLAMA, NOW, QWEN, empty, holding, job, outcomes, placed, running, snapshot, uri,
};

const ONE_BUSY: &str = "0 of 1 GPUs can take the job: 1 busy";

fn of(namespace: &str, created_seconds: u64) -> Job<'_> {
    Job {
        namespace,
        created: Time::from_secs(created_seconds),
        ..job(Fastest)
    }
}

#[test]
fn the_older_job_goes_first_and_its_gpu_is_then_busy() {
    assert_eq!(
        placed(&[empty("gpu")], &[of("a", 2), of("a", 1)]),
        [ONE_BUSY, "gpu"]
    );
}

#[test]
fn a_job_that_is_backing_off_blocks_nobody() {
    let backing_off = Job {
        not_before: NOW + Time::from_secs(1),
        ..of("a", 0)
    };
    assert_eq!(
        placed(&[empty("gpu")], &[backing_off, of("a", 1)]),
        ["back-off", "gpu"]
    );
}

#[test]
fn the_namespace_with_fewer_busy_gpus_goes_first() {
    let gpus = [running(empty("taken"), "a", &LLAMA), empty("free")];
    assert_eq!(placed(&gpus, &[of("a", 0), of("b", 1)])[1], "free");
}

#[test]
fn a_lone_job_overtakes_the_warm_backlog_of_the_namespace_served_last() {
    let gpus = [holding("gpu", "a", &[&LLAMA])];
    let mut snapshot = snapshot(&gpus, &[of("a", 0), of("a", 1), of("b", 2)]);
    snapshot.last_served.insert("a", NOW);
    assert_eq!(
        outcomes(&snapshot, &Learner::default()),
        [ONE_BUSY, ONE_BUSY, "gpu"]
    );
}

#[test]
fn a_workers_queue_is_left_to_drain_for_a_job_whose_turn_came_first() {
    let gpus = [running(empty("gpu"), "a", &LLAMA)];
    assert_eq!(placed(&gpus, &[job(LeastLoaded)]), ["gpu"]);
    assert_eq!(
        placed(&gpus, &[job(LeastLoaded), of("b", 0)]),
        [ONE_BUSY, ONE_BUSY]
    );
}

#[test]
fn an_overdue_job_that_was_overtaken_goes_before_any_namespace() {
    let gpus = [running(empty("taken"), "a", &QWEN), empty("free")];
    let snapshot = snapshot(&gpus, &[of("a", 5), of("b", 0)]);
    let mut learner = Learner::default();
    learner.arrived("a", &uri("llama"), true, NOW);
    for (last_placed_seconds, winner) in [(4, 1), (6, 0)] {
        learner.placed("a", Priority::Normal, Time::from_secs(last_placed_seconds));
        assert_eq!(outcomes(&snapshot, &learner)[winner], "free");
    }
}

#[test]
fn a_large_fleet_is_shared_evenly() {
    let names: Vec<_> = (0..2000).map(|n| n.to_string()).collect();
    let gpus: Vec<_> = names.iter().map(|name| empty(name)).collect();
    let jobs: Vec<_> = (0..10_000).map(|n| of(&names[n / 100], 0)).collect();

    let mut shares = [0; 100];
    for decision in plan(&snapshot(&gpus, &jobs), &Learner::default(), NOW).decisions {
        shares[decision.job / 100] += usize::from(matches!(decision.outcome, Outcome::Place(_)));
    }
    assert_eq!(shares, [20; 100]);
}

#[test]
fn on_one_gpu_no_namespace_runs_twice_while_another_waits() {
    let jobs: Vec<_> = ["a", "a", "a", "b", "b", "c"]
        .into_iter()
        .zip(0..)
        .map(|(ns, at)| of(ns, at))
        .collect();
    let mut snapshot = snapshot(&[empty("gpu")], &jobs);
    let mut served = String::new();
    for now in (0..6).map(Time::from_secs) {
        let first = plan(&snapshot, &Learner::default(), now)
            .decisions
            .remove(0)
            .job;
        let namespace = snapshot.jobs.remove(first).namespace;
        snapshot.last_served.insert(namespace, now);
        served += namespace;
    }
    assert_eq!(served, "abcaba");
}

#[test]
fn a_new_worker_keeps_its_gpu_only_for_its_own_jobs_that_are_as_urgent_and_can_run() {
    let outcomes_with = |age, own: Job| {
        let mut gpus = [holding("gpu", "a", &[&LLAMA])];
        gpus[0].worker_age = age;
        let mut snapshot = snapshot(&gpus, &[of("b", 0), own]);
        snapshot.last_served.insert("a", NOW);
        outcomes(&snapshot, &Learner::default())
    };
    assert_eq!(outcomes_with(WorkerAge::New, of("a", 1)), [ONE_BUSY, "gpu"]);
    assert_eq!(
        outcomes_with(WorkerAge::Established, of("a", 1)),
        ["gpu", ONE_BUSY]
    );
    let (mut lower, mut backing_off) = (job(Fastest), job(Fastest));
    lower.priority = Priority::Low;
    backing_off.not_before = NOW + Time::from_secs(1);
    for own in [lower, backing_off] {
        assert_eq!(outcomes_with(WorkerAge::New, own)[0], "gpu");
    }
}
