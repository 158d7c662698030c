//! Chooses the back end for a URI's scheme.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use warmset_core::{PVC_MOUNT_DIR, Scheme, StorageUri};

use crate::backend::Backend;
use crate::bucket::Bucket;
use crate::disk::Disk;
use crate::error::Result;
use crate::{Access, CancelToken, Location, StorageError, s3};

/// Finds the files that URIs name.
pub struct Storage {
    pvc_mounts: PathBuf,
    may_use_machine_role: bool,
    /// A bucket keeps its connections and its credentials between uses.
    buckets: Mutex<HashMap<String, Arc<Bucket>>>,
}

impl Storage {
    /// For a worker pod. It may use its node's cloud role only if an admin allows that.
    pub fn from_env() -> Self {
        Self::new(env::var_os("WARMSET_ALLOW_NODE_ROLE").is_some_and(|value| value == "true"))
    }

    /// For a command, which may use the role of its user's machine.
    pub fn standalone() -> Self {
        Self::new(true)
    }

    fn new(may_use_machine_role: bool) -> Self {
        let pvc_mounts = env::var_os("WARMSET_PVC_MOUNT_DIR").unwrap_or(PVC_MOUNT_DIR.into());
        Self {
            pvc_mounts: pvc_mounts.into(),
            may_use_machine_role,
            buckets: Mutex::default(),
        }
    }

    /// Everything done to the location, and to those made from it, checks `cancel` at each
    /// block, and while it waits for a server.
    pub fn locate(&self, uri: &StorageUri, cancel: &CancelToken) -> Result<Location, StorageError> {
        let backend = match uri.scheme() {
            Scheme::Pvc => Disk::of_pvc(&self.pvc_mounts.join(uri.store())),
            Scheme::S3 => self.bucket(uri, s3::connect),
        };
        let backend = backend.map_err(|fault| fault.at(Access::Use, uri))?;
        Ok(Location::new(backend, uri.path().as_ref(), uri, cancel))
    }

    fn bucket(&self, uri: &StorageUri, connect: Connect) -> Result<Arc<dyn Backend>> {
        let name = format!("{:?}/{}", uri.scheme(), uri.store());
        let mut buckets = self.buckets.lock().unwrap_or_else(PoisonError::into_inner);
        if !buckets.contains_key(&name) {
            let bucket = connect(uri.store(), self.may_use_machine_role)?;
            buckets.insert(name.clone(), Arc::new(bucket));
        }
        Ok(buckets[&name].clone())
    }
}

type Connect = fn(name: &str, may_use_machine_role: bool) -> Result<Bucket>;
