//! Which idle workers are removed: those in a job's way, and those past a limit.

use foldhash::HashSet;
use warmset_core::Footprint;

use super::state::{Cycle, exclusive_pvcs};
use crate::filter::{Filter, Obstacle, Tally};
use crate::fleet::{Change, Request};
use crate::snapshot::{DryRun, Gpu, IdleState, Job, Scope, Worker};

impl<'a> Cycle<'a> {
    /// For a request that no GPU can take: removes the idle workers that are in its way, because they
    /// fill its namespace's quota or a node, or mount its PVC where it cannot run.
    pub fn unblock(&mut self, request: Request<'a>, tally: &Tally) {
        let (job, is_first) = (request.job, request.workers == 0);
        let is_mounted = exclusive_pvcs(job).any(|(_, pvc)| pvc.worker_gpus().next().is_some());
        if tally.clears_by_itself() {
            if !is_mounted {
                (self.withheld_pvcs).extend(exclusive_pvcs(job).map(|(id, _)| id));
            }
        } else if job.scope == Scope::OwnNamespace {
            if tally.count(Obstacle::NeedsNewWorker) > 0
                && is_first
                && job.admission.dry_run == (DryRun::OverQuota { is_stale: false })
                && self.searches.next().is_some()
            {
                self.free_quota(job.namespace);
            }
        } else if tally.count(Obstacle::NodeFull) > 0
            && job.scope == Scope::Any
            && self.searches.next().is_some()
        {
            self.free_node(request);
        } else if is_mounted && is_first && self.searches.next().is_some() {
            self.free_pvcs(job);
        }
    }

    /// The same worker is chosen until it has gone.
    fn free_quota(&mut self, namespace: &'a str) {
        let is_own = |gpu: &Gpu| gpu.holder == Some(namespace) && gpu.tasks.is_empty();
        if let Some(gpu) = self.snapshot.gpus.iter().position(is_own) {
            self.remove_if_unused(gpu);
        } else {
            self.plan.short_of_quota.insert(namespace);
        }
    }

    /// Removes an idle worker from a node that could take the job if it had the capacity.
    fn free_node(&mut self, request: Request<'a>) {
        let (job, gpus) = (request.job, &self.snapshot.gpus);
        let known = self.fleet.learner.known(job.namespace, job.model);
        let footprint = job
            .sized(known)
            .filter(|_| !job.has_inherited_footprint(known));
        let full = self.gpus_with(Some(Obstacle::NodeFull), Filter::of(job), footprint);
        let nodes: HashSet<_> = full.map(|gpu| gpu.node).collect();
        let slots = &mut self.fleet.slots;
        let mut neighbours = (0..gpus.len()).filter(|&gpu| nodes.contains(&gpus[gpu].node));
        if !(neighbours.clone()).any(|gpu| slots[gpu].worker == Worker::Unavailable)
            && let Some(gpu) =
                neighbours.find(|&gpu| slots[gpu].is_idle() && slots[gpu].worker != Worker::None)
        {
            (slots[gpu].worker, slots[gpu].change) = (Worker::Unavailable, Change::Closed);
            if self.may_evict(request, gpu) {
                self.plan.removals.insert(gpu);
            }
        }
    }

    /// If the job could run once no worker mounted its PVCs, keeps those from later jobs, and stops
    /// giving work to the workers that mount them.
    fn free_pvcs(&mut self, job: &'a Job<'a>) {
        let (filter, footprint) = (
            Filter::with_pvcs_freed(job),
            self.fleet.learner.footprint(job),
        );
        if self.gpus_with(None, filter, footprint).next().is_none() {
            return;
        }
        let snapshot = self.snapshot;
        for (id, pvc) in exclusive_pvcs(job) {
            self.withheld_pvcs.insert(id);
            for gpu in pvc
                .worker_gpus()
                .filter_map(|name| snapshot.gpu_named(name))
            {
                self.fleet.slots[gpu].is_draining = true;
                self.remove_if_unused(gpu);
            }
        }
    }

    /// The GPUs that pass the filter, fit the footprint and have just this obstacle.
    fn gpus_with(
        &self,
        obstacle: Option<Obstacle>,
        filter: Filter<'a>,
        footprint: Option<Footprint>,
    ) -> impl Iterator<Item = &'a Gpu<'a>> + use<'a> {
        let snapshot = self.snapshot;
        snapshot.gpus.iter().filter(move |gpu| {
            let node = &snapshot.nodes[gpu.node];
            gpu.obstacle(node) == obstacle
                && filter.allows(gpu, node)
                && footprint.is_none_or(|footprint| footprint.fits(gpu.usable_bytes()))
        })
    }

    /// Removes the idle workers that take their namespaces past their limits, the emptiest first.
    pub fn remove_surplus_workers(&mut self) {
        let mut surplus = Vec::new();
        for (&namespace, share) in &self.fleet.shares {
            let max_gpus = self.snapshot.max_gpus(namespace).unwrap_or(usize::MAX);
            if share.workers > max_gpus {
                let mut idle: Vec<_> = (self.fleet.slots.iter().enumerate())
                    .filter(|(_, slot)| slot.is_idle() && slot.namespace() == Some(namespace))
                    .map(|(gpu, slot)| (slot.models(0).count(), gpu))
                    .collect();
                idle.sort_unstable();
                surplus.extend(idle.into_iter().take(share.workers - max_gpus));
            }
        }
        for (_, gpu) in surplus {
            self.remove_if_unused(gpu);
        }
    }

    /// This comes after the jobs, so that a queue keeps its worker even with an idle limit of zero.
    pub fn remove_expired_workers(&mut self) {
        for (index, gpu) in self.snapshot.gpus.iter().enumerate() {
            if gpu.idle_state == IdleState::Expired {
                self.remove_if_unused(index);
            }
        }
    }

    fn remove_if_unused(&mut self, gpu: usize) {
        let slot = &mut self.fleet.slots[gpu];
        if slot.gpu.tasks.is_empty() && slot.is_unchanged() {
            slot.change = Change::Closed;
            self.plan.removals.insert(gpu);
        }
    }
}
