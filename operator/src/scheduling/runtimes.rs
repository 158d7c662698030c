//! Whether a job's runtime exists, and can do what the job asks.

use warmset_core::{Footprint, Parameters, Placeholder, Runtime, Serving, Variant};
use warmset_crds::InferenceJob;

use super::pending::{Blocker, RUNTIME_NOT_FOUND};
use crate::cache::derived::CachedJob;
use crate::meta::id;
use crate::pod::resources;
use crate::reconcile::view::View;

const WORKLOAD_NOT_SERVED: &str = "WorkloadNotServed";
const UNSUPPORTED: &str = "UnsupportedByRuntime";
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

/// A setting that the server would never hear of is refused, and not ignored.
pub fn check(view: View, cached: &CachedJob) -> Result<(), Blocker> {
    let job = &*cached.object;
    let Some(name) = job.runtime() else {
        return Ok(());
    };
    let runtime = of_job(view, job).ok_or_else(|| (RUNTIME_NOT_FOUND, not_found(view, name)))?;
    if !runtime.workloads.contains(&job.workload()) {
        let served: Vec<_> = runtime.workloads.iter().map(ToString::to_string).collect();
        let message = format!(
            "the runtime {name} serves {}, and not {}: change spec.runtime or spec.workload",
            served.join(" and "),
            job.workload()
        );
        return Err((WORKLOAD_NOT_SERVED, message));
    }

    let mut fields = job
        .spec
        .parameters
        .iter()
        .flat_map(Parameters::request_fields);
    if let Some((field, _)) = fields.find(|(field, _)| !runtime.supports(field)) {
        let message = format!(
            "the runtime {name} would ignore {field}: remove it from spec.parameters, or use \
             another runtime"
        );
        return Err((UNSUPPORTED, message));
    }

    let fallbacks = cached.derived.variants.iter().map(|(listed, _)| listed);
    let variants = (cached.derived.model.iter().chain(fallbacks)).map(|listed| &listed.variant);
    let mut quantizations =
        variants.filter_map(|Variant { quantization, .. }| quantization.as_ref());
    if (quantizations.clone()).any(|format| format.as_str().starts_with('-')) {
        let message =
            "a quantization that starts with '-' would be read as an option: remove the '-'";
        return Err((UNSUPPORTED, message.to_owned()));
    }
    let components = job
        .spec
        .placement
        .iter()
        .flat_map(|p| p.components.chosen());
    let of_model = [
        (job.spec.model.context_length).map(|_| Placeholder::ContextLength),
        quantizations.next().map(|_| Placeholder::Quantization),
    ];
    let mut asked = (of_model.into_iter().flatten().map(|one| ("model", one)))
        .chain(components.map(|(one, _)| ("placement.components", one)));
    match asked.find(|&(_, placeholder)| !runtime.takes(placeholder)) {
        None => Ok(()),
        Some((parent, placeholder)) => {
            let message = format!(
                "the runtime {name} has no way to pass on {parent}.{}: remove that, or have an \
                 admin add {placeholder} to the runtime's command",
                placeholder.name()
            );
            Err((UNSUPPORTED, message))
        }
    }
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
