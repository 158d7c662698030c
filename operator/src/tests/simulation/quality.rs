//! What must hold of a job's variant.

use warmset_crds::InferenceJob;

use crate::meta::id;

/// The variant that the job says it runs, as `Variant` prints it.
pub fn variant(job: &InferenceJob) -> String {
    let Some(shown) = job.model_status().and_then(|model| model.variant.as_ref()) else {
        return job.spec.model.uri.clone();
    };
    let quantization = shown.quantization.iter().map(|name| format!(":{name}"));
    shown.uri.clone() + &quantization.collect::<String>()
}

/// An answer names its prompt and its variant, so that one in the wrong place would show.
pub fn answer(prompt: &str, variant: &str) -> String {
    format!("{prompt} by {variant}")
}

/// A job changes only to a variant that it allows, and only while it has no answer.
pub fn check_variant(old: &InferenceJob, new: &InferenceJob) {
    if variant(old) == variant(new) {
        return;
    }
    let (name, model, status) = (id(new).1, &new.spec.model, new.status.as_ref().unwrap());
    assert!(
        status.results.is_empty() && new.batch_record().done.is_empty(),
        "{name} changes its variant after an answer"
    );
    let shown = new.model_status().unwrap().variant.as_ref().unwrap();
    let mut allowed = (model.fallbacks.iter())
        .filter(|fallback| fallback.quality >= model.min_quality.unwrap_or(0.4))
        .map(|fallback| (fallback.uri.as_ref(), &fallback.quantization));
    let is_shown = |(uri, quantization): (Option<&String>, &Option<String>)| {
        *uri.unwrap_or(&model.uri) == shown.uri && *quantization == shown.quantization
    };
    assert!(
        variant(new) == model.uri || allowed.any(is_shown),
        "{name} runs what it does not allow"
    );
}
