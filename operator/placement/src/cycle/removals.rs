//! Which idle workers are removed: those in a job's way, and those past a limit.

use super::fit::Fit;
use super::state::{Cycle, exclusive_pvcs};
use crate::filter::{Obstacle, Tally};
use crate::fleet::{Change, Request};
use crate::snapshot::{DryRun, Gpu, IdleState, Job, Scope, Worker};

/// Only this many of a namespace's jobs look for a worker that could give up its GPU quota.
const QUOTA_SEARCHES: usize = 4;

impl<'a> Cycle<'a> {
    /// For a request that no GPU can take: removes the idle workers that are in its way, because they
    /// fill its namespace's quota or a node, or mount its PVC where it cannot run.
    pub fn unblock(&mut self, request: Request<'a>, tally: &Tally) {
        let (job, is_first) = (request.job, request.workers == 0);
        let is_mounted = exclusive_pvcs(job).any(|(_, pvc)| pvc.worker_gpus().next().is_some());
        let may_drain = is_first && !tally.clears_by_itself() && job.is_overdue(self.clock.now);
        let has_node = tally.count(Obstacle::NodeFull) > 0
            && job.scope == Scope::Any
            && job.gpu_count() == 1
            && self.free_node(request, may_drain);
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
        } else if !has_node && is_mounted && is_first && self.searches.next().is_some() {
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

    /// For a job that its namespace's GPU quota keeps from some GPUs: removes one of the namespace's
    /// idle workers, if the job could then start. An overdue job that can use none of the namespace's
    /// GPUs does not wait for that, or its namespace's later jobs could keep the quota for ever.
    pub fn free_gpu_quota(&mut self, request: Request<'a>, fit: &Fit, can_use_own: bool) {
        let (job, gpus) = (request.job, &self.snapshot.gpus);
        if !can_use_own {
            self.fleet.await_own(request);
        }
        let searches = self.quota_searches.entry(job.namespace).or_default();
        *searches += 1;
        let (Some(allowance), ..=QUOTA_SEARCHES) =
            (self.quotas.allowance(job.namespace), *searches)
        else {
            return;
        };
        let slots = &self.fleet.slots;
        let own = (allowance.own.iter().copied()).filter(|&gpu| slots[gpu].tasks == 0);
        // One that is stopping is about to free its share.
        if own.clone().next().is_none() || own.clone().any(|gpu| !slots[gpu].is_idle()) {
            return;
        }
        let is_urgent = !can_use_own && request.workers == 0 && job.is_overdue(self.clock.now);
        let feasible = self.feasible.of(self.snapshot, job);
        let wanted = fit.gpus(&feasible.gpus, 0).iter().find(|&&gpu| {
            (is_urgent || slots[gpu].is_idle_for(job)) && !allowance.allows(gpu, &gpus[gpu])
        });
        let victim = wanted.and_then(|&wanted| {
            own.filter(|&gpu| gpus[gpu].quota_resource == gpus[wanted].quota_resource)
                .min_by_key(|&gpu| slots[gpu].models(0).count())
        });
        if let Some(gpu) = victim {
            self.remove_if_unused(gpu);
            self.fleet.close_worker(gpu);
        }
    }

    /// If the job could run once no worker mounted its PVCs, keeps those from later jobs, and stops
    /// giving work to the workers that mount them.
    fn free_pvcs(&mut self, job: &'a Job<'a>) {
        let (snapshot, footprint) = (self.snapshot, self.fleet.learner.footprint(job));
        let feasible = self.feasible.with_pvcs_freed(snapshot, job);
        if feasible.fitting(snapshot, footprint.as_ref()) == 0 {
            return;
        }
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

    /// Removes the idle workers that take their namespaces past their limits, the emptiest first.
    pub fn remove_surplus_workers(&mut self) {
        let mut surplus = Vec::new();
        for (&namespace, share) in &self.fleet.shares {
            let max_gpus = self.snapshot.max_gpus(namespace).unwrap_or(usize::MAX);
            if share.workers > max_gpus {
                let mut idle: Vec<_> = (self.fleet.slots.iter().enumerate())
                    .filter(|(_, slot)| slot.is_idle() && slot.namespace() == Some(namespace))
                    .filter(|&(gpu, _)| self.fleet.first_member(gpu) == gpu)
                    .map(|(gpu, slot)| (slot.models(0).count(), slot.width(), gpu))
                    .collect();
                idle.sort_unstable();
                let mut excess = share.workers - max_gpus;
                for (_, width, gpu) in idle {
                    surplus.extend((excess > 0).then_some(gpu));
                    excess = excess.saturating_sub(width);
                }
            }
        }
        let is_staying = |&gpu: &usize| self.snapshot.gpus[gpu].worker != Worker::Unavailable;
        let past_quota: Vec<_> = self.quotas.surplus().filter(is_staying).collect();
        for gpu in surplus.into_iter().chain(past_quota) {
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

    /// Removes the GPU's worker, unless any of its GPUs has a task or is changed by this plan.
    pub fn remove_if_unused(&mut self, gpu: usize) {
        let (members, slots): (Vec<_>, _) =
            (self.fleet.members(gpu).collect(), &mut self.fleet.slots);
        if (members.iter()).all(|&it| slots[it].gpu.tasks.is_empty() && slots[it].is_unchanged()) {
            for &member in &members {
                slots[member].change = Change::Closed;
            }
            self.plan.removals.insert(members[0]);
        }
    }
}
