//! Workers' requests for disk space. [`warmset_wire::space`] has the protocol.

use std::ffi::CString;

use rustix::fs::AtFlags;
use warmset_wire::space::{REQUESTS_FOLDER, Space, requested_bytes};

use super::folder::Folder;

/// A worker has one request at a time, and a node has at most this many workers.
const MAX_REQUESTS: usize = 256;

/// The requests in one namespace's cache.
pub struct Requests {
    folder: Folder,
    /// Each file's name, and the bytes that it asks for.
    files: Vec<(CString, u64)>,
}

impl Requests {
    /// `None` if there are none.
    pub fn read(cache: &Folder) -> Option<Self> {
        let folder = cache.child(REQUESTS_FOLDER)?;
        let files = folder.names().take(MAX_REQUESTS).filter_map(|name| {
            let bytes = requested_bytes(name.to_str().ok()?)?;
            Some((name, bytes))
        });
        let files: Vec<_> = files.collect();
        (!files.is_empty()).then_some(Self { folder, files })
    }

    /// Tells the workers that the plugin has done what it can.
    pub fn acknowledge(self) {
        for (name, _) in &self.files {
            // A worker that has stopped waiting has removed its own.
            let _ = rustix::fs::unlinkat(self.folder.handle(), name, AtFlags::empty());
        }
    }
}

/// The total of the requests that eviction can satisfy, the smallest first. Nothing is evicted for a
/// download that would not fit anyway.
pub fn granted_bytes(requests: &[Requests], space: Space, evictable_bytes: u64) -> u64 {
    let files = requests.iter().flat_map(|requests| &requests.files);
    let mut sizes: Vec<_> = files.map(|&(_, bytes)| bytes).collect();
    sizes.sort_unstable();
    sizes.into_iter().fold(0, |granted_bytes, bytes| {
        let more_bytes = bytes.saturating_add(granted_bytes);
        if space.shortfall_bytes(more_bytes) <= evictable_bytes {
            more_bytes
        } else {
            granted_bytes
        }
    })
}
