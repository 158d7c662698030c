//! The folder on the node in which a runtime's servers keep the kernels that they compile.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use warmset_core::{Placeholder, Runtime};
use warmset_hub::CacheLock;
use warmset_wire::cache::COMPILED_FOLDER;

/// The folder, and a lock that keeps the device plugin from removing it. Compiled code depends on
/// the image's libraries, so each image has a folder of its own.
pub fn open(cache_dir: &Path, runtime: &Runtime) -> Option<(PathBuf, CacheLock)> {
    if !runtime.takes(Placeholder::CompileCache) {
        return None;
    }
    let digest = hex::encode(Sha256::digest(&runtime.image));
    let folder = cache_dir.join(COMPILED_FOLDER).join(digest);
    let lock = CacheLock::acquire(&folder).inspect_err(|error| {
        let folder = folder.display();
        tracing::warn!("the server runs without a compile cache: cannot open {folder}: {error}");
    });
    Some((folder, lock.ok()?))
}
