//! The workers that count as a batch's in one cycle.

use warmset_core::{Range, Spans};

use super::allocator::RangeAllocator;
use super::batch::{Batch, Member};
use super::speed::Speed;
use crate::time::Clock;

pub struct BatchWorkers<'a> {
    pub batch: &'a Batch,
    pub allocator: RangeAllocator<'a>,
    /// In the allocator's order: the active ones, the fastest first, and then the idle ones.
    pub members: Vec<&'a Member>,
    /// How many members are active: they have a range, or their GPUs are kept for the next.
    pub active: usize,
    /// How many workers have joined in this cycle.
    pub newcomers: usize,
}

impl<'a> BatchWorkers<'a> {
    /// `has_no_task` answers for a GPU.
    pub fn new(batch: &'a Batch, has_no_task: impl Fn(usize) -> bool, clock: &Clock) -> Self {
        let is_idle =
            |it: &Member| !it.gpus.is_empty() && it.gpus.iter().all(|&gpu| has_no_task(gpu));
        // A first range may take less time than a report does. Unless its GPU were kept, the batch
        // would lose it as soon as it had loaded its model there.
        let is_kept =
            |it: &Member| it.has_just_succeeded && is_idle(it) && !clock.has_reached(it.turn_end);
        let rate = |it: &Member| it.working_speed().map_or(0.0, Speed::per_second);
        let mut all: Vec<_> = batch.members.iter().collect();
        all.sort_by(|a, b| rate(b).total_cmp(&rate(a)).then(a.gpus.cmp(&b.gpus)));
        let (mut members, rest): (Vec<_>, Vec<_>) =
            (all.into_iter()).partition(|it| !it.ranges.is_empty() || is_kept(it));
        let active = members.len();
        let mut allocator = RangeAllocator::new(batch, &members);
        // Until the end, an idle worker rejoins through the queue. At the end it can only relieve another.
        if allocator.is_exhausted() {
            members.extend(rest.into_iter().filter(|it| is_idle(it)));
            allocator = RangeAllocator::new(batch, &members);
        }
        Self {
            batch,
            allocator,
            members,
            active,
            newcomers: 0,
        }
    }

    /// The GPUs of the active members that have run out of ranges.
    pub fn kept_gpus(&self) -> impl Iterator<Item = usize> {
        let kept = (self.members[..self.active].iter()).filter(|it| it.ranges.is_empty());
        kept.flat_map(|it| it.gpus.iter().copied())
    }

    /// How many more workers the batch could use.
    pub fn vacancies(&self) -> usize {
        let useful = usize::try_from(self.allocator.useful_newcomers()).unwrap_or(usize::MAX);
        let allowed = (self.batch.parallelism).saturating_sub(self.active + self.newcomers);
        allowed.min(useful)
    }

    /// The first range of the worker on this GPU, if there is one for it.
    pub fn join(&mut self, gpu: usize) -> Option<Range> {
        let former = self.batch.members.iter().find(|it| it.gpus.contains(&gpu));
        let (speed, nothing) = (former.and_then(|it| it.speed), Spans::default());
        let avoid = if self.active > 0 {
            &self.batch.failed
        } else {
            &nothing
        };
        let range = self
            .allocator
            .for_newcomer(speed, self.vacancies(), avoid)?;
        self.newcomers += 1;
        Some(range)
    }
}
