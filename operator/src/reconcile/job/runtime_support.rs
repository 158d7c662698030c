//! Whether a runtime can do what a job asks. A setting that its server would never hear of is refused,
//! and not ignored.

use warmset_core::{Parameters, Placeholder, Runtime};

use crate::cache::derived::CachedJob;

pub const UNSUPPORTED: &str = "UnsupportedByRuntime";
const WORKLOAD_NOT_SERVED: &str = "WorkloadNotServed";
/// The value of `model.parsers` that turns a parser off.
const NO_PARSER: &str = "none";

/// The error is a reason and a message for the job's status.
pub fn check(
    name: &str,
    runtime: &Runtime,
    cached: &CachedJob,
) -> Result<(), (&'static str, String)> {
    let job = &*cached.object;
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
    let mut quantizations = (cached.derived.model.iter().chain(fallbacks))
        .filter_map(|listed| listed.variant.quantization.as_ref());
    if (quantizations.clone()).any(|format| format.as_str().starts_with('-')) {
        let message =
            "a quantization that starts with '-' would be read as an option: remove the '-'";
        return Err((UNSUPPORTED, message.to_owned()));
    }

    let refusal = |field: &str, placeholder| {
        let message = format!(
            "the runtime {name} has no way to pass on {field}: remove that, or have an admin add \
             {placeholder} to the runtime's command"
        );
        Err((UNSUPPORTED, message))
    };
    let (model, parsers) = (&job.spec.model, job.spec.model.parsers.as_ref());
    let is_on = |parser: Option<&String>| parser.is_some_and(|it| it != NO_PARSER);
    for (is_asked, field, placeholder) in [
        (
            model.context_length.is_some(),
            "model.contextLength",
            Placeholder::ContextLength,
        ),
        (
            quantizations.next().is_some(),
            "model.quantization",
            Placeholder::Quantization,
        ),
        (
            model.adapter.is_some(),
            "model.adapter",
            Placeholder::AdapterPath,
        ),
        (
            is_on(parsers.and_then(|it| it.tools.as_ref())),
            "model.parsers.tools",
            Placeholder::ToolParser,
        ),
        (
            is_on(parsers.and_then(|it| it.reasoning.as_ref())),
            "model.parsers.reasoning",
            Placeholder::ReasoningParser,
        ),
        (
            job.gpus_per_worker() > 1,
            "gpusPerWorker",
            Placeholder::Gpus,
        ),
    ] {
        if is_asked && !runtime.takes(placeholder) {
            return refusal(field, placeholder);
        }
    }
    let mut components = job
        .spec
        .placement
        .iter()
        .flat_map(|it| it.components.chosen());
    match components.find(|&(placeholder, _)| !runtime.takes(placeholder)) {
        Some((one, _)) => refusal(&format!("placement.components.{}", one.name()), one),
        None => Ok(()),
    }
}
