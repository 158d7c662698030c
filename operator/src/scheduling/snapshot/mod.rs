//! The cluster in the planner's terms. GPUs keep the cache's order, which is that of their names.

mod batch;
mod gpus;
mod jobs;
mod pvcs;
mod wide_workers;

use std::cell::RefCell;

use warmset_placement::{Gpu, Snapshot};

use self::jobs::JobDescriber;
use self::pvcs::Pvcs;
use super::gpu_quota;
use super::pending::PendingJobs;
use super::startup::Startup;
use crate::meta::since_epoch;
use crate::reconcile::job::demand::{Demand, Next};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;

pub fn build<'a>(
    view: View<'a>,
    reservations: &Reservations<'a>,
    startup: &Startup<'a>,
    demands: Vec<Demand<'a>>,
) -> (Snapshot<'a>, PendingJobs<'a>) {
    let history = view.history;
    let (nodes, gpus) = gpus::describe(view, reservations, &demands);
    let describer = JobDescriber {
        view,
        startup,
        pvcs: Pvcs::new(view, reservations),
        nodes: &nodes,
        gpus: &gpus,
        least_bytes: least_bytes(view, &gpus),
        requests: RefCell::default(),
    };
    let (mut jobs, mut pending) = (Vec::with_capacity(demands.len()), PendingJobs::default());
    for demand in demands {
        let cached = demand.job;
        // A batch that has a worker shows what that worker is doing.
        let has_worker = match &demand.next {
            Next::Prompts | Next::Step(_) => false,
            Next::Ranges(ranges) => !ranges.live.is_empty(),
            Next::AwaitingStatus(_) => true,
        };
        match describer.describe(demand) {
            Ok((job, rest)) => {
                jobs.push(job);
                pending.planned.push(rest);
            }
            Err(_) if has_worker => {}
            Err(blocker) => pending.blocked.push((cached, blocker)),
        }
    }
    let snapshot = Snapshot {
        nodes,
        gpus,
        jobs,
        last_served: (history.last_served.iter())
            .map(|(namespace, &at)| (namespace.as_str(), since_epoch(at)))
            .collect(),
        last_promoted: (history.last_promoted.iter())
            .map(|((namespace, priority), &at)| ((namespace.as_str(), *priority), since_epoch(at)))
            .collect(),
        ageing: view.settings.ageing,
        teams: Some(&view.settings.teams),
        gpu_quotas: gpu_quota::all(view),
        pool_resource: gpu_quota::pool_resource(view),
        oom_models: view.cache.ooms.models().collect(),
        last_in_turn: history.last_in_turn.as_deref(),
        ..Snapshot::default()
    };
    (snapshot, pending)
}

/// A pool's GPUs may turn out to offer less than their nominal memory, but not less than half.
fn least_bytes(view: View, gpus: &[Gpu]) -> u64 {
    let present = gpus.iter().filter_map(|gpu| Some(gpu.memory?.usable_bytes));
    let future = view.settings.pools.iter().map(|pool| pool.gpu_bytes / 2);
    present.chain(future).min().unwrap_or(u64::MAX)
}
