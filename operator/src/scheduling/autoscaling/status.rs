//! What a waiting job is told of its pool.

use warmset_placement::{GpuQuota, NoPool, Pool, Wait};

use super::placeholders::Progress;
use super::pools::PoolState;
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::reconcile::clock::Clock;
use crate::reconcile::job::waiting::{self, AT_POOL_LIMIT, WAITING_FOR_NODE};

const NODE_NOT_USABLE: &str = "NodeNotUsable";
const NO_POOL_FITS: &str = "NoPoolFits";
const PLACEHOLDER_REFUSED: &str = "PlaceholderRefused";

#[derive(Clone, Copy)]
pub struct Status<'s> {
    pub job: &'s CachedJob,
    /// Why no GPU that exists takes the job.
    pub wait: &'s Wait<'s>,
    pub queued: usize,
    pub clock: &'s Clock,
}

impl Status<'_> {
    pub fn usual(self) -> Option<Write> {
        waiting::wait(self.job, self.wait, self.queued, self.clock)
    }

    pub fn awaits(self, pool: &Pool, progress: Progress) -> Option<Write> {
        let pool = &pool.name;
        match progress {
            Progress::Delayed => self.usual(),
            Progress::Creating => None,
            Progress::Refused(why) => self.blocked(
                PLACEHOLDER_REFUSED,
                &format!(
                    "the API server refuses the pod that would add a node to pool {pool}: {why}"
                ),
            ),
            Progress::Unbound => self.queued(WAITING_FOR_NODE, || {
                format!("waiting for the cluster's autoscaler to add a node to pool {pool}")
            }),
            Progress::Bound(node) => self.queued(WAITING_FOR_NODE, || {
                format!("waiting for node {node} of pool {pool} to offer its GPUs")
            }),
        }
    }

    pub fn pool_full(self, state: &PoolState) -> Option<Write> {
        let Pool { name, max_gpus, .. } = state.capacity.pool;
        match &state.halt {
            Some(why) => self.blocked(NODE_NOT_USABLE, why),
            None => self.queued(AT_POOL_LIMIT, || {
                let wait = self.wait;
                format!(
                    "another node would take pool {name} past its maxGpus of {max_gpus}; {wait}"
                )
            }),
        }
    }

    pub fn at_team_limit(self, max_gpus: usize) -> Option<Write> {
        let wait = Wait::AtLimit { max_gpus, kept: 0 };
        waiting::wait(self.job, &wait, self.queued, self.clock)
    }

    pub fn over_quota(self, quota: GpuQuota) -> Option<Write> {
        waiting::wait(self.job, &Wait::OverQuota(quota), self.queued, self.clock)
    }

    /// Where there are GPUs, their obstacles say more.
    pub fn no_pool(self, why: NoPool) -> Option<Write> {
        match self.wait {
            Wait::RuledOut(tally) if tally.total() == 0 => {
                let need = tally
                    .need
                    .map(|need| format!("; {need}"))
                    .unwrap_or_default();
                self.blocked(
                    NO_POOL_FITS,
                    &format!("the cluster has no GPU, and {why}{need}"),
                )
            }
            _ => self.usual(),
        }
    }

    fn queued(self, reason: &str, message: impl FnOnce() -> String) -> Option<Write> {
        waiting::in_queue(self.job, reason, message, self.queued, self.clock)
    }

    fn blocked(self, reason: &str, message: &str) -> Option<Write> {
        waiting::blocked(self.job, reason, message, self.queued, self.clock)
    }
}
