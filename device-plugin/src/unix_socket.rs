//! Listening on a path that an earlier run may have used.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use tokio::net::UnixListener;

pub fn listen(path: &Path, mode: u32) -> anyhow::Result<UnixListener> {
    // If an earlier socket cannot be removed, binding fails and says so.
    let _ = fs::remove_file(path);
    let listening = UnixListener::bind(path).and_then(|listener| {
        fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| listener)
    });
    listening.with_context(|| format!("cannot listen on {}", path.display()))
}
