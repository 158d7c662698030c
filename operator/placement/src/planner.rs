//! Puts queue, filter and policy together.

use crate::queue::Queue;
use crate::{Job, Obstacle, Snapshot, Tally, Time, Warmth, policy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    /// An index into the snapshot's jobs.
    pub job: usize,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The job gets the GPU at this index in the snapshot.
    Place { gpu: usize, why: Warmth },
    /// No GPU can take the job.
    Wait(Tally),
    /// The job's back-off has not ended.
    BackOff,
}

/// One decision for each job, in the order of their turns.
///
/// Each takes those before it as carried out and is made only when asked for, so a caller may stop
/// at any point and pays only for what it used.
pub fn plan(snapshot: &Snapshot, now: Time) -> impl Iterator<Item = Decision> {
    let mut queue = Queue::new(snapshot);
    let mut fleet = Fleet::new(snapshot);
    std::iter::from_fn(move || {
        let job = queue.peek()?;
        let outcome = fleet.offer(&snapshot.jobs[job], now);
        queue.advance(matches!(outcome, Outcome::Place { .. }).then_some(now));
        Some(Decision { job, outcome })
    })
}

/// The GPUs, as the decisions so far have left them.
struct Fleet<'a> {
    snapshot: &'a Snapshot<'a>,
    free: Vec<usize>,
    ruled_out: Tally,
}

impl<'a> Fleet<'a> {
    fn new(snapshot: &'a Snapshot<'a>) -> Self {
        let (mut free, mut ruled_out) = (Vec::new(), Tally::default());
        for (index, gpu) in snapshot.gpus.iter().enumerate() {
            match gpu.obstacle() {
                Some(obstacle) => ruled_out.add(obstacle),
                None => free.push(index),
            }
        }
        Self {
            snapshot,
            free,
            ruled_out,
        }
    }

    fn offer(&mut self, job: &Job, now: Time) -> Outcome {
        if now < job.not_before {
            return Outcome::BackOff;
        }
        let candidates = self.free.iter().map(|&index| &self.snapshot.gpus[index]);
        let Some((position, why)) = policy::choose(job, candidates) else {
            return Outcome::Wait(self.ruled_out);
        };
        self.ruled_out.add(Obstacle::Busy);
        let gpu = self.free.remove(position);
        Outcome::Place { gpu, why }
    }
}
