//! An external runtime that jobs can name.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use warmset_core::Runtime;

/// How to start the runtime's server, and what it can do. After a change, each of its workers is
/// replaced between tasks.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "warmset.dev",
    version = "v1alpha1",
    kind = "InferenceRuntime",
    shortname = "irt",
    category = "warmset",
    derive = "PartialEq",
    doc = "An external runtime that speaks the OpenAI protocol. An admin creates it, and a job names it in spec.runtime. Its image runs in the job's namespace, with the job's credentials."
)]
pub struct InferenceRuntimeSpec {
    #[serde(flatten)]
    pub runtime: Runtime,
}
