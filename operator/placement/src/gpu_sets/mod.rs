//! Which GPUs of one node a worker that needs several would take.
//!
//! A set is all or nothing: it has as many GPUs as the job needs, of one node and one product. The
//! same search finds the idle sets that a job could start on, the sets that it could preempt, and
//! the set to reserve for it. They differ only in which GPUs the caller lets it take.

mod capacity;
mod cost;

use std::cmp::Reverse;

use foldhash::HashMap;

pub use self::capacity::Capacities;
pub use self::cost::Cost;
use crate::filter::Quotas;
use crate::fleet::Fleet;
use crate::snapshot::{Job, Resources, Worker};

/// How many nodes of each product are searched, when the rest look no better at a glance.
pub const SHORTLIST: usize = 8;

/// What it takes to have a GPU: 0 if it is idle, and more the less readily its tasks give way. It is
/// `None` if the job cannot have the GPU.
pub type Effort<'f> = &'f dyn Fn(usize) -> Option<usize>;

/// Its fields are in the order in which they rank it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuSet {
    pub cost: Cost,
    /// In the snapshot's order.
    pub gpus: Vec<usize>,
    /// Other GPUs whose workers must go, to free the node's CPU and memory or the namespace's quota.
    pub neighbours: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct SetSearch<'s, 'a> {
    pub fleet: &'s Fleet<'a>,
    pub quotas: &'s Quotas<'a>,
    pub job: &'s Job<'a>,
    /// As [`Feasible::groups`](crate::filter::Feasible::groups).
    pub groups: &'s [Vec<usize>],
    /// The memory that each GPU must have.
    pub least_bytes: u64,
    /// Whether a set may have neighbours.
    pub may_clear: bool,
}

impl SetSearch<'_, '_> {
    /// The cheapest set of each of the most promising nodes, up to `per_product`, the cheapest first.
    pub fn sets(&self, per_product: usize, effort: Effort) -> Vec<GpuSet> {
        let (mut promising, mut prices) = (Vec::new(), Vec::new());
        for (index, group) in self.groups.iter().enumerate() {
            prices.clear();
            prices.extend(group.iter().filter_map(|&gpu| self.price(gpu, effort)));
            if prices.len() >= self.job.gpu_count() {
                promising.push((self.estimate(&mut prices), index));
            }
        }
        promising.sort_unstable();
        let (mut sets, mut found) = (Vec::new(), HashMap::<_, usize>::default());
        for (_, index) in promising {
            let group = &self.groups[index];
            let found = (found.entry(self.fleet.slots[group[0]].gpu.product)).or_default();
            if *found < per_product
                && let Some(set) = self.cheapest_in(group, effort)
            {
                *found += 1;
                sets.push(set);
            }
        }
        sets.sort_unstable();
        sets
    }

    /// The GPUs of each worker that could run the job as it is, busy or not.
    pub fn workers(&self) -> impl Iterator<Item = &[usize]> {
        let slots = &self.fleet.slots;
        self.groups.iter().flat_map(move |group| {
            let is_usable = move |gpu: &usize| {
                group.contains(gpu) && self.fits(*gpu) && !slots[*gpu].is_reserved
            };
            let firsts = (group.iter()).filter(|&gpu| slots[*gpu].members.first() == Some(gpu));
            (firsts.map(|&gpu| &slots[gpu]))
                .filter(move |slot| slot.serves(self.job) && slot.members.iter().all(is_usable))
                .map(|slot| &*slot.members)
        })
    }

    pub fn fits(&self, gpu: usize) -> bool {
        self.fleet.slots[gpu].gpu.usable_bytes() >= self.least_bytes
    }

    /// Taking the cheapest GPUs one by one can miss a whole worker or an `NVLink` island, so where
    /// there are such, each GPU is also tried as the first.
    fn cheapest_in(&self, group: &[usize], effort: Effort) -> Option<GpuSet> {
        let mut prices: Vec<_> = (group.iter())
            .filter_map(|&gpu| self.price(gpu, effort))
            .collect();
        prices.sort_unstable();
        let is_uniform = prices.iter().all(|it| {
            let peers = self.fleet.slots[it.gpu].gpu.nvlink_peers.len();
            it.evicted <= 1
                && (peers == 0 || prices.iter().all(|to| self.is_linked(it.gpu, to.gpu)))
        });
        let mut best: Option<GpuSet> = None;
        for first in &prices {
            let mut gpus = vec![first.gpu];
            while gpus.len() < self.job.gpu_count() {
                let rest = prices.iter().filter(|it| !gpus.contains(&it.gpu));
                let next = rest.min_by_key(|it| {
                    let members = &self.fleet.slots[it.gpu].members;
                    let is_freed = members.iter().any(|member| gpus.contains(member));
                    let links = gpus.iter().filter(|&&gpu| self.is_linked(it.gpu, gpu));
                    (it.rank(is_freed), Reverse(links.count()))
                });
                gpus.push(next?.gpu);
            }
            gpus.sort_unstable();
            best = best.into_iter().chain(self.complete(gpus, effort)).min();
            if prices.len() == self.job.gpu_count()
                || (is_uniform && best.as_ref().is_some_and(|it| it.neighbours.is_empty()))
            {
                break;
            }
        }
        best
    }

    /// Adds the neighbours that the GPUs need, if they can be had.
    fn complete(&self, gpus: Vec<usize>, effort: Effort) -> Option<GpuSet> {
        let mut neighbours = self.clear_node(&gpus, effort)?;
        neighbours.extend(self.clear_quota(&gpus, effort)?);
        Some(GpuSet {
            cost: self.cost(&gpus, &neighbours, effort),
            gpus,
            neighbours,
        })
    }

    fn clear_node(&self, gpus: &[usize], effort: Effort) -> Option<Vec<usize>> {
        let (fleet, slots) = (self.fleet, &self.fleet.slots);
        let room = slots[gpus[0]].node_free().plus(fleet.size_of_workers(gpus));
        let mut lacking = self.job.requests.minus(room);
        let mut neighbours = Vec::new();
        if lacking != Resources::default() && self.may_clear {
            let is_other = |&gpu: &usize| {
                fleet.first_member(gpu) == gpu
                    && gpus.iter().all(|&it| fleet.first_member(it) != gpu)
            };
            let on_node = fleet.gpus_by_node()[slots[gpus[0]].gpu.node].iter();
            for gpu in self.easiest(on_node.copied().filter(is_other), effort) {
                let left = lacking.minus(slots[gpu].worker_size);
                if left != lacking {
                    lacking = left;
                    neighbours.push(gpu);
                }
            }
        }
        (lacking == Resources::default()).then_some(neighbours)
    }

    fn clear_quota(&self, gpus: &[usize], effort: Effort) -> Option<Vec<usize>> {
        let (namespace, slots) = (self.job.namespace, &self.fleet.slots);
        let lacking = self.quotas.lacking(namespace, gpus);
        if lacking == 0 || !self.may_clear {
            return (lacking == 0).then(Vec::new);
        }
        let resource = slots[gpus[0]].gpu.quota_resource;
        let own = (self.quotas.own(namespace).iter().copied())
            .filter(|gpu| !gpus.contains(gpu) && slots[*gpu].gpu.quota_resource == resource);
        Some(self.easiest(own, effort).get(..lacking)?.to_vec())
    }

    /// Those of `gpus` whose workers can be removed, in the order in which they should be.
    fn easiest(&self, gpus: impl Iterator<Item = usize>, effort: Effort) -> Vec<usize> {
        let ranked = gpus.filter_map(|gpu| {
            let slot = &self.fleet.slots[gpu];
            let is_staying = slot.worker != Worker::Unavailable;
            let size = Reverse(slot.worker_size.memory_bytes);
            Some(((effort(gpu)?, is_staying, size), gpu))
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, gpu)| gpu).collect()
    }

    /// Where kubelet chooses the GPUs, their links are no reason to plan for one or another.
    fn is_linked(&self, from: usize, to: usize) -> bool {
        let [own, other] = [from, to].map(|gpu| self.fleet.slots[gpu].gpu);
        from == to || (!own.is_chosen_by_kubelet && own.nvlink_peers.contains(&other.slot))
    }
}
