//! Builds the planner's snapshot, and applies its plan. Every placement choice is the planner's.

mod apply;
mod check_pods;
mod pending;
mod runtimes;
mod snapshot;
mod startup;
mod usage;

use self::startup::Startup;
use crate::meta::since_epoch;
use crate::metrics::Fleet;
use crate::reconcile::job::demand::Demand;
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

/// Returns the last GPU that `RoundRobin` chose, and the fleet's metrics if every job had its turn.
pub fn schedule<'a>(
    view: View<'a>,
    reservations: &'a Reservations<'a>,
    demands: Vec<Demand<'a>>,
    writes: &mut WriteQueue,
) -> (Option<String>, Option<Fleet>) {
    if writes.capacity() == 0 {
        return (None, None);
    }
    let startup = Startup::new(view, reservations);
    let (mut snapshot, jobs) = snapshot::build(view, reservations, &startup, demands);
    snapshot.max_actions = Some(writes.capacity());

    let plan = warmset_placement::plan(
        &snapshot,
        &view.history.learner,
        since_epoch(view.clock.now),
    );

    check_pods::reconcile(view, &startup, &snapshot, &jobs.planned, &plan, writes);
    let last_in_turn = apply::apply(view, reservations, &startup, &jobs, &plan, writes);
    (
        last_in_turn,
        plan.is_complete
            .then(|| usage::measure(view, &snapshot, &plan)),
    )
}
