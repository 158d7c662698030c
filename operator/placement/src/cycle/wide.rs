//! The turn of a request for a worker with several GPUs. Its steps are those of `place.rs`, with sets
//! in place of GPUs, and a job that has to wait reserves a set.

#![expect(
    clippy::result_large_err,
    reason = "the plan stores the outcome as it is"
)]

use std::rc::Rc;

use warmset_core::Policy;

use super::fit::fit;
use super::state::{Choice, Cycle, SearchKey, Verdict};
use crate::filter::Filter;
use crate::fleet::Request;
use crate::gpu_sets::{SHORTLIST, SetSearch};
use crate::plan::{Outcome, Wait, Why};
use crate::preempt::{self, Search};
use crate::score::Pick;
use crate::snapshot::Job;

/// The GPUs that a job's sets are drawn from.
pub struct Eligible {
    groups: Rc<[Vec<usize>]>,
    least_bytes: u64,
    /// Whether the model is known to fit them.
    is_sized: bool,
}

impl Eligible {
    pub fn key<'a>(&self, job: &Job<'a>, is_for_namespace: bool) -> SearchKey<'a> {
        let namespace = is_for_namespace.then_some(job.namespace);
        (Filter::of(job), self.least_bytes, namespace)
    }
}

impl<'a> Cycle<'a> {
    pub fn place_wide(&mut self, request: Request<'a>) -> Verdict<'a> {
        let (snapshot, job, gpus) = (self.snapshot, request.job, request.job.gpu_count());
        let wait = |wait| Err(Outcome::Wait(wait));

        // Filter. A job that could never start keeps nothing from the others.
        let max_gpus = snapshot.max_gpus(job.namespace);
        if let Some(max_gpus) = max_gpus.filter(|&max_gpus| max_gpus < gpus) {
            return wait(Wait::WiderThanLimit { gpus, max_gpus });
        }
        let feasible = self.feasible.of(snapshot, job);
        let (fit, _) = fit(&self.fleet, job, feasible);
        let mut tally = feasible.tally(snapshot, fit.footprint.as_ref(), &[]);
        let Some(last) = fit.fitting.checked_sub(1) else {
            tally.need = self.unmet_need(job);
            self.unblock(request, &tally);
            return wait(Wait::RuledOut(tally));
        };
        let eligible = Eligible {
            groups: feasible.groups.clone(),
            least_bytes: feasible.bytes(snapshot, feasible.gpus[last]),
            is_sized: fit.footprint.is_some(),
        };
        let fitting = &feasible.gpus[..fit.fitting];
        if let Some(quota) = self.quotas.too_small(job.namespace, fitting, gpus) {
            return wait(Wait::ShortOfQuota { gpus, quota });
        }
        let short_quota = self.quotas.short(job.namespace, fitting[0], gpus);

        // Score, or else preempt.
        let limit = self.fleet.limit_against(job);
        if limit.is_none()
            && let Some(verdict) = self.follow_policy_wide(request, &eligible)
        {
            return verdict.map(|mut choice| {
                if fit.offloads && !matches!(choice.why, Why::Preempts { .. }) {
                    choice.why = Why::Offloads;
                }
                choice
            });
        }
        match self.preempt_set(job, &eligible) {
            Ok(choice) => return Ok(choice),
            Err(search) => tally.is_unproven = matches!(search, Search::Unproven),
        }

        // Wait.
        if let Some(max_gpus) = limit {
            let kept = self.fleet.kept(job.namespace);
            self.fleet.await_own(request);
            if request.workers == 0 && kept == 0 {
                self.fleet.keep(job.namespace, gpus);
            }
            return wait(Wait::AtLimit { max_gpus, kept });
        }
        if !self.reserve(request, &eligible) {
            self.await_wide_workers(request, fit.fitting);
        }
        self.unblock(request, &tally);
        wait(
            short_quota.map_or(Wait::RuledOut(tally), |quota| Wait::ShortOfQuota {
                gpus,
                quota,
            }),
        )
    }

    pub fn set_search<'s>(&'s self, job: &'s Job<'a>, eligible: &'s Eligible) -> SetSearch<'s, 'a> {
        SetSearch {
            fleet: &self.fleet,
            quotas: &self.quotas,
            job,
            groups: &eligible.groups,
            least_bytes: eligible.least_bytes,
            may_clear: false,
        }
    }

    /// `None` unless some set would take the job now.
    fn follow_policy_wide(
        &mut self,
        request: Request<'a>,
        eligible: &Eligible,
    ) -> Option<Verdict<'a>> {
        let job = request.job;
        let key = eligible.key(job, self.quotas.has_any(job.namespace));
        if self.set_misses.contains(&key) {
            return None;
        }
        let mut sets = self.candidates(job, eligible);
        let (fleet, slots) = (&self.fleet, &self.fleet.slots);
        let takes_job = |set: &Vec<usize>| {
            set.iter().all(|&gpu| {
                slots[gpu].is_idle() || (job.policy != Policy::Fastest && slots[gpu].accepts(job))
            })
        };
        if !sets.iter().any(takes_job) {
            self.set_misses.insert(key);
            return None;
        }
        let pick = if job.policy == Policy::Fastest {
            self.fastest.choose_set(fleet, job, &sets)
        } else {
            sets.retain(takes_job);
            let gpus = sets.iter().map(|set| fleet.representative(set));
            let candidates: Vec<_> = gpus.map(|gpu| (gpu, &slots[gpu])).collect();
            match self.policies.choose_among(fleet, job, &candidates) {
                Ok((gpu, why)) => Pick::Take(gpu, why, Vec::new()),
                Err(error) => return Some(Err(Outcome::Reject(error))),
            }
        };
        let set = (sets.into_iter()).find(|set| fleet.representative(set) == pick.gpu())?;
        Some(self.follow_pick(request, pick, set, eligible.is_sized))
    }

    /// The workers that could run the job, and then each node's best idle set for a new one. Those
    /// where the job has failed are the last resort.
    fn candidates(&self, job: &Job<'a>, eligible: &Eligible) -> Vec<Vec<usize>> {
        let (search, slots) = (self.set_search(job, eligible), &self.fleet.slots);
        let is_allowed = |set: &&[usize]| self.quotas.lacking(job.namespace, set) == 0;
        let mut sets: Vec<_> = (search.workers().filter(is_allowed).map(Vec::from)).collect();
        let mut firsts: Vec<_> = sets.iter().map(|set| set[0]).collect();
        firsts.sort_unstable();
        let is_free = |gpu: usize| {
            slots[gpu].is_idle() && firsts.binary_search(&self.fleet.first_member(gpu)).is_err()
        };
        let per_product = match job.policy {
            Policy::Fastest => SHORTLIST,
            _ => usize::MAX,
        };
        let new = search.sets(per_product, &|gpu| is_free(gpu).then_some(0));
        sets.extend(new.into_iter().map(|set| set.gpus));

        let failures =
            |set: &Vec<usize>| set.iter().map(|&gpu| search.failures(gpu)).sum::<usize>();
        let idle = sets.iter().filter(|set| slots[set[0]].is_idle());
        if let Some(fewest) = idle.map(failures).min() {
            sets.retain(|set| failures(set) <= fewest);
        }
        sets
    }

    /// Work is stopped only if that leaves the job a whole set, which it may then start on.
    fn preempt_set(&mut self, job: &'a Job<'a>, eligible: &Eligible) -> Result<Choice, Search> {
        if !self.victims.exist_for(job) {
            return Err(Search::Nothing);
        }
        self.victims.begin_search(job)?;
        let (fleet, slots) = (&self.fleet, &self.fleet.slots);
        let is_at_limit = fleet.limit_against(job).is_some();
        let is_own =
            |gpu: usize| slots[gpu].tasks > 0 && slots[gpu].namespace() == Some(job.namespace);
        let search = |is_sized: bool| {
            let effort = |gpu: usize| match preempt::check(fleet, job, gpu, is_sized) {
                _ if slots[gpu].is_reserved => None,
                // At its limit a namespace can only trade its own jobs, so those go before idle GPUs.
                Search::Found { .. } if is_at_limit => is_own(gpu).then_some(0),
                Search::Found { victim, .. } => Some(1 + victim.level()),
                _ => slots[gpu].is_idle().then_some(usize::from(is_at_limit)),
            };
            let sets = self.set_search(job, eligible).sets(SHORTLIST, &effort);
            sets.into_iter().find_map(|set| {
                let victim = set
                    .gpus
                    .iter()
                    .filter_map(|&gpu| slots[gpu].priority)
                    .max()?;
                let added = set.gpus.iter().filter(|&&gpu| !is_own(gpu)).count();
                (added == 0 || fleet.limit_for(job.namespace, added).is_none())
                    .then(|| Choice::new(set.gpus, Why::Preempts { victim }))
            })
        };
        let miss = match search(eligible.is_sized) {
            Some(choice) => return Ok(choice),
            None if !eligible.is_sized && search(true).is_some() => Search::Unproven,
            None => Search::Nothing,
        };
        Err(self.victims.note_miss(job, miss))
    }

    /// A request with no reservation can still be owed a worker that would free a whole set at once.
    fn await_wide_workers(&mut self, request: Request<'a>, fitting: usize) {
        let feasible = self.feasible.of(self.snapshot, request.job);
        let awaited = &mut feasible.awaited[request.kind()];
        for &gpu in &feasible.gpus[fitting.min(*awaited)..fitting] {
            let slot = &mut self.fleet.slots[gpu];
            if slot.tasks > 0 && slot.width() >= request.job.gpu_count() {
                slot.add_waiter(request);
            }
        }
        *awaited = fitting.max(*awaited);
    }
}
