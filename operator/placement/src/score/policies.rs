//! The policies that bind early: each sorts the GPUs that would accept the job by its own key, and
//! the job may join a worker's queue. They leave eviction to the worker.

use std::cmp::Reverse;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warmset_core::{Policy, Workload};

use crate::expression::{ExpressionError, Scalar};
use crate::fleet::{Fleet, Slot};
use crate::plan::{Warmth, Why};
use crate::snapshot::{Job, Snapshot};
use crate::time::Time;

type Candidate<'s> = (usize, &'s Slot<'s>);

pub struct Policies {
    next_in_turn: usize,
    generator: ChaCha8Rng,
}

impl Policies {
    pub fn new(snapshot: &Snapshot, now: Time) -> Self {
        let last = (snapshot.last_in_turn).and_then(|name| snapshot.gpu_named(name));
        let mut generator = ChaCha8Rng::seed_from_u64(snapshot.seed);
        generator.set_stream(now.as_secs() << 30 | u64::from(now.subsec_nanos()));
        Self {
            next_in_turn: last.map_or(0, |last| last + 1),
            generator,
        }
    }

    /// At least one of `gpus` must accept the job. One on which it has failed is the last resort.
    pub fn choose<'a>(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        gpus: &[usize],
    ) -> Result<(usize, Why), ExpressionError> {
        let (mut candidates, mut has_wide_worker) = (Vec::with_capacity(gpus.len()), false);
        for &gpu in gpus {
            let slot = &fleet.slots[gpu];
            if slot.accepts(job) {
                candidates.push((gpu, slot));
                has_wide_worker |= slot.width() > 1;
            }
        }
        // So is one that would cost a worker with several GPUs all of them.
        if !job.failed_on.is_empty() || has_wide_worker {
            let harm = |(_, slot): &Candidate| (job.failures_on(slot.gpu), slot.width());
            let least = candidates.iter().map(harm).min();
            candidates.retain(|candidate| Some(harm(candidate)) == least);
        }
        self.choose_among(fleet, job, &candidates)
    }

    /// There is at least one candidate, and each accepts the job or stands for a set that does.
    pub fn choose_among<'a>(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        candidates: &[Candidate],
    ) -> Result<(usize, Why), ExpressionError> {
        Ok(match job.policy {
            Policy::Residency => residency(fleet, job, candidates),
            Policy::RoundRobin => {
                let (gpu, _) = least(candidates, |(gpu, _)| (gpu < self.next_in_turn, gpu));
                self.next_in_turn = gpu + 1;
                (gpu, Why::InTurn)
            }
            Policy::LeastLoaded => {
                let (gpu, &Slot { tasks, .. }) = least(candidates, |_| ());
                (gpu, Why::FewestTasks { tasks })
            }
            Policy::MostMemoryFree => {
                let key = |(_, slot): Candidate| Reverse(slot.free_bytes());
                (least(candidates, key).0, Why::MostMemoryFree)
            }
            Policy::BestCompute => {
                let key = |(_, slot): Candidate| Reverse(slot.gpu.compute_capability);
                (least(candidates, key).0, Why::BestCompute)
            }
            Policy::WeightedRandom => self.draw(candidates),
            Policy::Custom => {
                let expression = job.expression.ok_or(ExpressionError::Missing)?;
                let mut scorer = expression.scorer([job.size, job.failed_on.len() as u64]);
                let mut best: Option<(f64, Reverse<_>)> = None;
                for &(gpu, slot) in candidates {
                    let node = fleet.snapshot.nodes[slot.gpu.node].name;
                    let value = scorer.score(slot.gpu.name, |name| field(name, slot, node, job))?;
                    let score = Some((value, Reverse((slot.tasks, slot.is_on_empty_node, gpu))));
                    if score > best {
                        best = score;
                    }
                }
                let (value, Reverse((.., gpu))) = best.expect("a GPU accepts the job");
                (gpu, Why::HighestValue { value })
            }
            Policy::Fastest => unreachable!("it binds late"),
        })
    }

    /// A GPU of weight zero is used only when there is no other.
    fn draw(&mut self, candidates: &[Candidate]) -> (usize, Why) {
        let weight = |(_, slot): &Candidate| u64::from(slot.gpu.weight);
        let total: u64 = candidates.iter().map(weight).sum();
        let ticket = self.generator.random_range(0..total.max(1));
        let mut passed = 0;
        let drawn = candidates.iter().find(|candidate| {
            passed += weight(candidate);
            passed > ticket
        });
        let (gpu, slot) = drawn.copied().unwrap_or_else(|| least(candidates, |_| ()));
        let weight = slot.gpu.weight;
        (gpu, Why::Drawn { weight })
    }
}

/// One of the GPU's fields, as an expression sees it.
fn field<'a>(name: &str, slot: &Slot<'a>, node: &'a str, job: &Job) -> Scalar<'a> {
    match name {
        "name" => Scalar::Text(slot.gpu.name),
        "node" => Scalar::Text(node),
        "product" => Scalar::Text(slot.gpu.product),
        "computeCapability" => Scalar::Version(slot.gpu.compute_capability),
        "memoryBytes" => Scalar::Count(slot.gpu.memory.map_or(0, |it| it.usable_bytes)),
        "freeBytes" => Scalar::Count(slot.free_bytes()),
        "weight" => Scalar::Count(slot.gpu.weight.into()),
        "tasks" => Scalar::Count(slot.tasks as u64),
        "warm" => Scalar::Flag(slot.warmth(job) == Warmth::Warm),
        _ => unreachable!("an expression that names another field does not compile"),
    }
}

/// The candidate with the least key. Ties go to the least loaded, then to a node that is in use, and
/// then to the first.
fn least<'s, K: Ord>(
    candidates: &[Candidate<'s>],
    key: impl Fn(Candidate<'s>) -> K,
) -> Candidate<'s> {
    (candidates.iter().copied())
        .min_by_key(|&(gpu, slot)| (key((gpu, slot)), slot.tasks, slot.is_on_empty_node, gpu))
        .expect("a GPU accepts the job")
}

/// What `Residency` looks for, best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    WarmAndIdle,
    Updates,
    Empty { too_small: bool, bytes: u64 },
    WarmAndBusy,
    Headroom(Reverse<u64>),
}

fn residency<'a>(fleet: &Fleet<'a>, job: &Job<'a>, candidates: &[Candidate]) -> (usize, Why) {
    let model_bytes = fleet.learner.weight_bytes(job) / job.gpu_count() as u64;
    let preference = |(gpu, slot): Candidate| {
        let bytes = slot.gpu.usable_bytes();
        match (slot.warmth(job) == Warmth::Warm, slot.is_idle()) {
            (true, true) => Preference::WarmAndIdle,
            (true, false) => Preference::WarmAndBusy,
            (false, true) if fleet.overwritten(job, gpu).is_some() => Preference::Updates,
            // Only an assumed size can be too large here. It ranks a GPU, and rules none out.
            (false, true) if slot.is_empty() => Preference::Empty {
                too_small: bytes < model_bytes,
                bytes: bytes.abs_diff(model_bytes),
            },
            (false, _) => Preference::Headroom(Reverse(
                (slot.models(Workload::default().assumed_bytes()))
                    .fold(bytes, |left, (_, bytes)| left.saturating_sub(bytes)),
            )),
        }
    };
    let (gpu, slot) = least(candidates, preference);
    let why = match preference((gpu, slot)) {
        Preference::WarmAndIdle => Why::WarmAndIdle,
        Preference::Updates => Why::Updates,
        Preference::Empty { .. } => Why::SmallestEmpty,
        Preference::WarmAndBusy => Why::BehindWarm { tasks: slot.tasks },
        Preference::Headroom(_) => Why::MostHeadroom,
    };
    (gpu, why)
}
