//! Asks the planner which variant each waiting job should run.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use warmset_placement::{Candidate, Cause, Choice, Haste, Job, Plan, Switch};

use super::placer::Placer;
use super::{Applicant, describe, standing};
use crate::cache::derived::CachedJob;
use crate::cache::variants::Listed;
use crate::meta::{created, since_epoch};
use crate::reconcile::job::quality;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

/// The waiting jobs that could change their variant, by their index among the applicants.
pub struct Choices<'a> {
    view: View<'a>,
    open: BTreeMap<usize, Open<'a>>,
}

struct Open<'a> {
    cached: &'a CachedJob,
    /// What each of the choice's candidates stands for.
    listed: Vec<&'a Listed>,
    choice: Choice<'a>,
    /// A batch may have several turns in one plan. Its first decides for all.
    is_changing: OnceCell<bool>,
}

impl<'a> Choices<'a> {
    pub fn of(placer: &Placer<'a>, applicants: &[Applicant<'a>]) -> Self {
        let all = applicants.iter().enumerate();
        let open = all.filter_map(|(index, job)| Some((index, Open::of(placer, job)?)));
        Self {
            view: placer.view,
            open: open.collect(),
        }
    }

    /// A job whose variant is cooling down has no turn in the plan, so this comes before the turns.
    pub fn leave_cooldowns<'p>(&'p self, plan: &mut Plan<'p>, writes: &mut WriteQueue) {
        for open in self.open.values() {
            if open.choice.candidates[open.choice.current].is_cooling_down
                && let Some(switch) = plan.reconsider(&open.choice)
            {
                open.switch(self.view, switch, writes);
            }
        }
    }

    /// Spends the next job's turn on changing its variant, if it should change, and says whether it
    /// did. `owners` gives the applicant of each of the plan's jobs.
    pub fn take_turn<'p>(
        &'p self,
        plan: &mut Plan<'p>,
        owners: &[usize],
        placer: &mut Placer,
        writes: &mut WriteQueue,
    ) -> bool {
        let Some(open) = plan.next_job().and_then(|job| self.open.get(&owners[job])) else {
            return false;
        };
        let is_changing = open.is_changing.get_or_init(|| {
            let Some(switch) = plan.reconsider(&open.choice) else {
                return false;
            };
            if let Cause::Sooner { gpu, .. } = switch.cause {
                placer.set_aside(gpu);
            }
            open.switch(self.view, switch, writes);
            true
        });
        plan.pass_over(|_| *is_changing).is_some()
    }
}

impl<'a> Open<'a> {
    fn of(placer: &Placer<'a>, applicant: &Applicant<'a>) -> Option<Self> {
        let (view, cached, demand) = (placer.view, applicant.cached, applicant.demand.as_ref());
        let job = &*cached.object;
        if cached.derived.variants.is_empty() || !applicant.is_untouched {
            return None;
        }
        let (_, described) = describe(view, cached, demand).ok()?;
        let (mut listed, mut candidates) = (Vec::new(), Vec::new());
        for (one, profile) in &cached.derived.variants {
            let Ok(volumes) = placer.mounts.reach(described.namespace, profile) else {
                continue;
            };
            if quality::is_ruled_out(job.model_status(), one) {
                continue;
            }
            let mut job = Job {
                model: &one.key,
                lineage: &one.lineage,
                sizing: one.sizing,
                footprint: described.footprint.filter(|_| one.key == *described.model),
                profile,
                volumes,
                created: since_epoch(created(job)),
                ..described.clone()
            };
            let footprint = || Some(view.history.learner.footprint(&job)?.portable_bytes());
            let standing = standing(view, job.namespace, job.model, footprint);
            job.struck = standing.struck;
            listed.push(one);
            candidates.push(Candidate {
                job,
                quality: one.quality,
                is_cooling_down: standing.cooldown.is_some(),
            });
        }
        let choice = Choice {
            current: listed.iter().position(|one| one.key == *described.model)?,
            candidates,
            haste: match (demand, &job.batch_record().pinned) {
                (None, _) => Haste::Always,
                (Some(_), Some(_)) => Haste::Once,
                (Some(_), None) => Haste::Never,
            },
        };
        Some(Self {
            cached,
            listed,
            choice,
            is_changing: OnceCell::new(),
        })
    }

    fn switch(&self, view: View, Switch { to, cause }: Switch, writes: &mut WriteQueue) {
        let from = &self.listed[self.choice.current].variant;
        let why = match cause {
            Cause::TooLarge => format!("{from} fits no GPU that the job can have"),
            Cause::CoolingDown => format!("{from} is cooling down after running out of memory"),
            Cause::BetterCanRun => format!("it is better than {from}, and can run"),
            Cause::Sooner {
                saves_seconds,
                threshold,
                ..
            } => format!(
                "it should finish {saves_seconds:.1} s sooner, and the job's threshold of quality \
                 is {threshold:.2}"
            ),
        };
        let (job, to) = (&self.cached.object, self.listed[to]);
        writes.extend(quality::switch(job, to, why, view.clock.now));
    }
}
