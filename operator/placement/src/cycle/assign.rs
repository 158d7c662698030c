//! Gives a request the GPUs that were chosen for it.

use super::state::{Choice, Cycle, exclusive_pvcs};
use crate::filter::Filter;
use crate::fleet::{Change, Request};
use crate::plan::{Assignment, Outcome, Warmth};
use crate::snapshot::{Demand, DryRun, Gpu, Job, WorkerAge};

impl<'a> Cycle<'a> {
    /// The GPUs are booked even if the task is deferred, so that no later job takes them meanwhile.
    pub fn assign(&mut self, request: Request<'a>, choice: Choice) -> Outcome<'a> {
        let Choice {
            gpus,
            why,
            mut evict,
        } = choice;
        let (job, now, gpu) = (request.job, self.clock.now, gpus[0]);
        let overwritten = self.fleet.overwritten(job, gpu);
        let mut warmth = self.fleet.assign(job, &gpus);
        let overwritten = overwritten.filter(|_| warmth.keeps_worker());
        let mut was_closed = false;
        for &gpu in &gpus {
            self.quotas.take(job.namespace, gpu);
            let change = &mut self.fleet.slots[gpu].change;
            was_closed |= std::mem::replace(change, Change::Closed) == Change::Closed;
        }
        // Until its task exists, the job must not lose the GPUs that it has waited for.
        if gpus.len() > 1 {
            self.note_reservation(request, gpu);
        }
        if let Some(old) = overwritten {
            evict.retain(|model| model != old);
            evict.insert(0, old.clone());
            warmth = Warmth::OtherRevision;
        }
        if matches!(job.demand, Demand::Finalize) {
            evict.clear();
        }

        let evicts = !warmth.keeps_worker() && warmth != Warmth::NoWorker;
        if was_closed || (evicts && !self.may_evict(request, gpu)) {
            return Outcome::Defer;
        }
        if !warmth.keeps_worker() && job.admission.has_quota {
            self.quota_spent.insert(job.namespace);
        }
        if !self.take_pvcs(job) {
            return Outcome::Defer;
        }
        let (range, vacancies) = match self.batches.get_mut(&request.job_index) {
            None => (None, 0),
            Some(workers) => match workers.join(gpu) {
                None => return Outcome::Defer,
                range => (range, workers.vacancies()),
            },
        };
        self.plan.vacancies[request.job_index] = vacancies;
        for &gpu in &gpus {
            self.fleet.slots[gpu].change = Change::Assigned;
        }
        let stalled_levels =
            (job.stalled_since).map_or(0, |since| self.snapshot.aged_levels(since, now));
        Outcome::Place(Assignment {
            alternatives: self.alternatives(job, &gpus, warmth),
            gpus,
            range,
            warmth,
            why,
            evict,
            aged_levels: request.aged_levels.max(stalled_levels),
        })
    }

    /// As [`Assignment::alternatives`]. A GPU that is in use counts, since it may come free meanwhile.
    pub fn alternatives(&self, job: &Job, planned: &[usize], warmth: Warmth) -> Vec<usize> {
        let (gpus, own) = (&self.snapshot.gpus, &self.snapshot.gpus[planned[0]]);
        let has_gpu = own.holder.is_some() && own.worker_age != WorkerAge::Starting;
        if !own.is_chosen_by_kubelet || (has_gpu && warmth.keeps_worker()) {
            return Vec::new();
        }
        let (filter, node) = (
            Filter::of(job).without_scope(),
            &self.snapshot.nodes[own.node],
        );
        let footprint = self.fleet.learner.footprint(job);
        let would_do = |gpu: &Gpu| {
            let fits = footprint.is_none_or(|it| it.fits(gpu.usable_bytes()));
            gpu.product == own.product
                && filter.allows(gpu, node)
                && gpu.out_of_service(node).is_none()
                && (fits || gpu.usable_bytes() >= own.usable_bytes())
                && job.failures_on(gpu) <= job.failures_on(own)
                && !job.oom_on.contains(&gpu.name)
        };
        let neighbours = self.fleet.gpus_by_node()[own.node].iter().copied();
        neighbours
            .filter(|&gpu| !planned.contains(&gpu) && would_do(&gpus[gpu]))
            .collect()
    }

    /// Whether the job may evict a worker to start its own. If that is not known, it asks for a dry run.
    pub fn may_evict(&mut self, request: Request, gpu: usize) -> bool {
        match request.job.admission.dry_run {
            // It replaces only its namespace's workers, which frees their share of the quota.
            DryRun::OverQuota { .. } => true,
            _ if self.quota_spent.contains(request.job.namespace) => false,
            DryRun::Accepted => true,
            DryRun::Needed => {
                self.plan.dry_runs.push((request.job_index, gpu));
                false
            }
        }
    }

    /// The filters cannot know where an exclusive PVC that no pod mounts will go. So only one task
    /// of this plan gets it, and the next plan sees where it went.
    fn take_pvcs(&mut self, job: &'a Job<'a>) -> bool {
        let unused = exclusive_pvcs(job).filter(|(_, pvc)| pvc.worker_gpus().next().is_none());
        let is_free = unused.clone().all(|(id, _)| !self.taken_pvcs.contains(&id));
        if is_free {
            self.taken_pvcs.extend(unused.map(|(id, _)| id));
        }
        is_free
    }
}
