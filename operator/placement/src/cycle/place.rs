//! One request's turn: the GPU that it gets, or why it waits.

#![expect(
    clippy::result_large_err,
    reason = "the plan stores the outcome as it is"
)]

use warmset_core::Policy;

use super::fit::{Fit, fit};
use super::state::{Choice, Cycle, Verdict};
use crate::expression::ExpressionError;
use crate::fleet::{Fleet, Request};
use crate::plan::{Outcome, Wait, Warmth, Why};
use crate::preempt::{self, Search};
use crate::score::Pick;
use crate::snapshot::Job;

impl<'a> Cycle<'a> {
    /// Decides on the request that is first in the queue, or on one that goes ahead of it. Returns
    /// false if the queue is empty.
    pub fn take_turn(&mut self) -> bool {
        let Some(request) = self.queue.peek(&self.fleet) else {
            return false;
        };
        if self.switch_variant(request.job_index) {
            self.queue.advance(request, false, &self.fleet);
            return true;
        }
        let (outcome, is_served) = match self.place(request) {
            // A reservation takes its line's turn.
            Err(outcome) => (
                outcome,
                self.plan.reservations.contains_key(&request.job_index),
            ),
            Ok(choice) => {
                let keeper = choice.gpus.iter().find_map(|&gpu| {
                    Some((self.queue.keeper(&self.fleet, gpu, request.job)?, gpu))
                });
                if let Some((keeper, gpu)) = keeper {
                    let gpus = self.fleet.members(gpu).collect();
                    let outcome = self.assign(keeper, Choice::new(gpus, Why::KeepsNewWorker));
                    self.decide(keeper.job_index, false, outcome);
                    self.queue.remove(keeper.id, &self.fleet);
                    return true;
                }
                (self.assign(request, choice), true)
            }
        };
        self.decide(request.job_index, request.workers > 0, outcome);
        self.queue.advance(request, is_served, &self.fleet);
        true
    }

    fn place(&mut self, request: Request<'a>) -> Verdict<'a> {
        let job = request.job;
        if self.needs_withheld_pvc(job) {
            return Err(Outcome::PvcWithheld);
        }
        if !self.clock.has_reached(job.not_before) {
            return Err(Outcome::BackOff);
        }
        if let Some(allowance) = (self.quotas.allowance(job.namespace)).filter(|it| it.is_empty) {
            return Err(Outcome::Wait(Wait::OverQuota(allowance.quota)));
        }
        if let Some(pin) = job.placement.and_then(|placement| placement.gpus.first())
            && !self.feasible.of(self.snapshot, job).names_a_gpu()
        {
            let gpus = &self.snapshot.gpus;
            return Err(Outcome::Wait(Wait::UnknownGpu { pin, gpus }));
        }
        match job.gpu_count() {
            1 => self.place_on_one_gpu(request),
            _ => self.place_wide(request),
        }
    }

    fn place_on_one_gpu(&mut self, request: Request<'a>) -> Verdict<'a> {
        let (snapshot, job) = (self.snapshot, request.job);
        let wait = |wait| Err(Outcome::Wait(wait));

        // Filter. A full quota is what holds the job back only if the job could run without it.
        let allowance = self.quotas.allowance(job.namespace);
        let (fleet, slots) = (&self.fleet, &self.fleet.slots);
        let unlimited = allowance
            .map(|it| (it.quota, fit(fleet, job, self.feasible.of(snapshot, job)).0))
            .filter(|(_, all)| all.fitting > 0);
        let allowance = allowance.filter(|_| unlimited.is_some());
        let feasible = self.feasible.within(snapshot, job, allowance);
        let (mut fit, mut offloading_gpu) = fit(fleet, job, feasible);
        if (unlimited.as_ref()).is_some_and(|(_, all)| fit.is_worse_than(all, &feasible.gpus)) {
            (fit, offloading_gpu) = (Fit::default(), None);
        }
        let eligible = fit.gpus(&feasible.gpus, 0);
        let unsearched = fit.gpus(&feasible.gpus, feasible.exhausted);

        // Preempt, if the job could not start otherwise.
        let limit = (fleet.limit_against(job)).filter(|_| fit.fitting > 0);
        let mut search = Search::Nothing;
        if self.victims.exist_for(job)
            && fit.fitting > 0
            && (limit.is_some() || !unsearched.iter().any(|&gpu| slots[gpu].is_idle_for(job)))
        {
            // At its limit a namespace can still trade one of its own jobs for another.
            let is_allowed =
                |&gpu: &usize| limit.is_none() || slots[gpu].namespace() == Some(job.namespace);
            let gpus = eligible.iter().copied().filter(is_allowed);
            search = (self.victims).search(fleet, job, gpus, fit.footprint.is_some());
        }
        if let Search::Found { gpu, victim } = search {
            return Ok(Choice::new(vec![gpu], Why::Preempts { victim }));
        }
        if let Some(max_gpus) = limit {
            let kept = fleet.kept(job.namespace);
            self.fleet.await_own(request);
            return wait(Wait::AtLimit { max_gpus, kept });
        }

        // Score, if any GPU would take the job.
        if let Some(gpu) = offloading_gpu {
            return Ok(Choice::new(vec![gpu], Why::Offloads));
        }
        if unsearched.iter().any(|&gpu| match job.policy {
            Policy::Fastest => slots[gpu].is_idle_for(job),
            _ => slots[gpu].accepts(job),
        }) {
            let pick = self.pick(job, &fit).map_err(Outcome::Reject)?;
            let gpus = vec![pick.gpu()];
            return self.follow_pick(request, pick, gpus, fit.footprint.is_some());
        }

        // Wait for all of them.
        let awaited = &mut feasible.awaited[request.kind()];
        for &gpu in fit.gpus(&feasible.gpus, *awaited) {
            let slot = &mut self.fleet.slots[gpu];
            slot.add_waiter(request);
            feasible.has_reserved |= slot.is_reserved && slot.tasks == 0;
        }
        if fit.avoided.is_empty() {
            *awaited = fit.fitting.max(*awaited);
            feasible.exhausted = feasible.exhausted.max(fit.fitting);
        }
        if fit.fitting > 0 && request.workers == 0 && job.is_overdue(self.clock.now) {
            self.fleet.keep_one(job, eligible);
            self.quotas.keep_one(job.namespace, eligible);
        }
        let mut tally = feasible.tally(snapshot, fit.footprint.as_ref(), &fit.avoided);
        tally.is_unproven = matches!(search, Search::Unproven);
        if fit.fitting == 0 {
            tally.need = self.unmet_need(job);
        }
        self.unblock(request, &tally);
        match unlimited.filter(|(_, all)| all.fitting > fit.fitting) {
            Some((quota, all)) => {
                self.free_gpu_quota(request, &all, fit.fitting > 0);
                wait(Wait::OverQuota(quota))
            }
            None => wait(Wait::RuledOut(tally)),
        }
    }

    /// Whatever its policy, a job does not wait for work that it may preempt.
    pub fn follow_pick(
        &mut self,
        request: Request<'a>,
        pick: Pick,
        gpus: Vec<usize>,
        is_sized: bool,
    ) -> Verdict<'a> {
        if let Search::Found { victim, .. } =
            preempt::check(&self.fleet, request.job, pick.gpu(), is_sized)
        {
            return Ok(Choice::new(gpus, Why::Preempts { victim }));
        }
        let name = self.snapshot.gpus[pick.gpu()].name;
        let wait = match pick {
            Pick::Take(_, why, evict) => return Ok(Choice { gpus, why, evict }),
            Pick::Sooner(_) => {
                self.fleet.bookings.push((request.job, gpus[0]));
                self.clock.replan_soon();
                Wait::Sooner { gpu: name }
            }
            Pick::Behind(_) => Wait::Behind { gpu: name },
        };
        for gpu in gpus {
            self.fleet.slots[gpu].add_waiter(request);
        }
        Err(Outcome::Wait(wait))
    }

    /// Some GPU that the job fits must accept it.
    fn pick(&mut self, job: &'a Job<'a>, fit: &Fit) -> Result<Pick, ExpressionError> {
        let (fleet, allowance) = (&self.fleet, self.quotas.allowance(job.namespace));
        let feasible = self.feasible.within(self.snapshot, job, allowance);
        let own = own_gpus(fleet, job, fit.gpus(&feasible.gpus, 0));
        let [eligible, unsearched] = [0, feasible.exhausted]
            .map(|skipped| (own.as_deref()).unwrap_or(fit.gpus(&feasible.gpus, skipped)));

        if job.policy == Policy::Fastest {
            let suits = |gpu: usize| {
                let slot = &fleet.slots[gpu];
                fit.footprint
                    .is_none_or(|it| it.fits(slot.gpu.usable_bytes()))
                    && !fit.avoided.contains(&gpu)
                    && allowance.is_none_or(|it| it.allows(gpu, slot.gpu))
                    && (own.is_none() || slot.namespace() == Some(job.namespace))
            };
            return Ok(self.fastest.choose(fleet, job, eligible, &suits));
        }
        // `Residency` waits for a warm GPU whose queue is full, where it would otherwise evict.
        let model = (job.namespace, job.model);
        let stays_warm = job.policy == Policy::Residency
            && job.may_wait_for_busy_gpu()
            && job.profile.is_plain()
            && job.failed_on.is_empty()
            && job.sizing.is_default()
            && fit.avoided.is_empty();
        if let Some(&gpu) = feasible.behind.get(&model).filter(|_| stays_warm) {
            return Ok(Pick::Behind(gpu));
        }
        let (gpu, why) = self.policies.choose(fleet, job, unsearched)?;
        if stays_warm
            && why == Why::MostHeadroom
            && let Some(&gpu) = (eligible.iter()).find(|&&gpu| {
                let slot = &fleet.slots[gpu];
                slot.warmth(job) == Warmth::Warm && !slot.is_reserved
            })
        {
            feasible.behind.insert(model, gpu);
            return Ok(Pick::Behind(gpu));
        }
        Ok(Pick::Take(gpu, why, Vec::new()))
    }
}

/// A namespace with all the workers that it may keep would lose one for each that it started. So if
/// one of `gpus` has such a worker idle, the job is confined to those that have them.
fn own_gpus(fleet: &Fleet, job: &Job, gpus: &[usize]) -> Option<Vec<usize>> {
    let max_gpus = fleet.snapshot.max_gpus(job.namespace)?;
    if fleet.shares.get(job.namespace)?.workers < max_gpus {
        return None;
    }
    let is_own = |&gpu: &usize| fleet.slots[gpu].namespace() == Some(job.namespace);
    let own: Vec<_> = gpus.iter().copied().filter(is_own).collect();
    let is_free = |&gpu: &usize| {
        let slot = &fleet.slots[gpu];
        slot.is_idle_for(job) && job.failures_on(slot.gpu) == 0
    };
    own.iter().any(is_free).then_some(own)
}
