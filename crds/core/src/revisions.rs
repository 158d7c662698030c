//! Which weights answer a job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_VERSION_BYTES;
use crate::text;

/// What each of a job's URIs resolved to when the job began: a hub commit, or a fingerprint of the
/// files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Revisions {
    /// The revision of the model.
    pub model: String,
    /// The revision of the model that is blended in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blend: Option<String>,
    /// The revision of the adapter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
}

/// Makes revisions safe to store, whoever wrote them.
pub(crate) fn bound<'a>(revisions: impl IntoIterator<Item = &'a mut String>) {
    for revision in revisions {
        *revision = text::one_line(revision, MAX_VERSION_BYTES);
    }
}
