//! Seeded fleets and jobs of every policy, stepped through time with the invariants checked.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use warmset_core::{ModelKey, Placement, Policy, Tier};
use warmset_placement::{
    Expression, Gpu, Health, Job, Learner, Outcome, Resident, Snapshot, Task, Tenant, Time, Wait,
    Worker, plan,
};

use crate::builders::{GIB, LLAMA, PHI, QWEN, empty, footprint, job, ran, sized, snapshot, uri};

const NAMESPACES: [&str; 3] = ["a", "b", "c"];
const STEP: Time = Time::from_secs(10);

fn models() -> [(&'static str, &'static ModelKey, u64); 3] {
    [("llama", &LLAMA, 4), ("qwen", &QWEN, 10), ("phi", &PHI, 20)]
}

fn model_gib(key: &ModelKey) -> u64 {
    models().iter().find(|model| model.1 == key).unwrap().2
}

#[derive(Clone, Copy, Debug)]
struct Sketch {
    namespace: &'static str,
    model: usize,
    policy: Policy,
    pin: Option<usize>,
}

fn any_job() -> impl Strategy<Value = Sketch> {
    let policy = prop_oneof![Just(Policy::Fastest), select(&Policy::ALL[..])];
    (
        select(&NAMESPACES[..]),
        0..3_usize,
        policy,
        prop::option::weighted(0.2, 0..8_usize),
    )
        .prop_map(|(namespace, model, policy, pin)| Sketch {
            namespace,
            model,
            policy,
            pin,
        })
}

fn could_run(job: &Job, gpu: &Gpu) -> bool {
    gpu.health == Health::Healthy
        && model_gib(job.model) * GIB <= gpu.memory.unwrap().usable_bytes
        && job.placement.is_none_or(|p| p.gpus == [gpu.name])
}

/// Whether the GPU could load the model once `evict` had gone.
fn has_room(gpu: &Gpu, model: &ModelKey, evict: &[ModelKey]) -> bool {
    let kept = gpu
        .resident
        .iter()
        .filter(|r| r.model != *model && !evict.contains(&r.model));
    kept.clone().count() < gpu.max_models
        && kept.map(|r| r.bytes).sum::<u64>() + model_gib(model) * GIB
            <= gpu.memory.unwrap().usable_bytes
}

/// Plans once, checks each decision against those before it, and carries them out.
fn step(world: &mut Snapshot, learner: &mut Learner, now: Time) {
    let before = world.clone();
    let plan = plan(&before, learner, now);
    let mut served = Vec::new();
    let mut placed = vec![None; before.jobs.len()];
    for decision in plan.decisions {
        let job = &before.jobs[decision.job];
        let is_placed = matches!(decision.outcome, Outcome::Place(_));
        assert!(
            placed[decision.job].replace(is_placed).is_none(),
            "decided twice"
        );
        match decision.outcome {
            Outcome::Place(assignment) => {
                let (gpu, namespace) = (&mut world.gpus[assignment.gpus[0]], job.namespace);
                assert!(could_run(job, gpu) && gpu.tasks.len() < gpu.max_tasks);
                let keeps_worker = gpu.worker == Worker::plain(namespace);
                assert_eq!(assignment.warmth.keeps_worker(), keeps_worker);
                if !keeps_worker {
                    assert!(gpu.tasks.is_empty(), "leased twice");
                    (gpu.worker, gpu.resident) = (Worker::plain(namespace), Vec::new());
                }
                if job.policy == Policy::Fastest {
                    assert!(gpu.tasks.is_empty() && has_room(gpu, job.model, &assignment.evict));
                }
                assign(gpu, job.model, &assignment.evict, 1, now);
                world.last_served.insert(namespace, now);
                served.push(job);
            }
            Outcome::Wait(Wait::RuledOut(tally)) => {
                assert_eq!(tally.total(), world.gpus.len());
                let mut usable = world.gpus.iter().filter(|gpu| could_run(job, gpu));
                assert_eq!(tally.clears_by_itself(), usable.clone().count() > 0);
                assert!(usable.all(|gpu| !gpu.tasks.is_empty()), "a GPU is wasted");
            }
            Outcome::Wait(_) => {}
            other => panic!("{other:?}"),
        }
    }
    for load in plan.prefetches {
        let (gpu, namespace) = (&mut world.gpus[load.gpu], load.namespace);
        assert!(gpu.tasks.is_empty() && gpu.worker == Worker::plain(namespace));
        assert!(has_room(gpu, &load.model.key(), &load.evict));
        assign(gpu, &load.model.key(), &load.evict, 0, now);
    }
    for job in served {
        learner.placed(job.namespace, job.priority, job.created);
    }
    let mut placed = placed.into_iter();
    world
        .jobs
        .retain(|_| !placed.next().flatten().expect("each job is decided"));
}

fn assign(gpu: &mut Gpu, model: &ModelKey, evict: &[ModelKey], size: u64, since: Time) {
    let Worker::Usable(Tenant { namespace, .. }) = gpu.worker else {
        panic!("it has no worker")
    };
    let cold = gpu.resident.iter().all(|resident| resident.model != *model);
    gpu.resident
        .retain(|resident| !evict.contains(&resident.model));
    gpu.tasks.push(Task {
        namespace,
        model: model.clone(),
        size,
        since,
        cold,
        priority: None,
        is_recallable: false,
    });
}

/// Ends the GPU's first task, and leaves its model resident as a worker would.
fn finish(gpu: &mut Gpu, now: Time) {
    let model = gpu.tasks.remove(0).model;
    gpu.resident.retain(|resident| resident.model != model);
    while !has_room(gpu, &model, &[]) {
        gpu.resident.remove(0);
    }
    let bytes = model_gib(&model) * GIB;
    gpu.resident.push(Resident {
        lineage: models().iter().find(|one| *one.1 == model).unwrap().1,
        model,
        tier: Tier::Gpu,
        bytes,
        namespace: None,
    });
    gpu.tasks.iter_mut().for_each(|task| task.since = now);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The stream never lets up, so a job that could be overtaken for ever would be.
    #[test]
    fn no_gpu_is_overcommitted_or_leased_twice_and_no_job_that_can_run_starves(
        hardware in prop_oneof![4 => 1..6_usize, 1 => 90..100_usize].prop_flat_map(|count| {
            prop::collection::vec((select(&[8, 24, 40][..]), prop::bool::weighted(0.9), 1..4_u32), count)
        }),
        watched in prop::collection::vec(any_job(), 1..12),
        stream in prop::collection::vec(any_job(), 1..4),
    ) {
        const WATCHED_FROM: u32 = 10;
        let names: Vec<_> = (0..hardware.len()).map(|n| n.to_string()).collect();
        let pins: Vec<_> = (0..8).map(|n| Placement { gpus: vec![n.to_string()], ..Placement::default() }).collect();
        let expression = Expression::compile("gpu.memoryBytes").unwrap();
        let gpus: Vec<_> = (names.iter().zip(&hardware))
            .map(|(name, &(gib, healthy, _))| Gpu {
                health: if healthy { Health::Healthy } else { Health::Degraded },
                ..sized(empty(name), gib)
            })
            .collect();
        let mut world = snapshot(&gpus, &[]);
        let mut learner = Learner::default();
        for (_, key, gib) in models() {
            for namespace in NAMESPACES {
                learner.measured(namespace, key, footprint(gib), Time::MAX);
            }
            ran(&mut learner, key, "A100", 5.0);
        }

        for tick in 0..1000 {
            let now = STEP * tick;
            for sketch in stream.iter().chain(watched.iter().filter(|_| tick == WATCHED_FROM)) {
                let (name, model, _) = models()[sketch.model];
                let job = Job {
                    namespace: sketch.namespace,
                    model,
                    created: now,
                    placement: sketch.pin.map(|pin| &pins[pin]),
                    expression: Some(&expression),
                    ..job(sketch.policy)
                };
                learner.arrived(job.namespace, &uri(name), job.policy == Policy::Fastest && sketch.pin.is_none(), now);
                world.jobs.push(job);
            }
            step(&mut world, &mut learner, now);
            let owed = |job: &Job| job.created <= STEP * WATCHED_FROM && gpus.iter().any(|gpu| could_run(job, gpu));
            if tick > 3 * WATCHED_FROM && !world.jobs.iter().any(owed) {
                return Ok(());
            }
            for (gpu, &(_, _, steps)) in world.gpus.iter_mut().zip(&hardware) {
                if gpu.tasks.first().is_some_and(|task| task.since + STEP * steps <= now + STEP) {
                    finish(gpu, now + STEP);
                }
            }
        }
        prop_assert!(false, "a job starved");
    }
}
