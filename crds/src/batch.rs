//! The parts of a job that only one with an input file has.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use warmset_core::{Failure, IfExists, Pinned, Range};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Output {
    /// `pvc://claim/path` or `s3://bucket/key`. It gets one line for each request, in input order,
    /// and appears whole or not at all.
    pub uri: String,
    /// If there is a file there already: Fail, before any work is done, or Replace it at the end.
    /// Default: Fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub if_exists: Option<IfExists>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    /// The job's output.uri if it succeeded. If it failed, a file beside that with the answers so
    /// far and an error line for each other request.
    pub uri: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BatchProgress {
    /// The share of the requests that have their output line, rounded down.
    pub percent: u32,
    /// How many workers have a range of the job.
    pub workers: u32,
    /// The sum of their measured speeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests_per_second: Option<f64>,
    /// When the last request should be answered, at that speed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_finish: Option<Time>,
}

/// What the tasks that have ended did. Those that have not are their own record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BatchRecord {
    /// What the first task found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned: Option<Pinned>,
    /// The requests whose output lines are committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub done: Vec<Range>,
    /// How many of those are error lines.
    #[serde(default)]
    pub failed: u64,
    /// The earliest unfinished ranges that have cost retries.
    #[serde(rename = "setbacks", default, skip_serializing_if = "Vec::is_empty")]
    pub range_retries: Vec<RangeRetries>,
    /// The retries that preparing has cost or, after that, publishing.
    #[serde(default)]
    pub retries: u32,
    /// How often tasks have failed since one last succeeded.
    #[serde(default)]
    pub failures_in_a_row: u32,
    /// The job takes no further GPU before this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Time>,
    /// The highest number that a task has had.
    #[serde(default)]
    pub last_task: u32,
    /// The numbers of the tasks that are counted here, and have yet to be deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counted: Vec<u32>,
    /// Why the job will fail, once it has published what was done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RangeRetries {
    /// What a task that failed left undone.
    pub range: Range,
    /// How many retries it has cost.
    pub retries: u32,
}

impl BatchRecord {
    pub(crate) const EMPTY: &Self = &Self {
        pinned: None,
        done: Vec::new(),
        failed: 0,
        range_retries: Vec::new(),
        retries: 0,
        failures_in_a_row: 0,
        not_before: None,
        last_task: 0,
        counted: Vec::new(),
        stopped: None,
    };

    pub const MAX_DONE: usize = 48;
    pub const MAX_RANGE_RETRIES: usize = 12;
    pub const MAX_COUNTED: usize = 96;
}
