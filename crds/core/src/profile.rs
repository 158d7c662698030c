//! What of a tenant's own a worker's pod is given.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the worker's pod is given of its namespace. Only jobs with equal profiles share a worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// The `InferenceRuntime` whose image it runs. With none, it has the built-in engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// The Secret that has its credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// The service account that it runs as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// The claims that it mounts, in order of name.
    #[serde(rename = "claims", default, skip_serializing_if = "Vec::is_empty")]
    pub pvcs: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    /// The claim's name.
    pub name: String,
    /// Only the output's claim is.
    pub writable: bool,
}

impl Profile {
    /// That of a job which names no runtime, no Secret, no service account and no claim.
    pub const PLAIN: &Self = &Self {
        runtime: None,
        secret_name: None,
        service_account_name: None,
        pvcs: Vec::new(),
    };

    pub fn is_plain(&self) -> bool {
        self == Self::PLAIN
    }

    pub fn mount(&mut self, claim: &str, writable: bool) {
        match (self.pvcs).binary_search_by(|mount| mount.name.as_str().cmp(claim)) {
            Ok(at) => self.pvcs[at].writable |= writable,
            Err(at) => {
                let name = claim.to_owned();
                self.pvcs.insert(at, Mount { name, writable });
            }
        }
    }
}
