//! What it costs to take a GPU, and a set of them. The fields of each type are in the order in which
//! they rank it.

use super::{Effort, SetSearch};
use crate::snapshot::Worker;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// How often the job has failed on its GPUs, or its model has run out of memory there.
    pub failures: usize,
    /// The greatest [`Effort`] of its GPUs and neighbours.
    effort: usize,
    /// How many workers have to finish or be preempted.
    pub busy: usize,
    needs_new_worker: bool,
    /// How many GPUs lose their workers.
    evicted: usize,
    /// How many pairs of its GPUs have no `NVLink` between them.
    unlinked: usize,
    /// How many idle GPUs its node has. The fullest node goes first, so that empty ones stay empty.
    idle: usize,
}

/// The same for one GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Price {
    failures: usize,
    /// Whether it takes more of a quota that has no room for a whole set.
    takes_quota: bool,
    effort: usize,
    pub evicted: usize,
    pub gpu: usize,
}

impl Price {
    /// A GPU `is_freed` if the set has another of its worker's, so that it costs nothing more.
    pub fn rank(&self, is_freed: bool) -> impl Ord + use<> {
        let cost = (!is_freed).then_some((self.effort, self.evicted));
        (self.failures, self.takes_quota, cost)
    }
}

impl SetSearch<'_, '_> {
    pub(super) fn price(&self, gpu: usize, effort: Effort) -> Option<Price> {
        let effort = effort(gpu).filter(|_| self.fits(gpu))?;
        let (namespace, width) = (self.job.namespace, self.job.gpu_count());
        Some(Price {
            failures: self.failures(gpu),
            takes_quota: self.quotas.spare(namespace, gpu) < width
                && self.quotas.own(namespace).binary_search(&gpu).is_err(),
            effort,
            evicted: self.evicted(gpu),
            gpu,
        })
    }

    /// Ranks a node by its GPUs' prices, at far less cost than finding its cheapest set.
    pub(super) fn estimate(&self, prices: &mut [Price]) -> impl Ord + use<> {
        prices.sort_unstable();
        let (fleet, job, cheapest) = (self.fleet, self.job, &prices[..self.job.gpu_count()]);
        let sum = |of: &dyn Fn(&Price) -> usize| cheapest.iter().map(of).sum::<usize>();
        let mut resident = fleet.slots[prices[0].gpu].gpu.resident.iter();
        (
            sum(&|it| it.failures),
            cheapest.iter().map(|it| it.effort).max(),
            sum(&|it| usize::from(it.effort > 0 && fleet.first_member(it.gpu) == it.gpu)),
            sum(&|it| it.evicted.min(1)),
            !resident.any(|held| held.model.has_files_of(job.model)),
            fleet.slots[prices[0].gpu].gpu.nvlink_peers.is_empty(),
            prices.len(),
        )
    }

    pub(super) fn cost(&self, gpus: &[usize], neighbours: &[usize], effort: Effort) -> Cost {
        let (fleet, slots) = (self.fleet, &self.fleet.slots);
        let all = || gpus.iter().chain(neighbours).copied();
        let mut workers: Vec<_> = all().map(|gpu| fleet.first_member(gpu)).collect();
        workers.sort_unstable();
        workers.dedup();
        let pairs = gpus.iter().flat_map(|&a| gpus.iter().map(move |&b| (a, b)));
        let on_node = fleet.gpus_by_node()[slots[gpus[0]].gpu.node].iter();
        Cost {
            failures: gpus.iter().map(|&gpu| self.failures(gpu)).sum(),
            effort: all().filter_map(effort).max().unwrap_or(0),
            busy: workers.iter().filter(|&&gpu| slots[gpu].tasks > 0).count(),
            needs_new_worker: !fleet.warmth(self.job, gpus).keeps_worker(),
            evicted: workers.iter().map(|&gpu| self.evicted(gpu)).sum(),
            unlinked: pairs.filter(|&(a, b)| !self.is_linked(a, b)).count() / 2,
            idle: on_node.filter(|&&gpu| slots[gpu].is_idle()).count(),
        }
    }

    /// As [`Cost::failures`].
    pub fn failures(&self, gpu: usize) -> usize {
        let gpu = self.fleet.slots[gpu].gpu;
        self.job.failures_on(gpu) + usize::from(self.job.oom_on.contains(&gpu.name))
    }

    fn evicted(&self, gpu: usize) -> usize {
        let slot = &self.fleet.slots[gpu];
        match slot.worker {
            Worker::None | Worker::Unavailable => 0,
            Worker::Usable(_) | Worker::Outdated => slot.width(),
        }
    }
}
