//! Jobs and GPUs, parsed for the planner.

use warmset_core::{ModelKey, ModelUri, ModelUriError, Parameters, Policy, ResidentModel};
use warmset_crds::{Gpu, InferenceJob};
use warmset_placement::{Expression, ExpressionError};

use crate::cache::{Cached, Facts};

pub type CachedJob = Cached<InferenceJob, JobFacts>;
pub type CachedGpu = Cached<Gpu, GpuFacts>;

pub struct JobFacts {
    pub model: Result<(ModelUri, ModelKey), ModelUriError>,
    pub expression: Option<Result<Expression, ExpressionError>>,
}

impl Facts<InferenceJob> for JobFacts {
    fn of(job: &InferenceJob, old: Option<&CachedJob>) -> Self {
        let model = job.spec.model.uri.parse().map(|uri: ModelUri| {
            let key = uri.key();
            (uri, key)
        });
        let expression = match old {
            Some(old) if source(&old.object) == source(job) => old.facts.expression.clone(),
            _ => source(job).map(Expression::compile),
        };
        Self { model, expression }
    }
}

fn source(job: &InferenceJob) -> Option<&str> {
    job.spec.placement.as_ref()?.expression.as_deref()
}

pub fn policy(job: &InferenceJob, default: Policy) -> Policy {
    (job.spec.placement.as_ref().and_then(|p| p.policy)).unwrap_or(default)
}

/// The most tokens that the prompts may be answered with.
pub fn size(prompts: &[String], parameters: Option<&Parameters>) -> u64 {
    let max_tokens = parameters.and_then(|parameters| parameters.max_tokens);
    prompts.len() as u64 * u64::from(max_tokens.unwrap_or(Parameters::DEFAULT_MAX_TOKENS))
}

pub struct GpuFacts {
    /// The key of each of its status's resident models.
    pub model_keys: Vec<ModelKey>,
}

impl Facts<Gpu> for GpuFacts {
    fn of(gpu: &Gpu, _: Option<&CachedGpu>) -> Self {
        let models = gpu.status.iter().flat_map(|status| &status.resident_models);
        Self {
            model_keys: models.map(ResidentModel::key).collect(),
        }
    }
}
