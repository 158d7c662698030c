//! Keeps batches' workers supplied with ranges.
//!
//! A worker joins a batch through the queue, like any job's. From then on it gets its next range
//! directly, one range ahead, until it cannot run the job or another job's turn has come.

use super::state::Cycle;
use crate::filter::Filter;
use crate::fleet::Change;
use crate::plan::{Assignment, Outcome, Warmth, Why};
use crate::ranges::{BatchWorkers, Member};
use crate::snapshot::Job;

impl<'a> Cycle<'a> {
    pub fn continue_batches(&mut self) {
        let mut owed = Vec::new();
        for (job, workers) in std::mem::take(&mut self.batches) {
            if workers.active > 0 {
                self.continue_batch(job, workers, &mut owed);
            }
        }
        // A batch takes back the range that is queued on a GPU that it owes, so that the job whose
        // turn it is waits for one range and not two. One GPU that is about to come free is enough.
        let tasks = |gpu: usize| &self.snapshot.gpus[gpu].tasks[..];
        if owed.iter().all(|&gpu| tasks(gpu).len() >= 2) {
            let has_recallable =
                |&gpu: &usize| matches!(tasks(gpu), [_, next] if next.is_recallable);
            self.plan.recall = owed.into_iter().filter(has_recallable).min();
        }
    }

    /// Adds the GPUs that the batch gives up to `owed`.
    fn continue_batch(&mut self, index: usize, mut workers: BatchWorkers, owed: &mut Vec<usize>) {
        let (job, batch) = (&self.snapshot.jobs[index], workers.batch);
        let (filter, count) = (Filter::of(job), workers.active + workers.newcomers);
        let mut staying = Vec::new();
        for (position, &member) in workers.members.iter().enumerate() {
            if (member.gpus.iter()).any(|&gpu| self.fleet.is_owed(gpu, job, count))
                && self.clock.has_reached(member.turn_end)
            {
                owed.extend(&member.gpus);
            } else if position + workers.newcomers < batch.parallelism
                && !member.has_failed
                && !member.gpus.is_empty()
                && (member.gpus.iter()).all(|&gpu| self.may_keep(job, &filter, gpu))
            {
                staying.push(position);
            }
        }
        workers.allocator.count_on(staying.iter().copied());
        for position in staying {
            let member = workers.members[position];
            if self.can_take_range(member)
                && let Some(range) = workers.allocator.for_member(position)
            {
                for &gpu in &member.gpus {
                    self.fleet.slots[gpu].change = Change::Assigned;
                    self.fleet.slots[gpu].tasks += 1;
                }
                // A job that had to age to get the GPU keeps those levels for its whole turn.
                let is_in_turn = self.clock.now < member.turn_end;
                let assignment = Assignment {
                    alternatives: self.alternatives(job, &member.gpus, Warmth::Warm),
                    gpus: member.gpus.clone(),
                    range: Some(range),
                    warmth: Warmth::Warm,
                    why: Why::Continues,
                    evict: Vec::new(),
                    aged_levels: if is_in_turn { member.aged_levels } else { 0 },
                };
                self.decide(index, true, Outcome::Place(assignment));
            }
        }
        if workers.allocator.is_exhausted() && batch.parallelism > 1 {
            self.clock.replan_soon();
        }
    }

    fn can_take_range(&self, member: &Member) -> bool {
        member.gpus.iter().all(|&gpu| {
            let slot = &self.fleet.slots[gpu];
            slot.is_unchanged() && slot.gpu.tasks.len() <= usize::from(member.is_generating)
        })
    }

    /// Whether a batch can go on running on the GPU.
    fn may_keep(&self, job: &'a Job<'a>, filter: &Filter, gpu: usize) -> bool {
        let slot = &self.fleet.slots[gpu];
        let node = &self.snapshot.nodes[slot.gpu.node];
        // Past a limit that was lowered, the first of the busy GPUs are kept.
        let limit =
            (self.snapshot.max_gpus(job.namespace)).zip(self.fleet.shares.get(job.namespace));
        slot.is_unchanged()
            && slot.gpu.out_of_service(node).is_none()
            && filter.allows(slot.gpu, node)
            && !job.oom_on.contains(&slot.gpu.name)
            && slot.warmth(job) == Warmth::Warm
            && (!slot.is_draining || self.needs_withheld_pvc(job))
            && !self.quotas.is_surplus(job.namespace, gpu)
            && limit.is_none_or(|(max_gpus, share)| {
                share.workers.max(share.busy.len()) <= max_gpus
                    || share.busy.iter().take(max_gpus).any(|&busy| busy == gpu)
            })
    }
}
