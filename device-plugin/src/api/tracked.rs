//! An object that the plugin both watches and writes.

use std::sync::Arc;

use kube::{Resource, ResourceExt};

/// The newest version of an object, whether a watch or the reply to a write brought it first.
///
/// Resource versions are opaque. But every write is conditional, so a successful write proves that its
/// base version is old. Those base versions are the only old ones that the watch can still deliver.
pub struct Tracked<K> {
    newest: Arc<K>,
    superseded: Vec<Option<String>>,
}

impl<K: Resource> Tracked<K> {
    pub fn new(object: Arc<K>) -> Self {
        Self {
            newest: object,
            superseded: Vec::new(),
        }
    }

    pub fn get(&self) -> &Arc<K> {
        &self.newest
    }

    pub fn watched(&mut self, object: Arc<K>) {
        if !self.superseded.contains(&object.resource_version()) {
            *self = Self::new(object);
        }
    }

    /// Records that a write against `base` has produced `stored`.
    pub fn written(&mut self, base: &K, stored: Arc<K>) {
        // Otherwise the watch was quicker than the reply, and is at `stored` or past it.
        if self.newest.resource_version() == base.resource_version() {
            self.superseded.push(base.resource_version());
            self.newest = stored;
        }
    }
}

#[cfg(test)]
mod tests {
    use warmset_crds::Gpu;

    use super::*;

    fn version(name: &str) -> Arc<Gpu> {
        let mut gpu = Gpu::in_slot("node", 0);
        gpu.metadata.resource_version = Some(name.to_owned());
        Arc::new(gpu)
    }

    #[test]
    fn a_slow_watch_does_not_undo_writes() {
        let mut tracked = Tracked::new(version("a"));
        tracked.written(&version("a"), version("b"));
        tracked.written(&version("b"), version("c"));
        for (watched, newest) in [("a", "c"), ("b", "c"), ("c", "c"), ("d", "d")] {
            tracked.watched(version(watched));
            assert_eq!(tracked.get(), &version(newest));
        }
    }

    #[test]
    fn a_slow_reply_does_not_undo_the_watch() {
        let mut tracked = Tracked::new(version("a"));
        tracked.watched(version("c"));
        tracked.written(&version("a"), version("b"));
        assert_eq!(tracked.get(), &version("c"));
    }
}
