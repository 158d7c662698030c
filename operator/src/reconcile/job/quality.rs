//! Changes the variant of a job that lists fallbacks.
//!
//! The status names the variant before any task has it, and a task that has another is deleted
//! uncounted. The status changes only while the job has no answer. So whatever is restarted,
//! preempted or late, the answers that a job keeps are all of one variant.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use warmset_core::{Reason, Step};
use warmset_crds::{InferenceJob, InferenceTask, ModelStatus};
use warmset_placement::{Candidate, Cause, Choice, Haste, Job, Plan, Switch};

use super::draft::Draft;
use crate::cache::derived::CachedJob;
use crate::cache::variants::{self, Listed};
use crate::meta::{created, since_epoch};
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;
use crate::scheduling::placer::Placer;
use crate::scheduling::{Applicant, describe, standing};

const VARIANT_CHANGED: &str = "VariantChanged";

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
        if cached.derived.variants.is_empty()
            || has_answers(job)
            || demand.is_some_and(|demand| !demand.is_untouched)
        {
            return None;
        }
        let (_, described) = describe(view, cached, demand).ok()?;
        let (mut listed, mut candidates) = (Vec::new(), Vec::new());
        for (one, profile) in &cached.derived.variants {
            let Ok(volumes) = placer.mounts.reach(described.namespace, profile) else {
                continue;
            };
            if is_ruled_out(job.model_status(), one) {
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
        let mut draft = Draft::new(&self.cached.object, view.clock.now);
        let message = change(&mut draft, self.listed[to], why);
        draft.unplace(VARIANT_CHANGED, &message);
        writes.extend(draft.finish());
    }
}

/// Whether a job that is about to fail for `reason` can go on to another variant. A batch must have
/// no line.
pub fn can_give_way(job: &InferenceJob, reason: &Reason) -> bool {
    matches!(reason, Reason::CudaOutOfMemory | Reason::HostOutOfMemory)
        && !has_answers(job)
        && successor(job).is_some()
}

/// Only this change renews the retries, since it is for good. A job can come back from any other, and
/// would be tried for ever.
pub fn give_way(draft: &mut Draft, reason: &Reason, message: &str) {
    if let Some([from, to]) = successor(draft.job) {
        let from = from.variant.to_string();
        draft.unplace(reason.as_str(), message);
        draft.announce(true, reason.as_str(), message);
        change(draft, &to, format!("{from} ran out of memory"));
        let status = &mut draft.status;
        status.model.get_or_insert_default().ruled_out.push(from);
        status.retries = None;
        if let Some(record) = &mut status.batch {
            record.retries = 0;
            record.range_retries.clear();
        }
    }
}

/// The job's variant, and the best of the others that has not been ruled out.
fn successor(job: &InferenceJob) -> Option<[Listed; 2]> {
    let mut listed = variants::listed(job).ok()?;
    let current = listed.remove(variants::current(job, &listed));
    let next = (listed.into_iter()).find(|one| !is_ruled_out(job.model_status(), one))?;
    Some([current, next])
}

/// Whether the task was made for a variant that its job has given up since.
pub fn is_outdated(cached: &CachedJob, task: &InferenceTask) -> bool {
    let (Ok(model), false) = (&cached.derived.model, cached.derived.variants.is_empty()) else {
        return false;
    };
    let own = cached.object.batch_record().pinned.as_ref();
    task.spec.work.variant() != model.variant
        || matches!(task.step(), Some(Step::Run { pinned, .. }) if Some(pinned) != own)
}

fn has_answers(job: &InferenceJob) -> bool {
    (job.status.as_ref()).is_some_and(|status| !status.results.is_empty())
}

fn is_ruled_out(model: Option<&ModelStatus>, one: &Listed) -> bool {
    let mut names = model.iter().flat_map(|model| &model.ruled_out);
    names.any(|name| *name == one.variant.to_string())
}

/// What was measured or pinned belongs to the old variant, so a batch is prepared again.
/// Returns what the job is told.
fn change(draft: &mut Draft, to: &Listed, why: String) -> String {
    let message = format!(
        "changed to {}, of quality {}: {why}",
        to.variant, to.quality
    );
    draft.announce(false, VARIANT_CHANGED, &message);
    let status = &mut draft.status;
    status.model = Some(ModelStatus {
        variant: Some(to.shown(Some(why))),
        ruled_out: status.model.take().unwrap_or_default().ruled_out,
        ..ModelStatus::default()
    });
    if let Some(record) = &mut status.batch {
        record.pinned = None;
    }
    message
}
