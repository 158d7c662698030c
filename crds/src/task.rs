//! One attempt at a job, on one worker.

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use warmset_core::{Report, Work};

use crate::{Gpu, Holder};

/// The placement decision and the work. It never changes.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "warmset.dev",
    version = "v1alpha1",
    kind = "InferenceTask",
    namespaced,
    category = "warmset",
    status = "Report",
    derive = "PartialEq",
    doc = "One attempt at an InferenceJob, on one worker. The operator creates it, and deletes it once its outcome is in the job's status.",
    selectable = ".spec.node"
)]
#[serde(rename_all = "camelCase")]
pub struct InferenceTaskSpec {
    /// Which attempt at its job this is, from 1.
    pub attempt: u32,
    /// The node that has the GPUs.
    pub node: String,
    /// The Gpu objects that the task runs on. There is exactly one.
    pub gpus: Vec<String>,
    /// The worker pod that runs the task, in the task's namespace.
    pub worker: String,
    /// Why these GPUs were chosen.
    pub why: String,
    /// What the worker is asked to do.
    pub work: Work,
}

impl InferenceTask {
    /// The lease under which the task runs.
    pub fn holder(&self) -> Holder {
        Holder {
            namespace: self.namespace().unwrap_or_default(),
            pod: self.spec.worker.clone(),
        }
    }

    /// Whether the task belongs to the worker that holds `gpu` now. Handing it to any other would
    /// show one namespace's prompts to another's process.
    pub fn is_for(&self, gpu: &Gpu) -> bool {
        self.spec.gpus.contains(&gpu.name_any()) && gpu.spec.holder == Some(self.holder())
    }

    pub fn is_finished(&self) -> bool {
        self.status.as_ref().is_some_and(Report::is_finished)
    }
}
