//! One commit of a repository, in the shape of the hub's tree API.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub commit: String,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "type")]
    pub kind: String,
    pub path: String,
    pub size: u64,
    /// The git blob id: for a large file, that of its pointer.
    pub oid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs: Option<LargeFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LargeFile {
    /// The SHA-256 of the contents.
    pub oid: String,
}
