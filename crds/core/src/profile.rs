//! The runtime, credentials, volumes and size of a worker's pod.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::WorkerSize;

/// The runtime, the credentials, the PVCs and the size that a job needs in its worker's pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// The `InferenceRuntime` whose image the pod runs. Default: the built-in engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// The Secret that holds the worker's credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// The service account that the pod runs as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// The PVCs that the pod mounts, sorted by name.
    #[serde(rename = "claims", default, skip_serializing_if = "Vec::is_empty")]
    pub pvcs: Vec<Mount>,
    /// The pod's CPU and memory. Default: the runtime's or the chart's.
    #[serde(default, skip_serializing_if = "WorkerSize::is_default")]
    pub size: WorkerSize,
    /// The number of GPUs that the worker holds, if it is more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    /// The PVC's name.
    pub name: String,
    /// Whether the PVC is mounted for writing, which only a job's output needs.
    pub writable: bool,
}

impl Profile {
    /// The profile of a job that names no runtime, Secret, service account, PVC or resources.
    pub const PLAIN: &Self = &Self {
        runtime: None,
        secret_name: None,
        service_account_name: None,
        pvcs: Vec::new(),
        size: WorkerSize::DEFAULT,
        gpus: None,
    };

    pub fn gpu_count(&self) -> usize {
        self.gpus.unwrap_or(1) as usize
    }

    pub fn is_plain(&self) -> bool {
        self == Self::PLAIN
    }

    /// Whether a worker with this profile can run a job that has `needs`. It may have more PVCs,
    /// since a job opens only the URIs that it names. Credentials must be equal, because a worker
    /// uses its own for every request.
    pub fn covers(&self, needs: &Self) -> bool {
        let is_mounted = |needed: &Mount| {
            (self.pvcs.iter())
                .any(|own| own.name == needed.name && (own.writable || !needed.writable))
        };
        self.runtime == needs.runtime
            && self.gpu_count() == needs.gpu_count()
            && self.secret_name == needs.secret_name
            && self.service_account_name == needs.service_account_name
            && needs.pvcs.iter().all(is_mounted)
            && self.size.covers(&needs.size)
    }

    pub fn mount(&mut self, pvc: &str, writable: bool) {
        match (self.pvcs).binary_search_by(|mount| mount.name.as_str().cmp(pvc)) {
            Ok(at) => self.pvcs[at].writable |= writable,
            Err(at) => {
                let name = pvc.to_owned();
                self.pvcs.insert(at, Mount { name, writable });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_may_have_more_pvcs_than_a_job_needs_but_no_other_credentials() {
        let with_pvc = |writable| {
            let mut profile = Profile::default();
            profile.mount("data", writable);
            profile
        };
        assert!(with_pvc(true).covers(Profile::PLAIN));
        assert!(with_pvc(true).covers(&with_pvc(false)));
        assert!(!with_pvc(false).covers(&with_pvc(true)));
        assert!(!Profile::PLAIN.covers(&with_pvc(false)));

        let changes: [fn(&mut Profile); 3] = [
            |profile| profile.secret_name = Some("keys".into()),
            |profile| profile.service_account_name = Some("cloud".into()),
            |profile| profile.runtime = Some("vllm".into()),
        ];
        for change in changes {
            let mut other = Profile::default();
            change(&mut other);
            assert!(!other.covers(Profile::PLAIN) && !Profile::PLAIN.covers(&other));
        }
    }
}
