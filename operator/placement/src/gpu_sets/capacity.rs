//! How large a worker the nodes and pools could hold, whatever they are doing at present.

use std::cmp::Reverse;

use foldhash::HashMap;
use warmset_core::Footprint;
use warmset_core::limits::MAX_GPUS_PER_WORKER;

use crate::filter::{Filter, Need, Obstacle, groups};
use crate::snapshot::{Availability, Gpu, Job, Snapshot};

/// A GPU that is out of service for one of these reasons is not expected back soon.
const LASTING: [Obstacle; 5] = [
    Obstacle::Excluded,
    Obstacle::Unhealthy,
    Obstacle::Unschedulable,
    Obstacle::NodeLeaving,
    Obstacle::NodeCordoned,
];

/// For each number of GPUs from 1: the most memory that each of so many of one node has, if any node
/// has so many.
#[derive(Clone, Copy, Default)]
pub struct Capacity([Option<u64>; MAX_GPUS_PER_WORKER as usize]);

/// Worked out once for all the jobs with the same filters, and only for those that fit no GPU.
#[derive(Default)]
pub struct Capacities<'a>(HashMap<(Filter<'a>, bool), Capacity>);

impl<'a> Capacities<'a> {
    pub fn of(&mut self, snapshot: &Snapshot<'a>, job: &Job<'a>) -> Capacity {
        let key = (Filter::of_hardware(job), job.is_tied_to_nodes());
        *self.0.entry(key).or_insert_with_key(|(filter, is_tied)| {
            let is_usable = |&index: &usize| {
                let gpu = &snapshot.gpus[index];
                let node = &snapshot.nodes[gpu.node];
                filter.allows(gpu, node)
                    && (gpu.out_of_service(node)).is_none_or(|it| !LASTING.contains(&it))
            };
            let mut capacity = Capacity::default();
            for mut group in groups(snapshot, (0..snapshot.gpus.len()).filter(is_usable)) {
                group.sort_by_key(|&gpu| Reverse(bytes_when_free(&snapshot.gpus[gpu])));
                capacity.add(
                    group
                        .iter()
                        .map(|&gpu| bytes_when_free(&snapshot.gpus[gpu])),
                );
            }
            for it in &snapshot.pools {
                if !is_tied && filter.allows_pool(it.pool) {
                    capacity.add(std::iter::repeat_n(it.usable_bytes, it.pool.gpus_per_node));
                }
            }
            capacity
        })
    }
}

fn bytes_when_free(gpu: &Gpu) -> u64 {
    match gpu.memory {
        Some(memory) if gpu.availability == Availability::OtherPod => memory.usable_when_new(),
        _ => gpu.usable_bytes(),
    }
}

impl Capacity {
    /// Adds a node, given its GPUs' memory with the largest first.
    fn add(&mut self, bytes: impl Iterator<Item = u64>) {
        for (most, bytes) in self.0.iter_mut().zip(bytes) {
            *most = Some(bytes).max(*most);
        }
    }

    /// Whether some node has so many GPUs that each fit their share of the `whole` model.
    pub fn holds(&self, whole: Option<Footprint>, gpus: usize) -> bool {
        let bytes = self.0.get(gpus - 1).copied().flatten();
        bytes.is_some_and(|bytes| whole.is_none_or(|it| it.per_gpu(gpus).fits(bytes)))
    }

    /// What a model needs that no node holds on any of these numbers of GPUs, which are in order. It is
    /// the fewest that would do if they were of the largest size that there is.
    pub fn need(&self, whole: Option<Footprint>, counts: &[usize]) -> Option<Need> {
        let largest_bytes = self.0[0]?;
        let share = |gpus: usize| whole.map(|it| it.per_gpu(gpus).least_bytes());
        let fewest = (counts.iter()).find(|&&gpus| share(gpus) <= Some(largest_bytes));
        let gpus = *fewest.or(counts.last()).filter(|&&gpus| gpus > 1)?;
        let most = self.0.iter().flatten().count();
        Some(Need {
            gpus,
            may_be_fewer: counts.len() == 1 && (1..gpus).any(|fewer| self.holds(whole, fewer)),
            bytes: share(gpus),
            most: (most, self.0[most - 1]?),
        })
    }
}
