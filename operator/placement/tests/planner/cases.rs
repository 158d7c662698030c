use warmset_placement::{Gpu, Job, NodeState, Outcome, Snapshot, Time, Warmth, Worker, plan};

use crate::builders::{LLAMA, NOW, QWEN, busy, empty, holding, job, snapshot};

/// For each job in the snapshot's order: its GPU's name, or why it has none.
fn outcomes(snapshot: &Snapshot) -> Vec<String> {
    let mut decisions: Vec<_> = plan(snapshot, NOW).collect();
    decisions.sort_by_key(|decision| decision.job);
    (decisions.iter())
        .map(|decision| match decision.outcome {
            Outcome::Place { gpu, .. } => snapshot.gpus[gpu].name.to_owned(),
            Outcome::Wait(tally) => tally.to_string(),
            Outcome::BackOff => "back-off".to_owned(),
        })
        .collect()
}

const ONE_BUSY: &str = "0 of 1 GPUs can take the job: 1 busy";

#[test]
fn gpus_are_taken_from_the_warmest_to_the_costliest() {
    let outdated = Gpu {
        worker: Worker::Outdated,
        ..empty("outdated")
    };
    let gpus = [
        holding("foreign", "b", &[&LLAMA]),
        holding("other", "a", &[&QWEN]),
        outdated,
        empty("empty"),
        holding("idle", "a", &[]),
        holding("warm", "a", &[&QWEN, &LLAMA]),
    ];
    let jobs: Vec<_> = (0..6).map(|created| job("a", created)).collect();
    assert_eq!(
        outcomes(&snapshot(&gpus, &jobs)),
        ["warm", "idle", "empty", "outdated", "other", "foreign"]
    );
}

#[test]
fn another_namespaces_copy_of_the_model_is_not_warm() {
    let snapshot = snapshot(&[holding("gpu", "b", &[&LLAMA])], &[job("a", 0)]);
    let why = Warmth::OtherNamespace;
    let decision = plan(&snapshot, NOW).next().unwrap();
    assert_eq!(decision.outcome, Outcome::Place { gpu: 0, why });
    assert!(!why.keeps_worker());
}

#[test]
fn a_gpu_with_a_task_is_busy_before_it_has_a_worker() {
    let snapshot = snapshot(&[busy(empty("gpu"), "a")], &[job("a", 0)]);
    assert_eq!(outcomes(&snapshot), [ONE_BUSY]);
}

#[test]
fn a_second_job_for_a_running_model_spreads_to_an_empty_gpu() {
    let gpus = [busy(holding("warm", "a", &[&LLAMA]), "a"), empty("empty")];
    assert_eq!(outcomes(&snapshot(&gpus, &[job("a", 0)])), ["empty"]);
}

#[test]
fn the_older_job_goes_first_and_its_gpu_is_then_busy() {
    let snapshot = snapshot(&[empty("gpu")], &[job("a", 2), job("a", 1)]);
    assert_eq!(outcomes(&snapshot), [ONE_BUSY, "gpu"]);
}

#[test]
fn a_waiting_job_counts_each_gpu_under_its_longest_lasting_obstacle() {
    let with = |change: fn(&mut Gpu)| {
        let mut gpu = busy(empty("gpu"), "a");
        change(&mut gpu);
        gpu
    };
    let gpus = [
        with(|_| {}),
        with(|gpu| gpu.worker = Worker::Stopping),
        with(|gpu| (gpu.worker, gpu.busy_for) = (Worker::Stopping, None)),
        with(|gpu| gpu.healthy = false),
        with(|gpu| gpu.schedulable = false),
        with(|gpu| gpu.node = NodeState::NotReady),
        with(|gpu| gpu.node = NodeState::Cordoned),
        with(|gpu| gpu.node = NodeState::Tainted),
        with(|gpu| gpu.node = NodeState::PluginNotReady),
    ];
    assert_eq!(
        outcomes(&snapshot(&gpus, &[job("a", 0)])),
        [
            "0 of 9 GPUs can take the job: 2 busy, 1 waiting for a worker to stop, 1 unhealthy, \
          1 marked unschedulable, 1 on a node that is not ready, 1 on a cordoned node, \
          1 on a node with a taint that workers do not tolerate, \
          1 on a node whose device plugin is not ready"
        ]
    );
}

#[test]
fn a_job_that_is_backing_off_blocks_nobody() {
    let backing_off = Job {
        not_before: NOW + Time::from_secs(1),
        ..job("a", 0)
    };
    let snapshot = snapshot(&[empty("gpu")], &[backing_off, job("a", 1)]);
    assert_eq!(outcomes(&snapshot), ["back-off", "gpu"]);
}

#[test]
fn a_retry_returns_to_the_gpu_that_failed_it_only_if_there_is_no_other() {
    let retry = [Job {
        failed_on: vec!["failed"],
        ..job("a", 0)
    }];
    let gpus = [holding("failed", "a", &[&LLAMA]), empty("other")];
    assert_eq!(outcomes(&snapshot(&gpus, &retry)), ["other"]);
    assert_eq!(outcomes(&snapshot(&gpus[..1], &retry)), ["failed"]);
}

#[test]
fn the_namespace_with_fewer_busy_gpus_goes_first() {
    let gpus = [busy(empty("taken"), "a"), empty("free")];
    let snapshot = snapshot(&gpus, &[job("a", 0), job("b", 1)]);
    assert_eq!(outcomes(&snapshot)[1], "free");
}

#[test]
fn a_lone_job_overtakes_the_warm_backlog_of_the_namespace_served_last() {
    let gpus = [holding("gpu", "a", &[&LLAMA])];
    let mut snapshot = snapshot(&gpus, &[job("a", 0), job("a", 1), job("b", 2)]);
    snapshot.last_served.insert("a", NOW);
    assert_eq!(outcomes(&snapshot), [ONE_BUSY, ONE_BUSY, "gpu"]);
}

#[test]
fn a_large_fleet_is_shared_evenly() {
    let names: Vec<_> = (0..2000).map(|n| n.to_string()).collect();
    let gpus: Vec<_> = names.iter().map(|name| empty(name)).collect();
    let jobs: Vec<_> = (0..10_000).map(|n| job(&names[n / 100], 0)).collect();

    let mut shares = [0; 100];
    for decision in plan(&snapshot(&gpus, &jobs), NOW) {
        let placed = matches!(decision.outcome, Outcome::Place { .. });
        shares[decision.job / 100] += usize::from(placed);
    }
    assert_eq!(shares, [20; 100]);
}
