//! Reserves a node's GPUs, as they come free, for a job that needs several at once.
//!
//! A job earns a reservation when its turn comes and no job before it waits for the same GPUs. The
//! caller hands its node back in the next snapshot, and until the job starts it then goes before the
//! other jobs of its priority. In each cycle it reserves the GPUs of that node that are closest to
//! being free, so their number only grows.
//!
//! A reservation is of a whole set, is made afresh in each cycle, and holds no lease. So two jobs never
//! each hold a part of what the other needs.

use std::slice;

use super::state::Cycle;
use super::wide::Eligible;
use crate::fleet::Request;
use crate::gpu_sets::{GpuSet, SHORTLIST, SetSearch};
use crate::snapshot::{Scope, Worker};

/// A search for a node looks at every GPU, so only this many jobs get one in a cycle.
const MAX_SEARCHES: usize = 16;

impl<'a> Cycle<'a> {
    /// Returns whether the request has a reservation.
    pub fn reserve(&mut self, request: Request<'a>, eligible: &Eligible) -> bool {
        let Some(set) = (self.renew(request, eligible)).or_else(|| self.earn(request, eligible))
        else {
            return false;
        };
        let (job, first) = (request.job, set.gpus[0]);
        self.fleet.reserve(request, &set.gpus, &set.neighbours);
        for &gpu in &set.gpus {
            self.quotas.take(job.namespace, gpu);
        }
        self.note_reservation(request, first);

        // No worker is removed until that lets the job start.
        let is_staying = |&gpu: &usize| self.fleet.slots[gpu].worker != Worker::Unavailable;
        let neighbours: Vec<_> = set.neighbours.iter().copied().filter(is_staying).collect();
        let is_own = |&gpu: &usize| self.fleet.slots[gpu].namespace() == Some(job.namespace);
        if set.cost.busy == 0
            && (neighbours.iter().all(is_own)
                || (job.scope == Scope::Any && self.may_evict(request, first)))
        {
            for gpu in neighbours {
                self.remove_if_unused(gpu);
            }
        }
        true
    }

    /// Has the job go first in the next cycle, for the node of this GPU.
    pub fn note_reservation(&mut self, request: Request, gpu: usize) {
        if request.workers == 0 {
            let node = self.snapshot.gpus[gpu].node;
            self.plan.reservations.insert(request.job_index, node);
        }
    }

    fn renew(&self, request: Request<'a>, eligible: &Eligible) -> Option<GpuSet> {
        let node = request.job.reserved_node.filter(|_| request.workers == 0)?;
        let search = self.set_search(request.job, eligible);
        let is_on_node = |group: &&Vec<usize>| self.snapshot.gpus[group[0]].node == node;
        let sets = (search.groups.iter().filter(is_on_node)).filter_map(|group| {
            let groups = slice::from_ref(group);
            cheapest(SetSearch { groups, ..search }, &|_| true)
        });
        sets.min()
    }

    /// One more worker for a batch is not worth keeping GPUs idle for, so it waits for no task.
    fn earn(&mut self, request: Request<'a>, eligible: &Eligible) -> Option<GpuSet> {
        let job = request.job;
        let key = (eligible.key(job, true), request.kind());
        if self.reservation_searches >= MAX_SEARCHES || self.reservation_misses.contains(&key) {
            return None;
        }
        self.reservation_searches += 1;
        let (fleet, own) = (&self.fleet, self.fleet.served(job.namespace));
        let is_urgent = job.is_overdue(self.clock.now) && fleet.kept(job.namespace) == 0;
        let may_take = |gpu: usize| {
            let slot = &fleet.slots[gpu];
            // A namespace does not drain one that has fewer GPUs, unless priority or time says so.
            let is_fair = || {
                is_urgent
                    || slot.priority.is_some_and(|it| it < job.priority)
                    || slot.namespace().is_none_or(|it| fleet.served(it) >= own)
            };
            slot.is_idle()
                || (!slot.is_awaited() && (slot.tasks == 0 || (request.workers == 0 && is_fair())))
        };
        let set = cheapest(self.set_search(job, eligible), &may_take);
        if set.is_none() {
            self.reservation_misses.insert(key);
        }
        set
    }
}

/// Work of a higher priority may keep its GPU for long, so it is waited for last.
fn cheapest(search: SetSearch, may_take: &dyn Fn(usize) -> bool) -> Option<GpuSet> {
    let effort = |gpu: usize| {
        let slot = &search.fleet.slots[gpu];
        let effort =
            usize::from(slot.tasks > 0) + usize::from(slot.priority > Some(search.job.priority));
        (!slot.is_reserved && may_take(gpu)).then_some(effort)
    };
    let search = SetSearch {
        may_clear: true,
        ..search
    };
    search.sets(SHORTLIST, &effort).into_iter().next()
}
