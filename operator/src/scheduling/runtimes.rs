//! Whether a job's runtime exists, and can do what the job asks.

use warmset_core::{Footprint, Runtime, Serving};
use warmset_crds::InferenceJob;

use super::pending::{Blocker, RUNTIME_NOT_FOUND};
use crate::cache::derived::CachedJob;
use crate::meta::id;
use crate::pod::resources;
use crate::reconcile::job::runtime_support;
use crate::reconcile::view::View;

/// How many runtimes' names a message lists.
const MAX_NAMES: usize = 8;

pub fn find<'a>(view: View<'a>, name: Option<&str>) -> Option<&'a Runtime> {
    Some(&view.cache.runtimes.get(("", name?))?.spec.runtime)
}

pub fn of_job<'a>(view: View<'a>, job: &InferenceJob) -> Option<&'a Runtime> {
    find(view, job.runtime())
}

/// `None` if the job's runtime cannot offload.
pub fn max_offload_bytes(view: View, job: &CachedJob) -> Option<u64> {
    let runtime = of_job(view, &job.object).filter(|runtime| runtime.can_offload())?;
    let (chart, size) = (view.template.resources(), job.derived.profile.size);
    Some(Footprint::max_offload_bytes(resources::memory_bytes(
        chart,
        Some(runtime),
        size,
    )))
}

pub fn serving(view: View, job: &InferenceJob, offloads: bool) -> Option<Serving> {
    Some(Serving {
        spec: of_job(view, job)?.clone(),
        name: job.runtime()?.to_owned(),
        components: (job.spec.placement.as_ref().map(|p| p.components)).unwrap_or_default(),
        parsers: job.spec.model.parsers.clone().unwrap_or_default(),
        offloads,
    })
}

pub fn check(view: View, cached: &CachedJob) -> Result<(), Blocker> {
    let job = &*cached.object;
    let Some(name) = job.runtime() else {
        return Ok(());
    };
    let runtime = of_job(view, job).ok_or_else(|| (RUNTIME_NOT_FOUND, not_found(view, name)))?;
    runtime_support::check(name, runtime, cached)
}

fn not_found(view: View, name: &str) -> String {
    let all = view.cache.runtimes.iter().map(|other| id(&*other.object).1);
    let others = all.take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    let others = if others.is_empty() { "none" } else { &others };
    format!(
        "there is no InferenceRuntime {name} (the cluster has {others}): have an admin create it, \
         or delete the job and fix spec.runtime"
    )
}
