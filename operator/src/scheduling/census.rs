//! What the GPUs are doing, and how many more the waiting jobs could use.

use std::collections::{BTreeMap, HashMap, HashSet};

use warmset_core::Profile;
use warmset_placement::{Job, Obstacle, Scope, Snapshot, Wait};

use super::Applicant;
use super::batch::Demand;
use crate::meta::id;
use crate::metrics::Fleet;
use crate::pod::worker_pod::{self, State};
use crate::reconcile::view::View;

/// The applicants that wait only because there are too few GPUs.
pub struct Census<'a> {
    /// The namespaces and profiles whose workers cannot start, as for want of a Secret.
    stuck: HashSet<(&'a str, &'a Profile)>,
    wanting: Vec<bool>,
}

impl<'a> Census<'a> {
    pub fn new(view: View<'a>, applicants: usize) -> Self {
        let stuck = (view.cache.pods.iter())
            .filter(|pod| matches!(worker_pod::state(&pod.object), State::Stuck { .. }));
        Self {
            stuck: stuck
                .map(|pod| (id(&*pod.object).0, &pod.derived))
                .collect(),
            wanting: vec![false; applicants],
        }
    }

    pub fn note_wait(&mut self, applicant: usize, job: &Job<'a>, wait: &Wait) {
        let lacks_gpu = match wait {
            Wait::RuledOut(tally) => !tally.fits_nowhere(),
            Wait::Behind { .. } => true,
            Wait::Sooner { .. } | Wait::AtLimit { .. } | Wait::UnknownGpu { .. } => false,
        };
        let is_tied_down = job.placement.is_some_and(|pins| !pins.gpus.is_empty())
            || !(job.volumes.nodes.is_empty() && job.volumes.gpus.is_empty());
        // A job whose workers keep failing to start may not preempt, for the same reason.
        let could_start = job.may_preempt
            && matches!(job.scope, Scope::Any | Scope::OwnWorkersOrEmpty)
            && !self.stuck.contains(&(job.namespace, job.profile));
        self.wanting[applicant] |= lacks_gpu && !is_tied_down && could_start;
    }

    /// Every job must have had its turn in the plan.
    pub fn finish(&self, snapshot: &Snapshot, applicants: &[Applicant]) -> Fleet {
        let (mut gpus, mut busy) = (BTreeMap::new(), HashMap::<_, usize>::new());
        for gpu in &snapshot.gpus {
            // A prefetch has no size, and gives way to any job.
            let task = gpu.tasks.iter().find(|task| task.size > 0);
            if let Some(task) = task {
                *busy.entry(task.namespace).or_default() += 1;
            }
            let state = match gpu.out_of_service(&snapshot.nodes[gpu.node]) {
                None => task.map_or("Idle", |_| "Busy"),
                Some(Obstacle::Unhealthy) => "Unhealthy",
                Some(Obstacle::Degraded) => "Degraded",
                Some(Obstacle::NodeNotReady) => "NodeNotReady",
                Some(Obstacle::PluginNotReady) => "PluginNotReady",
                Some(_) => "Cordoned",
            };
            *gpus.entry(state).or_default() += 1;
        }

        let mut wanted = HashMap::<_, usize>::new();
        for (applicant, _) in (applicants.iter().zip(&self.wanting)).filter(|(_, wants)| **wants) {
            let more = applicant.demand.as_ref().map_or(1, Demand::vacancies);
            *wanted.entry(id(&*applicant.cached.object).0).or_default() += more;
        }
        let allowed = wanted.into_iter().map(|(namespace, wanted)| {
            let limit = snapshot
                .teams
                .and_then(|teams| teams.of(namespace).max_gpus);
            let held = busy.get(namespace).copied().unwrap_or(0);
            limit.map_or(wanted, |limit| wanted.min(limit.saturating_sub(held))) as u64
        });
        Fleet {
            gpus,
            unmet_gpus: allowed.sum(),
        }
    }
}
