//! The variants of its model that a job may run, and which of them it has now.

use warmset_core::{Blend, ModelKey, ModelUri, Profile, Quantization, Sizing, Variant};
use warmset_crds::{InferenceJob, ModelVariant};

use crate::quantity;

/// A variant that a job's spec allows.
#[derive(Clone)]
pub struct Listed {
    pub variant: Variant,
    pub key: ModelKey,
    pub lineage: ModelKey,
    /// The job's adapter, which is the same for every variant.
    pub adapter: Option<ModelUri>,
    pub quality: f64,
    pub sizing: Sizing,
}

/// The first choice, and then the fallbacks that are good enough, the best first. A job that has been
/// sent to the default runtime loses those that need the built-in engine. The error says what is wrong
/// with one of them.
pub fn listed(job: &InferenceJob) -> Result<Vec<Listed>, String> {
    let model = &job.spec.model;
    let sizing = Sizing {
        context_length: model.context_length,
        gpu_memory_bytes: None,
    };
    let mut first = Listed::parse(job, &model.uri, model.quantization.as_deref(), 1.0, sizing)?;
    first.sizing.gpu_memory_bytes = model.gpu_memory.as_deref().and_then(quantity::bytes);

    let least = model.min_quality.unwrap_or(job.workload().quality_floor());
    let mut fallbacks: Vec<_> = (model.fallbacks.iter().filter(|f| f.quality >= least)).collect();
    fallbacks.sort_by(|a, b| b.quality.total_cmp(&a.quality));
    let mut all = vec![first];
    let is_routed = job.spec.runtime.is_none() && job.runtime().is_some();
    for fallback in fallbacks {
        let uri = fallback.uri.as_ref().unwrap_or(&model.uri);
        let quantization = fallback.quantization.as_deref();
        let listed = Listed::parse(job, uri, quantization, fallback.quality, sizing)
            .map_err(|error| format!("model.fallbacks: {error}"))?;
        let is_for_builtin = listed
            .variant
            .quantization
            .as_ref()
            .is_some_and(is_gguf_type);
        if !(is_routed && is_for_builtin) && all.iter().all(|better| better.key != listed.key) {
            all.push(listed);
        }
    }
    let running = current(job, &all);
    pin_context(job, &mut all[running].sizing);
    Ok(all)
}

/// Whether the quantization is named like one of GGUF's types, such as `Q8_0`. The built-in engine makes
/// some of those while it loads, and no others.
pub fn is_gguf_type(quantization: &Quantization) -> bool {
    matches!(
        quantization.as_str().as_bytes(),
        [b'Q' | b'q', b'0'..=b'9', ..]
    )
}

/// A job that has begun needs the same context length on every GPU.
fn pin_context(job: &InferenceJob, sizing: &mut Sizing) {
    let Some((tokens, footprint)) = job.pinned_context_length().zip(job.footprint()) else {
        return;
    };
    sizing.context_length = Some(tokens);
    // A context above the shortest was computed to fit, and a stated gpuMemory may not cover it.
    let mut computed = footprint.sized(Sizing::default());
    if tokens > computed.least_context_length() {
        computed.sizing.context_length = Some(tokens);
        let stated = sizing.gpu_memory_bytes;
        sizing.gpu_memory_bytes = stated.map(|stated| stated.max(computed.portable_bytes()));
    }
}

/// The index of the variant that the job's status names, or 0 until it names one.
pub fn current(job: &InferenceJob, listed: &[Listed]) -> usize {
    let shown = job.model_status().and_then(|model| model.variant.as_ref());
    let position = shown.and_then(|shown| listed.iter().position(|one| one.is(shown)));
    position.unwrap_or(0)
}

fn blend(asked: &warmset_crds::Blend) -> Result<Blend, String> {
    Ok(Blend {
        uri: (asked.uri.parse()).map_err(|error| format!("model.blend: {error}"))?,
        alpha: (asked.alpha.try_into()).map_err(|error| format!("{error}"))?,
    })
}

impl Listed {
    fn parse(
        job: &InferenceJob,
        uri: &str,
        quantization: Option<&str>,
        quality: f64,
        sizing: Sizing,
    ) -> Result<Self, String> {
        let quantization = quantization.map(str::parse).transpose();
        let variant = Variant {
            uri: uri.parse().map_err(|error| format!("{error}"))?,
            quantization: quantization.map_err(|error| format!("{error}"))?,
            blend: job.spec.model.blend.as_ref().map(blend).transpose()?,
            runtime: job.runtime().map(str::to_owned),
        };
        let adapter = job.spec.model.adapter.as_ref();
        let adapter = adapter.map(|adapter| adapter.uri.parse()).transpose();
        Ok(Self {
            key: variant.key(),
            lineage: variant.lineage(),
            adapter: adapter.map_err(|error| format!("model.adapter: {error}"))?,
            variant,
            quality,
            sizing,
        })
    }

    pub fn shown(&self, why: Option<String>) -> ModelVariant {
        ModelVariant {
            uri: self.variant.uri.to_string(),
            quantization: self.variant.quantization.clone().map(String::from),
            quality: self.quality,
            why,
        }
    }

    pub fn is(&self, shown: &ModelVariant) -> bool {
        let own = self.shown(None);
        own.uri == shown.uri && own.quantization == shown.quantization
    }

    /// The job's profile, with the PVCs that hold this variant's files added.
    pub fn profile(&self, rest: &Profile) -> Profile {
        let mut profile = rest.clone();
        let blended = self.variant.blend.as_ref().map(|blend| &blend.uri);
        let uris = [Some(&self.variant.uri), blended, self.adapter.as_ref()];
        for claim in uris.into_iter().flatten().filter_map(ModelUri::pvc) {
            profile.mount(claim, false);
        }
        profile
    }
}
