//! What a user asks for, and what came of it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use warmset_core::{LoadedModel, Parameters, Placement, PromptResult, Requests, Start, Usage};

/// What to run, and where. Only the placement and the TTL can change after creation.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "warmset.dev",
    version = "v1alpha1",
    kind = "InferenceJob",
    namespaced,
    shortname = "ij",
    category = "warmset",
    status = "InferenceJobStatus",
    derive = "PartialEq",
    doc = "A batch of prompts for one model. It runs on a worker that already holds the model, if one is free."
)]
#[serde(rename_all = "camelCase")]
pub struct InferenceJobSpec {
    /// The model to run.
    pub model: Model,
    /// The requests.
    pub input: Input,
    /// How every prompt is answered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parameters: Option<Parameters>,
    /// Which GPUs the job may use, and how one is chosen. A change does not move an attempt that
    /// has been placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    /// The job, with its answers, is deleted this long after it succeeds or fails. Default: never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_seconds_after_finished: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Model {
    /// A repository on the Hugging Face hub: `hf://org/name`, or `hf://org/name@revision` for a
    /// branch, tag or commit.
    pub uri: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Input {
    /// 1 to 500 prompts, of at most 262144 characters together. Each is one user message in a
    /// conversation of its own. The answers are in status.results.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompts: Vec<String>,
}

/// What has come of the job. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InferenceJobStatus {
    /// Pending until a running worker has the job, then Running, then Succeeded or Failed. A job that is
    /// tried again goes back to Pending.
    pub phase: Phase,
    /// Placed, Complete and Failed. The reason and message of Complete always say what the job is
    /// doing, or why it waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The model that ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<LoadedModel>,
    /// Counts of the job's requests.
    #[serde(default)]
    pub requests: Requests,
    /// What the attempts that have ended consumed.
    #[serde(default)]
    pub usage: Usage,
    /// The attempts to run the job, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Attempt>,
    /// One for each prompt, in order, once the job has finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<PromptResult>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// One placement of the job, and how it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    /// From 1.
    pub number: u32,
    /// The Gpu objects that it ran on.
    pub gpus: Vec<String>,
    /// The worker pod that ran it.
    pub worker: String,
    /// Why these GPUs were chosen.
    pub why: String,
    /// Warm if the model was already in memory, otherwise Cold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// The time spent fetching and loading the model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_seconds: Option<f64>,
    /// When the GPUs were chosen.
    pub placed_at: Time,
    /// When it ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Time>,
    /// How it ended: Succeeded, or the reason for its failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why it failed, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Attempt {
    /// The most attempts that a status lists.
    pub const MAX_LISTED: usize = 10;
}

impl InferenceJob {
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::Pending, |s| s.phase)
    }

    pub fn attempts(&self) -> &[Attempt] {
        self.status.as_ref().map_or(&[], |s| &s.attempts)
    }

    /// The condition of a type from [`condition`](crate::condition).
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        let conditions = &self.status.as_ref()?.conditions;
        conditions.iter().find(|c| c.type_ == type_)
    }
}
