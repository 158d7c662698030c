//! Seeded streams of jobs of several widths, stepped through time with the invariants checked.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use warmset_core::{Policy, Priority};
use warmset_placement::{
    Assignment, GpuQuota, Job, Learner, Limits, Outcome, QuotaResource, Resources, Snapshot, Task,
    Teams, Tenant, Time, Why, Worker, plan,
};

use crate::builders::{LLAMA, footprint, holding};
use crate::wide_builders::{nodes, wide};

/// The first has a team limit, and the second a quota.
const NAMESPACES: [&str; 3] = ["limited", "quota", "free"];
const MAX_GPUS: usize = 4;
const STEP: Time = Time::from_secs(10);
const WATCHED_FROM: u32 = 10;
/// Of each namespace, priority and width, so that the queue stays short though it never empties.
const MAX_WAITING: usize = 2;

fn any_job() -> impl Strategy<Value = Job<'static>> {
    let policies = [Policy::Fastest, Policy::Residency, Policy::LeastLoaded];
    let priorities = [
        Priority::Normal,
        Priority::Normal,
        Priority::Low,
        Priority::High,
    ];
    let kind = (
        select(&NAMESPACES[..]),
        select(priorities.to_vec()),
        select(policies.to_vec()),
    );
    (kind, select(&[1, 1, 2, 3, 4, 8][..]), 1..6_u64).prop_map(
        |((namespace, priority, policy), gpus, size)| Job {
            namespace,
            priority,
            policy,
            size,
            // A worker's profile decides its size.
            requests: Resources {
                cpu_millis: gpus as u64 + 1,
                ..Resources::default()
            },
            ..wide(gpus)
        },
    )
}

struct World<'a> {
    snapshot: Snapshot<'a>,
    /// The CPU of each node.
    cpu_millis: Vec<u64>,
    learner: Learner,
    now: Time,
}

impl<'a> World<'a> {
    fn members(&self, gpu: usize) -> Vec<usize> {
        let members = &self.snapshot.gpus[gpu].members;
        if members.is_empty() {
            vec![gpu]
        } else {
            members.clone()
        }
    }

    fn stop_worker(&mut self, gpu: usize) {
        for member in self.members(gpu) {
            let gpu = &mut self.snapshot.gpus[member];
            (gpu.worker, gpu.holder, gpu.worker_size) = (Worker::None, None, Resources::default());
            (gpu.members, gpu.tasks, gpu.resident) = Default::default();
        }
    }

    fn could_run(&self, job: &Job) -> bool {
        let size = |node| {
            self.snapshot
                .gpus
                .iter()
                .filter(|gpu| gpu.node == node)
                .count()
        };
        let mut nodes = self.cpu_millis.iter().enumerate();
        (job.namespace == "free" || job.gpu_count() <= MAX_GPUS)
            && nodes
                .any(|(node, &cpu)| size(node) >= job.gpu_count() && cpu >= job.requests.cpu_millis)
    }

    fn start(
        &mut self,
        job: &Job<'a>,
        Assignment {
            gpus,
            warmth,
            why,
            aged_levels,
            ..
        }: &Assignment,
    ) {
        let all = &self.snapshot.gpus;
        assert_eq!(BTreeSet::from_iter(gpus).len(), job.gpu_count());
        assert!(gpus.iter().all(|&gpu| all[gpu].node == all[gpus[0]].node));
        let (namespace, profile) = (job.namespace, job.profile);
        let worker = Worker::Usable(Tenant { namespace, profile });
        let mut victims = gpus.iter().flat_map(|&gpu| &all[gpu].tasks);
        let preempts = matches!(why, Why::Preempts { .. });
        if preempts {
            assert!(victims.all(|task| job.priority.preempts(task.priority.unwrap())));
        } else if !warmth.keeps_worker() {
            assert!(victims.next().is_none(), "a busy worker is replaced");
        }
        if warmth.keeps_worker() {
            assert_eq!(
                (all[gpus[0]].worker, &self.members(gpus[0])),
                (worker, gpus)
            );
        } else {
            for &gpu in gpus {
                self.stop_worker(gpu);
            }
        }
        for &index in gpus {
            let gpu = &mut self.snapshot.gpus[index];
            (gpu.worker, gpu.holder, gpu.worker_size) = (worker, Some(namespace), job.requests);
            gpu.members = gpus.iter().copied().filter(|_| gpus.len() > 1).collect();
            gpu.resident = holding("", namespace, &[&LLAMA]).resident;
            gpu.tasks.retain(|_| !preempts);
            gpu.tasks.push(Task {
                namespace,
                model: LLAMA.clone(),
                size: job.size,
                since: self.now,
                cold: false,
                priority: Some(job.priority.raised(*aged_levels)),
                is_recallable: false,
            });
        }
        self.snapshot.last_served.insert(namespace, self.now);
        if *aged_levels > 0 {
            (self.snapshot.last_promoted).insert((namespace, job.priority), self.now);
        }
        self.learner.placed(namespace, job.priority, job.created);
    }

    /// Also checks that no node is overcommitted.
    fn count_free_cpu(&mut self) {
        let mut free = self.cpu_millis.clone();
        for (index, gpu) in self.snapshot.gpus.iter().enumerate() {
            if self.members(index)[0] == index {
                free[gpu.node] = free[gpu.node]
                    .checked_sub(gpu.worker_size.cpu_millis)
                    .unwrap();
            }
        }
        for (node, cpu_millis) in self.snapshot.nodes.iter_mut().zip(free) {
            node.free = Some(Resources {
                cpu_millis,
                ..Resources::default()
            });
        }
    }

    fn step(&mut self) {
        self.count_free_cpu();
        let (before, learner) = (self.snapshot.clone(), self.learner.clone());
        let plan = plan(&before, &learner, self.now);
        let mut waiting: Vec<_> = before.jobs.iter().cloned().map(Some).collect();
        for (index, job) in waiting.iter_mut().flatten().enumerate() {
            job.reserved_node = plan.reservations.get(&index).copied();
            assert!(job.reserved_node.is_none() || self.could_run(job));
        }
        for decision in &plan.decisions {
            if let Outcome::Place(assignment) = &decision.outcome {
                self.start(&waiting[decision.job].take().unwrap(), assignment);
            }
        }
        for &gpu in &plan.removals {
            assert!(self.snapshot.gpus[gpu].tasks.is_empty());
            self.stop_worker(gpu);
        }
        self.snapshot.jobs = waiting.into_iter().flatten().collect();

        let held_by =
            |namespace| (self.snapshot.gpus.iter()).filter(move |it| it.holder == Some(namespace));
        assert!(
            held_by("limited")
                .filter(|gpu| !gpu.tasks.is_empty())
                .count()
                <= MAX_GPUS
        );
        assert!(held_by("quota").count() <= MAX_GPUS);

        self.now += STEP;
        for gpu in &mut self.snapshot.gpus {
            let has_ended =
                |task: &Task| task.since + STEP * u32::try_from(task.size).unwrap() <= self.now;
            if gpu.tasks.first().is_some_and(has_ended) {
                gpu.tasks.remove(0);
                gpu.tasks.iter_mut().for_each(|task| task.since = self.now);
            }
        }
    }

    fn submit(&mut self, job: &Job<'a>) {
        self.snapshot.jobs.push(Job {
            created: self.now,
            ..job.clone()
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 256,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    /// The stream never lets up, so a job that could be overtaken for ever would be.
    #[test]
    fn sets_are_whole_limits_hold_and_no_job_of_any_width_starves(
        hardware in prop::collection::vec((select(&[1, 2, 4, 8_u32][..]), 1..3_u64), 1..4),
        watched in prop::collection::vec(any_job(), 1..6),
        stream in prop::collection::vec(any_job(), 1..5),
    ) {
        let limits = Limits { max_gpus: Some(MAX_GPUS), ..Limits::default() };
        let teams = Teams { namespaces: [("limited".to_owned(), limits)].into(), ..Teams::default() };
        let resource = QuotaResource::Extended;
        let quota = GpuQuota { name: "gpus", resource, hard: MAX_GPUS, used_by_others: 0, admitted: 0 };
        let mut world = World {
            snapshot: Snapshot {
                teams: Some(&teams),
                gpu_quotas: vec![("quota", quota)],
                ageing: STEP * 10,
                ..nodes(&hardware.iter().map(|it| it.0).collect::<Vec<_>>())
            },
            cpu_millis: hardware.iter().map(|&(gpus, each)| u64::from(gpus) * each + 1).collect(),
            learner: Learner::default(),
            now: Time::ZERO,
        };
        for gpu in &mut world.snapshot.gpus {
            gpu.quota_resource = Some(resource);
        }
        for namespace in NAMESPACES {
            world.learner.measured(namespace, &LLAMA, footprint(1), Time::MAX);
        }

        for tick in 0..1000 {
            for job in &stream {
                let kind = |it: &Job<'_>| (it.namespace == job.namespace, it.priority, it.gpu_count());
                if world.snapshot.jobs.iter().filter(|it| kind(it) == kind(job)).count() < MAX_WAITING {
                    world.submit(job);
                }
            }
            for job in watched.iter().filter(|_| tick == WATCHED_FROM) {
                world.submit(job);
            }
            world.step();
            let is_owed = |job: &Job| job.created <= STEP * WATCHED_FROM && world.could_run(job);
            if tick > 3 * WATCHED_FROM && !world.snapshot.jobs.iter().any(is_owed) {
                return Ok(());
            }
        }
        let waiting = world.snapshot.jobs.iter();
        let waiting: Vec<_> = waiting.map(|it| (it.namespace, it.priority, it.gpu_count(), it.created)).collect();
        prop_assert!(false, "a job starved among {waiting:?}");
    }
}
