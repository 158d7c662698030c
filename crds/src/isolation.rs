//! The record of the search for a request that crashes its worker.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use warmset_core::{Range, Reason};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Isolation {
    /// The earliest unanswered requests that a worker was running when it crashed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<Suspect>,
    /// The number of requests that have been rejected since one was last answered.
    #[serde(default)]
    pub rejected_in_a_row: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Suspect {
    /// The requests, which are run again in smaller groups.
    pub range: Range,
    /// For a single request, the number of times that it has crashed a worker while running alone.
    #[serde(default)]
    pub crashes: u32,
    /// True if the request hung a worker while running alone. It then waits until another request
    /// has been answered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deferred: bool,
    /// The reason for the worker's last failure.
    pub reason: Reason,
}

impl Isolation {
    pub const MAX_SUSPECTS: usize = 12;
}
