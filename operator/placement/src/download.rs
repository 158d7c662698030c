//! Which busy workers download the models of waiting jobs.
//!
//! A worker can download only for a job of its own namespace that has the same credentials, because
//! each namespace has its own model cache.

use std::cell::OnceCell;

use foldhash::{HashMap, HashSet};
use warmset_core::ModelKey;

use crate::filter::Filter;
use crate::fleet::Fleet;
use crate::plan::{Outcome, Plan, Wait};
use crate::score::Fastest;
use crate::snapshot::{Demand, Gpu, Job, Snapshot};

/// How many of a namespace's waiting requests are considered, from the front of the queue. Each
/// looks once at the namespace's busy GPUs.
const MAX_REQUESTS: usize = 4;

/// Returns the first GPU of each worker that should download, with the job whose model it is.
pub fn choose<'a>(
    fleet: &Fleet<'a>,
    fastest: &mut Fastest<'a>,
    plan: &Plan,
) -> Vec<(usize, usize)> {
    let snapshot = fleet.snapshot;
    let mut busy: Option<HashMap<&str, Vec<usize>>> = None;
    let by_node = OnceCell::new();
    let mut considered: HashMap<&str, Vec<&ModelKey>> = HashMap::default();
    // A node needs one copy of a model, and a worker downloads one model at a time.
    let (mut supplied, mut downloads) = (HashSet::default(), Vec::new());
    for decision in &plan.decisions {
        let job = &snapshot.jobs[decision.job];
        let Outcome::Wait(wait) = &decision.outcome else {
            continue;
        };
        let models = considered.entry(job.namespace).or_default();
        if models.len() == MAX_REQUESTS
            || (!decision.is_extra && models.contains(&job.model))
            || matches!(job.demand, Demand::Finalize)
        {
            continue;
        }
        models.push(job.model);

        let busy = busy.get_or_insert_with(|| busy_gpus(fleet));
        let filter = Filter::of(job).without_scope();
        let share = fleet.learner.footprint(job);
        let reserved_node = (plan.reservations.get(&decision.job)).filter(|_| !decision.is_extra);
        let could_run = |gpu: &Gpu| {
            let node = &snapshot.nodes[gpu.node];
            filter.allows(gpu, node)
                && gpu.out_of_service(node).is_none()
                && share.is_none_or(|it| it.fits(gpu.usable_bytes()))
        };
        let has_enough_peers = |gpu: &Gpu| {
            let peers = by_node.get_or_init(|| gpus_by_node(snapshot))[gpu.node].iter();
            let usable = peers.filter(|it| it.product == gpu.product && could_run(it));
            usable.count() >= job.gpu_count()
        };
        let suits = |&index: &usize| {
            let gpu = &snapshot.gpus[index];
            let is_awaited = match wait {
                Wait::Sooner { gpu: name } | Wait::Behind { gpu: name } => gpu.name == *name,
                _ => reserved_node.is_none_or(|&node| node == gpu.node),
            };
            is_awaited
                && has_credentials_of(gpu, job)
                && !supplied.contains(&(gpu.node, job.model))
                && could_run(gpu)
                && (job.gpu_count() == 1 || has_enough_peers(gpu))
                && (downloads.iter()).all(|&(taken, _)| taken != first_member(snapshot, index))
        };
        let own = busy.get(job.namespace).into_iter().flatten().copied();
        let candidates: Vec<_> =
            (own.filter(suits).map(|gpu| first_member(snapshot, gpu))).collect();
        let find = |test: fn(&Gpu, &Job) -> bool| {
            (candidates.iter().copied()).find(|&gpu| test(&snapshot.gpus[gpu], job))
        };
        if let Some(gpu) = find(has_files) {
            supplied.insert((snapshot.gpus[gpu].node, job.model));
            continue;
        }
        // A download that has begun stays where it is, though the forecast changes.
        let soonest = || {
            let forecast = (!candidates.is_empty()).then(|| fastest.forecast(fleet))?;
            let seconds = |gpu: &usize| forecast.gpus[*gpu].free_in_seconds;
            (candidates.iter().copied()).min_by(|a, b| seconds(a).total_cmp(&seconds(b)))
        };
        if let Some(gpu) = find(is_downloading).or_else(soonest) {
            supplied.insert((snapshot.gpus[gpu].node, job.model));
            downloads.push((gpu, decision.job));
        }
    }
    downloads
}

/// The GPU that stands for its whole worker.
fn first_member(snapshot: &Snapshot, gpu: usize) -> usize {
    snapshot.gpus[gpu].members.first().copied().unwrap_or(gpu)
}

fn gpus_by_node<'a>(snapshot: &'a Snapshot<'a>) -> Vec<Vec<&'a Gpu<'a>>> {
    let mut by_node = vec![Vec::new(); snapshot.nodes.len()];
    for gpu in &snapshot.gpus {
        by_node[gpu.node].push(gpu);
    }
    by_node
}

/// By namespace.
fn busy_gpus<'a>(fleet: &Fleet<'a>) -> HashMap<&'a str, Vec<usize>> {
    let mut busy: HashMap<_, Vec<_>> = HashMap::default();
    for (index, gpu) in fleet.snapshot.gpus.iter().enumerate() {
        if let Some(tenant) = gpu.worker.tenant()
            && gpu.holder == Some(tenant.namespace)
            && !gpu.tasks.is_empty()
        {
            busy.entry(tenant.namespace).or_default().push(index);
        }
    }
    busy
}

fn has_credentials_of(gpu: &Gpu, job: &Job) -> bool {
    gpu.worker.tenant().is_some_and(|own| {
        own.profile.secret_name == job.profile.secret_name
            && own.profile.service_account_name == job.profile.service_account_name
    })
}

/// Whether its node has the model's files, or one of its tasks is fetching them.
fn has_files(gpu: &Gpu, job: &Job) -> bool {
    let resident = (gpu.resident.iter())
        .filter(|it| it.namespace.is_none_or(|owner| owner == job.namespace))
        .map(|it| &it.model);
    (resident.chain(gpu.tasks.iter().map(|task| &task.model))).any(|it| it.has_files_of(job.model))
}

fn is_downloading(gpu: &Gpu, job: &Job) -> bool {
    (gpu.downloading).is_some_and(|uri| uri.key().has_files_of(job.model))
}
