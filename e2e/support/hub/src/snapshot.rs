//! One commit of a repository, in the shape of the hub's tree API.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Serialize, Deserialize)]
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

impl Entry {
    /// With the fields that only the hub's own client insists on.
    pub fn to_json(&self) -> Value {
        let mut entry = json!(self);
        if let Some(large) = &self.lfs {
            entry["lfs"] =
                json!({"oid": large.oid, "size": self.size, "pointerSize": large.oid.len()});
        }
        entry
    }

    pub fn checksum(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }
}
