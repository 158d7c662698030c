//! One cycle of the planner. [`plan_observed`] lists its steps.

mod assign;
mod batches;
mod capacity;
mod fit;
mod place;
mod removals;
mod reserve;
mod state;
mod variants;
mod wide;
mod width;

use self::state::Cycle;
use crate::learner::Learner;
use crate::plan::Plan;
use crate::snapshot::Snapshot;
use crate::time::Time;
use crate::{download, prefetch, scale_up};

pub fn plan<'a>(snapshot: &'a Snapshot<'a>, learner: &'a Learner, now: Time) -> Plan<'a> {
    plan_observed(snapshot, learner, now, || {})
}

/// As [`plan`], and calls `on_turn` as each turn in the queue ends, so that the turns can be timed.
pub fn plan_observed<'a>(
    snapshot: &'a Snapshot<'a>,
    learner: &'a Learner,
    now: Time,
    mut on_turn: impl FnMut(),
) -> Plan<'a> {
    // 1. Queue one request for each worker that a job could use.
    let mut cycle = Cycle::new(snapshot, learner, now);
    // 2. A job whose model is cooling down has no request, but it may change to a fallback.
    cycle.leave_cooldowns();
    // 3. Give each request its turn: filter, preempt or score, and then assign or wait.
    while cycle.has_budget() && cycle.take_turn() {
        on_turn();
    }
    // The other steps use what the jobs leave over, so every job must have had its turn.
    if cycle.has_budget() {
        // 4. Give batches' workers their next ranges, unless a waiting job is owed their GPUs.
        cycle.continue_batches();
        // 5. Remove the idle workers that are past a limit.
        cycle.remove_surplus_workers();
        cycle.remove_expired_workers();
        // 6. Ask the autoscaled pools for the GPUs that the waiting jobs still need.
        cycle.plan.scale_up = scale_up::choose(
            &mut cycle.fleet,
            &mut cycle.fastest,
            &mut cycle.feasible,
            &cycle.quotas,
            &cycle.plan,
            &cycle.clock,
        );
        // 7. Have busy workers download the models of the jobs that wait for them.
        cycle.plan.downloads = download::choose(&cycle.fleet, &mut cycle.fastest, &cycle.plan);
        // 8. Have the other idle workers load the models that jobs are expected to need.
        cycle.plan.prefetches = prefetch::choose(&cycle.fleet, cycle.fastest);
        cycle.plan.is_complete = true;
    }
    cycle.plan.replan_at = cycle.clock.replan_at.get();
    cycle.plan
}
