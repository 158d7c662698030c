//! The part of a job's status that `results` and `why` both print.

use serde::Serialize;
use warmset_core::Requests;
use warmset_crds::condition::COMPLETE;
use warmset_crds::{InferenceJob, Phase};

use crate::terminal::prefixed;

/// The reason shown for a job that has no status yet.
pub const NO_STATUS: &str = "Submitted";

#[derive(Clone, Copy, Serialize)]
pub struct JobState<'a> {
    pub job: &'a str,
    pub namespace: &'a str,
    pub phase: Phase,
    pub reason: &'a str,
    pub message: &'a str,
    pub requests: Requests,
    #[serde(rename = "firstError", skip_serializing_if = "Option::is_none")]
    first_error: Option<&'a str>,
}

impl<'a> JobState<'a> {
    pub fn of(job: &'a InferenceJob) -> Self {
        let (status, complete) = (job.status.as_ref(), job.condition(COMPLETE));
        Self {
            job: job.metadata.name.as_deref().unwrap_or_default(),
            namespace: job.metadata.namespace.as_deref().unwrap_or_default(),
            phase: job.phase(),
            reason: complete.map_or(NO_STATUS, |it| &it.reason),
            message: complete.map_or("the operator has not reported yet", |it| &it.message),
            requests: status.map(|it| it.requests).unwrap_or_default(),
            first_error: status.and_then(|it| it.first_error.as_deref()),
        }
    }

    /// How many requests have failed, if any, and why the first one did.
    pub fn failures(&self) -> Option<String> {
        let Requests { total, failed, .. } = self.requests;
        let first = prefixed("; the first is ", self.first_error);
        (failed > 0).then(|| format!("{failed} of {total} requests failed{first}"))
    }
}
