//! What is worked out of jobs, GPUs and nodes when they change.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use warmset_core::{ModelKey, ModelUri, ModelUriError, Parameters, Policy, ResidentModel, Sizing};
use warmset_crds::{Gpu, GpuState, InferenceJob};
use warmset_placement::{Expression, ExpressionError};

use crate::cache::{Cached, Facts};
use crate::room;

pub type CachedJob = Cached<InferenceJob, JobFacts>;
pub type CachedGpu = Cached<Gpu, GpuFacts>;

pub struct JobFacts {
    pub model: Result<(ModelUri, ModelKey), ModelUriError>,
    pub sizing: Sizing,
    pub expression: Option<Result<Expression, ExpressionError>>,
}

impl Facts<InferenceJob> for JobFacts {
    fn of(job: &InferenceJob, old: Option<&CachedJob>, _: Timestamp) -> Self {
        let model = job.spec.model.uri.parse().map(|uri: ModelUri| {
            let key = uri.key();
            (uri, key)
        });
        let expression = match old {
            Some(old) if source(&old.object) == source(job) => old.facts.expression.clone(),
            _ => source(job).map(Expression::compile),
        };
        let sizing = Sizing {
            context_length: job.spec.model.context_length,
            gpu_memory_bytes: job.spec.model.gpu_memory.as_deref().and_then(room::bytes),
        };
        Self {
            model,
            sizing,
            expression,
        }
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
    /// Since when it has been Degraded, or its worker broken.
    pub troubled_since: Option<Timestamp>,
}

impl Facts<Gpu> for GpuFacts {
    fn of(gpu: &Gpu, old: Option<&CachedGpu>, now: Timestamp) -> Self {
        let models = gpu.status.iter().flat_map(|status| &status.resident_models);
        let is_troubled = (gpu.status.as_ref())
            .is_some_and(|s| s.state == GpuState::Degraded || s.broken_worker.is_some());
        let since = old.and_then(|old| old.facts.troubled_since);
        Self {
            model_keys: models.map(ResidentModel::key).collect(),
            troubled_since: is_troubled.then_some(since.unwrap_or(now)),
        }
    }
}

pub struct NodeFacts {
    /// Since when kubelet has offered the devices that it does now.
    pub offers_since: Timestamp,
}

impl Facts<Node> for NodeFacts {
    fn of(node: &Node, old: Option<&Cached<Node, Self>>, now: Timestamp) -> Self {
        let same = old.filter(|old| {
            let [old, new] =
                [&*old.object, node].map(|n| n.status.as_ref().map(|s| &s.allocatable));
            old == new
        });
        Self {
            offers_since: same.map_or(now, |old| old.facts.offers_since),
        }
    }
}
