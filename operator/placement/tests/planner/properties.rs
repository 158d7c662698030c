use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use warmset_placement::{Gpu, Job, NodeState, Outcome, Time, Warmth, Worker, plan};

use crate::builders::{LLAMA, NOW, QWEN, empty, holding, job, snapshot};

const NAMESPACES: &[&str] = &["a", "b", "c", "d"];

fn any_gpu() -> impl Strategy<Value = Gpu<'static>> {
    (select(NAMESPACES), 0..3_usize, 0..12).prop_map(|(namespace, models, state)| {
        let mut gpu = holding("gpu", namespace, &[&*LLAMA, &*QWEN][..models]);
        match state {
            0 => gpu.healthy = false,
            1 => gpu.schedulable = false,
            2 => gpu.node = NodeState::Cordoned,
            3 => gpu.busy_for = Some(namespace),
            4 => gpu.worker = Worker::Stopping,
            5 => gpu.worker = Worker::None,
            _ => {}
        }
        gpu
    })
}

fn any_job() -> impl Strategy<Value = Job<'static>> {
    (select(NAMESPACES), 0..10_u64, any::<bool>(), 0..1200_u64).prop_map(
        |(namespace, created, llama, not_before)| Job {
            model: if llama { &LLAMA } else { &QWEN },
            not_before: Time::from_secs(not_before),
            ..job(namespace, created)
        },
    )
}

fn is_free(gpu: &Gpu) -> bool {
    let in_service = gpu.healthy && gpu.schedulable && gpu.node == NodeState::Ready;
    in_service && gpu.busy_for.is_none() && gpu.worker != Worker::Stopping
}

fn is_warm(gpu: &Gpu, job: &Job) -> bool {
    matches!(&gpu.worker, Worker::Usable { namespace, resident }
        if *namespace == job.namespace && resident.contains(job.model))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_plan_wastes_no_gpu_and_gives_none_twice(
        gpus in prop::collection::vec(any_gpu(), 0..12),
        jobs in prop::collection::vec(any_job(), 0..16),
    ) {
        let mut free: HashSet<_> = (0..gpus.len()).filter(|&i| is_free(&gpus[i])).collect();
        let mut undecided: HashSet<_> = (0..jobs.len()).collect();

        for decision in plan(&snapshot(&gpus, &jobs), NOW) {
            let job = &jobs[decision.job];
            prop_assert!(undecided.remove(&decision.job));
            prop_assert_eq!(decision.outcome == Outcome::BackOff, job.not_before > NOW);
            match decision.outcome {
                Outcome::Place { gpu, why } => {
                    let could_be_warm = free.iter().any(|&i| is_warm(&gpus[i], job));
                    prop_assert_eq!(is_warm(&gpus[gpu], job), could_be_warm);
                    prop_assert_eq!(why == Warmth::Warm, could_be_warm);
                    prop_assert!(free.remove(&gpu));
                }
                Outcome::Wait(tally) => {
                    prop_assert!(free.is_empty());
                    prop_assert_eq!(tally.total(), gpus.len());
                }
                Outcome::BackOff => {}
            }
        }
        prop_assert!(undecided.is_empty());
    }

    #[test]
    fn on_one_gpu_no_namespace_runs_twice_while_another_waits(
        namespaces in prop::collection::vec(select(NAMESPACES), 1..40),
    ) {
        let jobs: Vec<_> = namespaces.iter().zip(0..).map(|(ns, at)| job(ns, at)).collect();
        let mut snapshot = snapshot(&[empty("gpu")], &jobs);
        let mut served = Vec::new();

        for now in (0..).map(Time::from_secs).take(jobs.len()) {
            let first = plan(&snapshot, now).next().unwrap();
            let namespace = snapshot.jobs.remove(first.job).namespace;
            if let Some(last_turn) = served.iter().rposition(|&ns| ns == namespace) {
                let since = &served[last_turn..];
                prop_assert!(snapshot.jobs.iter().all(|job| since.contains(&job.namespace)));
            }
            served.push(namespace);
            snapshot.last_served.insert(namespace, now);
        }
    }
}
