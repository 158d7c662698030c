//! Which busy workers download the models of waiting jobs.
//!
//! A worker can download only for a job of its own namespace that has the same credentials, because
//! each namespace has its own model cache.

use foldhash::{HashMap, HashSet};
use warmset_core::ModelKey;

use crate::filter::Filter;
use crate::fleet::Fleet;
use crate::plan::{Decision, Outcome, Wait};
use crate::score::Fastest;
use crate::snapshot::{Demand, Gpu, Job};

/// How many of a namespace's waiting requests are considered, from the front of the queue. Each
/// looks once at the namespace's busy GPUs.
const MAX_REQUESTS: usize = 4;

/// Returns GPUs, each with the job whose model its worker should download.
pub fn choose<'a>(
    fleet: &Fleet<'a>,
    fastest: &mut Fastest<'a>,
    decisions: &[Decision],
) -> Vec<(usize, usize)> {
    let snapshot = fleet.snapshot;
    let mut busy: Option<HashMap<&str, Vec<usize>>> = None;
    let mut considered: HashMap<&str, Vec<&ModelKey>> = HashMap::default();
    // A node needs one copy of a model, and a worker downloads one model at a time.
    let (mut supplied, mut downloads) = (HashSet::default(), Vec::new());
    for decision in decisions {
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
        let (filter, footprint) = (
            Filter::of(job).without_scope(),
            fleet.learner.footprint(job),
        );
        let footprint = footprint.map(|it| it.per_gpu(job.profile.gpu_count()));
        let suits = |&index: &usize| {
            let (gpu, node) = (&snapshot.gpus[index], snapshot.gpus[index].node);
            let is_awaited = match wait {
                Wait::Sooner { gpu: name } | Wait::Behind { gpu: name } => gpu.name == *name,
                _ => true,
            };
            is_awaited
                && has_credentials_of(gpu, job)
                && !supplied.contains(&(node, job.model))
                && filter.allows(gpu, &snapshot.nodes[node])
                && gpu.out_of_service(&snapshot.nodes[node]).is_none()
                && footprint.is_none_or(|it| it.fits(gpu.usable_bytes()))
                && downloads.iter().all(|&(taken, _)| taken != index)
        };
        let own = busy.get(job.namespace).into_iter().flatten().copied();
        let candidates: Vec<_> = own.filter(suits).collect();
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
