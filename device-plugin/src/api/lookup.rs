//! Reads that must go to the API server itself, because a watch may be behind.

use warmset_crds::Gpu;

pub trait Leases: Send + Sync + 'static {
    /// The node's `Gpu` objects, which name their current holders.
    fn current_gpus(&self) -> impl Future<Output = anyhow::Result<Vec<Gpu>>> + Send;
}

pub trait Namespaces: Send + Sync + 'static {
    /// The UID of the namespace with this name, or `None` if there is no such namespace.
    fn uid(&self, name: &str) -> impl Future<Output = anyhow::Result<Option<String>>> + Send;
}

pub trait Claims: Send + Sync + 'static {
    /// Whether the `ResourceClaim` has only admin access to its GPUs, and so reserves none of them.
    fn has_admin_access(
        &self,
        namespace: &str,
        name: &str,
    ) -> impl Future<Output = anyhow::Result<bool>> + Send;
}
