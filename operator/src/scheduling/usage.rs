//! For the metrics: what the GPUs are doing, and how many more the waiting jobs could use.
//!
//! A job counts as unmet demand only if another GPU would let it start. So it does not count while it
//! backs off, is pinned, is at its team's limit, fits no GPU, or cannot start a worker.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use warmset_placement::{Job, Obstacle, Outcome, Plan, Scope, Snapshot, Wait};

use super::autoscaling::Autoscaling;
use super::gpu_quota;
use crate::meta::id;
use crate::metrics::Fleet;
use crate::pod::pod_status::{self, State};
use crate::reconcile::view::View;

/// The plan must be complete.
pub fn measure(view: View, snapshot: &Snapshot, plan: &Plan, autoscaling: &Autoscaling) -> Fleet {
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

    let stuck: HashSet<_> = (view.cache.pods.iter())
        .filter(|pod| matches!(pod_status::state(&pod.object), State::Stuck { .. }))
        .map(|pod| (id(&*pod.object).0, &pod.derived))
        .collect();
    let short_of_gpus = plan.decisions.iter().filter(|it| match it.outcome {
        Outcome::Wait(Wait::RuledOut(tally)) => !tally.fits_nowhere(),
        Outcome::Wait(Wait::Behind { .. }) => true,
        _ => false,
    });
    let (mut allowed, mut unmet_gpus) = (HashMap::new(), 0);
    for index in short_of_gpus.map(|it| it.job).collect::<BTreeSet<_>>() {
        let job = &snapshot.jobs[index];
        if could_use_new_node(job) && !stuck.contains(&(job.namespace, job.profile)) {
            let left = allowed.entry(job.namespace).or_insert_with(|| {
                let held = busy.get(job.namespace).copied().unwrap_or(0);
                let limit = gpu_quota::max_gpus(view, job.namespace).unwrap_or(usize::MAX);
                limit.saturating_sub(held)
            });
            // Only whole workers count.
            let width = job.profile.gpu_count();
            let wanted = plan.vacancies[index].min(*left / width) * width;
            *left -= wanted;
            unmet_gpus += wanted as u64;
        }
    }
    Fleet {
        gpus,
        unmet_gpus,
        placeholders: autoscaling.count_placeholders(),
    }
}

/// A job may not preempt while its workers keep failing to start, and a new node would not help it either.
fn could_use_new_node(job: &Job) -> bool {
    !job.is_tied_to_nodes()
        && job.may_preempt
        && matches!(job.scope, Scope::Any | Scope::OwnWorkersOrEmpty)
}
