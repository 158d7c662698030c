//! Makes room for a job's worker on a node whose CPU or memory other workers have taken.

use std::cmp::Reverse;

use super::state::Cycle;
use crate::filter::Filter;
use crate::fleet::{Request, Slot};
use crate::snapshot::{Job, Resources, Worker};

/// A search looks at every GPU, so only this many different jobs get one in a cycle.
const MAX_SEARCHES: usize = 8;

/// What it takes to be rid of a GPU's worker, the cheapest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cost {
    Nothing,
    Eviction,
    Wait,
}

/// A way to make room on one node. Its fields are in the order in which they rank it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Clearance {
    busy: usize,
    idle: usize,
    /// The GPU that the job is to have.
    target: usize,
    /// The other GPUs whose workers must go.
    neighbours: Vec<usize>,
}

impl<'a> Cycle<'a> {
    /// Removes the fewest idle workers that make room for the job on one node, and keeps that room
    /// from later jobs. Busy workers are waited for only if the job `may_drain` the node. Returns
    /// whether a node was found.
    pub fn free_node(&mut self, request: Request<'a>, may_drain: bool) -> bool {
        let job = request.job;
        if self.node_searches.len() >= MAX_SEARCHES
            || !self.node_searches.insert((Filter::of(job), job.model))
        {
            return false;
        }
        let Some(clearance) = self.cheapest_clearance(job) else {
            return false;
        };
        if clearance.busy > 0 && !may_drain {
            return false;
        }
        let target = clearance.target;
        self.fleet.reserve_node(self.snapshot.gpus[target].node);
        let may_evict = clearance.busy == 0
            && clearance
                .neighbours
                .iter()
                .any(|&gpu| self.fleet.slots[gpu].is_idle())
            && self.may_evict(request, target);
        for gpu in clearance.neighbours.into_iter().chain([target]) {
            let slot = &mut self.fleet.slots[gpu];
            if !slot.is_idle() {
                slot.add_waiter(request);
                continue;
            }
            self.fleet.close_worker(gpu);
            if may_evict && gpu != target {
                self.plan.removals.insert(gpu);
            }
        }
        true
    }

    fn cheapest_clearance(&self, job: &Job<'a>) -> Option<Clearance> {
        let (snapshot, slots) = (self.snapshot, &self.fleet.slots);
        let known = self.fleet.learner.known(job.namespace, job.model);
        let footprint = (job.sized(known)).filter(|_| !job.has_inherited_footprint(known));
        let filter = Filter::of(job);
        // An idle worker of its own can give up the quota that the job needs.
        let allowance = (self.quotas.allowance(job.namespace))
            .filter(|allowance| !allowance.own.iter().any(|&gpu| slots[gpu].is_idle()));
        let is_wanted = |&index: &usize| {
            let gpu = &snapshot.gpus[index];
            let node = &snapshot.nodes[gpu.node];
            !job.requests.fits_in(gpu.room(node))
                && !slots[index].is_reserved
                && gpu.obstacle(node).is_none()
                && filter.allows(gpu, node)
                && footprint.is_none_or(|footprint| footprint.fits(gpu.usable_bytes()))
                && allowance.is_none_or(|allowance| allowance.allows(index, gpu))
        };
        let clearances = self.fleet.gpus_by_node().iter().filter_map(|gpus| {
            let wanted = gpus.iter().copied().filter(is_wanted);
            let target = wanted.min_by_key(|&gpu| order(&slots[gpu]))?;
            clear(slots, gpus, target, job)
        });
        clearances.min()
    }
}

/// `None` if the job's worker would not fit even as the only one on the node's `gpus`.
fn clear(slots: &[Slot], gpus: &[usize], target: usize, job: &Job) -> Option<Clearance> {
    let first = |gpu: usize| slots[gpu].members.first().copied().unwrap_or(gpu);
    let is_other_worker = |&gpu: &usize| first(gpu) == gpu && gpu != first(target);
    let mut others: Vec<_> = gpus.iter().copied().filter(is_other_worker).collect();
    others.sort_by_key(|&gpu| order(&slots[gpu]));
    let (mut lacking, mut neighbours) = (job.requests.minus(slots[target].room), Vec::new());
    for gpu in others {
        let left = lacking.minus(slots[gpu].worker_size);
        if left != lacking {
            lacking = left;
            neighbours.push(gpu);
        }
    }
    let count = |wanted| {
        let all = neighbours.iter().chain([&target]);
        all.filter(|&&gpu| cost(&slots[gpu]) == wanted).count()
    };
    let (busy, idle) = (count(Cost::Wait), count(Cost::Eviction));
    (lacking == Resources::default()).then_some(Clearance {
        busy,
        idle,
        target,
        neighbours,
    })
}

/// The cheapest workers go first, and of those the largest.
fn order(slot: &Slot) -> impl Ord + use<> {
    let size = slot.worker_size;
    (cost(slot), Reverse((size.memory_bytes, size.cpu_millis)))
}

fn cost(slot: &Slot) -> Cost {
    match slot.worker {
        _ if slot.tasks > 0 => Cost::Wait,
        Worker::None | Worker::Unavailable => Cost::Nothing,
        Worker::Usable(_) | Worker::Outdated => Cost::Eviction,
    }
}
