//! Has the cluster's autoscaler add the GPUs that the planner asks for.
//!
//! Cluster Autoscaler and Karpenter add a node for a pod that kube-scheduler cannot place, and a
//! waiting job has no pod. So each worker that the planner wants GPUs for gets a placeholder pod.
//!
//! `pools` tells the planner how far each pool can grow, `placeholders` applies its answer, and
//! `status` tells the jobs.

mod placeholders;
mod pools;
mod status;

use std::collections::BTreeMap;

use warmset_placement::{Plan, ScaleUp, Snapshot, Tally, Verdict, Wait};

use self::placeholders::Progress;
use self::pools::PoolState;
use self::status::Status;
use super::gpu_quota;
use super::pending::Pending;
use super::startup::Startup;
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::history::scale_ups::ScaleUps;
use crate::meta::id;
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;

/// One cycle's autoscaling.
pub struct Autoscaling<'a> {
    view: View<'a>,
    /// In the snapshot's order.
    pools: Vec<PoolState<'a>>,
    scale_up: ScaleUp,
    /// For each GPU that it asks for.
    progress: Vec<Progress<'a>>,
    /// The jobs whose placeholders wait for a dry run of their workers' pods.
    pub dry_runs: Vec<usize>,
}

impl<'a> Autoscaling<'a> {
    /// Adds the pools to the snapshot.
    pub fn new(view: View<'a>, snapshot: &mut Snapshot<'a>) -> Self {
        let pools = pools::survey(view, snapshot);
        snapshot.pools = pools.iter().map(|it| it.capacity).collect();
        Self {
            view,
            pools,
            scale_up: ScaleUp::default(),
            progress: Vec::new(),
            dry_runs: Vec::new(),
        }
    }

    /// Creates and deletes placeholders. The plan must be complete.
    pub fn apply(
        &mut self,
        reservations: &Reservations<'a>,
        startup: &Startup<'a>,
        jobs: &[Pending<'a>],
        plan: &Plan,
        writes: &mut WriteQueue,
    ) -> ScaleUps {
        let mut changes = placeholders::Changes::new(self.view, startup, &self.pools, writes);
        self.progress = (plan.scale_up.gpus.iter())
            .map(|gpu| changes.provide(gpu, jobs[gpu.job].demand.job))
            .collect();
        let (memory, dry_runs) = changes.remove_the_rest(reservations);
        (self.scale_up, self.dry_runs) = (plan.scale_up.clone(), dry_runs);
        memory
    }

    /// Whether a job with this tally can run only on a node that a pool has yet to gain.
    pub fn needs_new_node(&self, tally: &Tally) -> bool {
        !self.pools.is_empty() && !tally.clears_by_itself()
    }

    /// Tells the job why it waits, with what its pool has to add.
    pub fn show_wait(
        &self,
        index: usize,
        job: &CachedJob,
        wait: &Wait,
        queued: usize,
    ) -> Option<Write> {
        let status = Status {
            job,
            wait,
            queued,
            clock: self.view.clock,
        };
        match self.scale_up.verdicts.get(&index) {
            None => status.usual(),
            Some(&Verdict::Awaits(gpu)) => {
                let pool = self.pools[self.scale_up.gpus[gpu].pool].capacity.pool;
                status.awaits(pool, self.progress[gpu])
            }
            Some(&Verdict::PoolFull(pool)) => status.pool_full(&self.pools[pool]),
            Some(&Verdict::AtTeamLimit(max_gpus)) => status.at_team_limit(max_gpus),
            Some(Verdict::OverQuota) => {
                status.over_quota(gpu_quota::of_pools(self.view, id(&*job.object).0)?)
            }
            Some(&Verdict::NoPool(why)) => status.no_pool(why),
        }
    }

    /// For each pool: its placeholders that have no node, and those that have one.
    pub fn count_placeholders(&self) -> BTreeMap<String, [u64; 2]> {
        let counts = self.pools.iter().map(|state| {
            let all = state.placeholders.len();
            let bound = state.placeholders.iter().filter(|it| it.node.is_some());
            let counts = [all - bound.clone().count(), bound.count()];
            (state.record.pool.name.clone(), counts.map(|it| it as u64))
        });
        counts.collect()
    }
}
