//! The arithmetic against a model of workers that commit late and report later still.

use std::collections::VecDeque;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warmset_core::{Range, Spans};

use super::allocator::RangeAllocator;
use super::{Batch, Member, Speed};

const TICK_SECONDS: f64 = 0.1;
const COMMIT_SECONDS: f64 = 5.0;

#[derive(Default)]
struct Gpu {
    /// With its engine full.
    per_second: f64,
    /// How many requests fill its engine. With fewer in hand it is slower in proportion.
    width: u64,
    /// From when it runs at which share of its speed.
    slows: Option<(f64, f64)>,
    tasks: VecDeque<(u32, Range)>,
    /// Of its first task: what it has answered and committed, and the most that it has held at once.
    answered: f64,
    committed: u64,
    concurrency: u64,
    member: Member,
}

fn gpu(per_second: f64) -> Gpu {
    Gpu {
        per_second,
        width: 8,
        ..Gpu::default()
    }
}

impl Gpu {
    fn tick(&mut self, now: f64, noise: f64, done: &mut Spans) {
        let Some(&(_, range)) = self.tasks.front() else {
            self.member.silent_seconds = 0.0;
            return;
        };
        let in_hand: u64 = self.tasks.iter().map(|task| task.1.len()).sum();
        let running = self.width.min(in_hand - self.answered as u64);
        let share = self.slows.filter(|s| now >= s.0).map_or(1.0, |s| s.1);
        // A request's time does not depend on how many have finished beside it.
        self.concurrency = self.concurrency.max(running);
        let fullness = self.concurrency as f64 / self.width as f64;
        self.answered += self.per_second * fullness * share * noise * TICK_SECONDS;
        self.member.silent_seconds += TICK_SECONDS;

        let answered = range.len().min(self.answered as u64);
        let seconds = self.member.silent_seconds;
        if (answered == range.len() || seconds >= COMMIT_SECONDS)
            && let Some(new) = Speed::measured(answered - self.committed, seconds, self.concurrency)
        {
            let (speed, end) = (&mut self.member.speed, range.first + answered);
            *speed = Some(speed.map_or(new, |speed| speed.followed_by(new)));
            (self.committed, self.member.silent_seconds) = (answered, 0.0);
            done.insert(Range { end, ..range });
        }
        if done.covers(range) {
            self.tasks.pop_front();
            (self.answered, self.committed, self.concurrency) = (0.0, 0, 0);
        }
    }
}

struct Outcome {
    seconds: f64,
    ranges: Vec<Range>,
}

fn run(requests: u64, mut gpus: Vec<Gpu>, seed: u64) -> Outcome {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    let (mut done, mut seconds, mut ranges) = (Spans::default(), 0.0, Vec::new());
    while done.requests() < requests {
        let members = gpus.iter().map(|gpu| Member {
            ranges: gpu.tasks.iter().copied().collect(),
            ..gpu.member.clone()
        });
        let batch = Batch {
            requests,
            done: done.clone(),
            members: members.collect(),
            ..Batch::default()
        };
        let mut allocator = RangeAllocator::new(&batch, &batch.members.iter().collect::<Vec<_>>());
        allocator.count_on(0..gpus.len());
        for (index, gpu) in gpus.iter_mut().enumerate() {
            gpu.tick(seconds, generator.random_range(0.5..1.5), &mut done);
            if gpu.tasks.len() < 2
                && let Some(range) = allocator.for_member(index)
            {
                assert!(!range.is_empty() && range.end <= requests, "{range}");
                ranges.push(range);
                gpu.tasks.push_back((ranges.len() as u32, range));
            }
        }
        seconds += TICK_SECONDS;
        assert!(seconds < 10_000.0, "seed {seed} never ends: {done:?}");
    }
    Outcome { seconds, ranges }
}

#[track_caller]
fn assert_efficient(outcome: &Outcome, ideal_seconds: f64, seed: u64) {
    let (seconds, share) = (outcome.seconds, ideal_seconds / outcome.seconds);
    assert!(share >= 0.9, "seed {seed}: {seconds} s for {ideal_seconds}");
}

#[test]
fn two_gpus_at_three_to_one_reach_nine_tenths_of_their_summed_speed() {
    for seed in 0..20 {
        let slow = ChaCha8Rng::seed_from_u64(seed).random_range(2.0..500.0);
        let requests = (4.0 * slow * 120.0) as u64;
        let outcome = run(requests, vec![gpu(slow), gpu(3.0 * slow)], seed);
        assert_efficient(&outcome, 120.0, seed);
        assert!(outcome.ranges.len() < 60, "{}", outcome.ranges.len());
        let given: u64 = outcome.ranges.iter().map(|range| range.len()).sum();
        assert!(given <= requests + requests / 50, "{given} of {requests}");
    }
}

#[test]
fn so_does_any_mix() {
    for seed in 0..20 {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        let speeds: Vec<_> = (0..generator.random_range(1..12))
            .map(|_| 2_f64.powf(generator.random_range(1.0..8.0)))
            .collect();
        let requests = (speeds.iter().sum::<f64>() * 120.0) as u64;
        let outcome = run(requests, speeds.into_iter().map(gpu).collect(), seed);
        assert_efficient(&outcome, 120.0, seed);
    }
}

#[test]
fn a_gpu_that_slows_or_stops_at_any_time_holds_the_job_up_for_seconds_only() {
    for seed in 0..40 {
        let at = ChaCha8Rng::seed_from_u64(seed).random_range(0.0..100.0);
        let share = [0.0, 0.02][seed as usize % 2];
        let ailing = Gpu {
            slows: Some((at, share)),
            ..gpu(100.0)
        };
        let outcome = run(20_000, vec![ailing, gpu(100.0)], seed);
        let ideal_seconds = at + (200.0 - 2.0 * at) / (1.0 + share);
        let late_seconds = outcome.seconds - ideal_seconds;
        assert!(late_seconds < 45.0, "seed {seed}: {late_seconds} s late");
    }
}

#[test]
fn slow_answers_still_fill_a_wide_engine() {
    // Each answer takes 32 s, so ten seconds' worth of requests would leave most of it empty.
    let wide = Gpu {
        width: 256,
        ..gpu(8.0)
    };
    assert_efficient(&run(8000, vec![wide], 0), 1000.0, 0);
}

#[test]
fn a_range_is_about_ten_seconds_of_work() {
    let outcome = run(100_000, vec![gpu(200.0)], 0);
    let longest = outcome.ranges.iter().map(|range| range.len()).max();
    assert!((1800..2400).contains(&longest.unwrap()), "{longest:?}");
}

#[test]
fn newcomers_share_a_small_job_and_keep_off_what_has_failed() {
    let range = |first, end| Range { first, end };
    let batch = Batch {
        requests: 10,
        done: Spans::from_iter([range(0, 2)]),
        ..Batch::default()
    };
    let mut allocator = RangeAllocator::new(&batch, &[]);
    let avoid = Spans::from_iter([range(2, 5)]);
    let given = [2, 1, 1, 1].map(|newcomers| allocator.for_newcomer(None, newcomers, &avoid));
    let expected = [range(5, 9), range(9, 10), range(2, 5)].map(Some);
    assert_eq!((&given[..3], given[3]), (&expected[..], None));
}
