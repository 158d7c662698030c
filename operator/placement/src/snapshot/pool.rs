//! A group of like nodes that the cluster's autoscaler can add to.

use std::collections::BTreeMap;

use warmset_core::Toleration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub name: String,
    /// The labels that its nodes have. There is at least one.
    pub node_selector: BTreeMap<String, String>,
    /// What a pod needs to run on its nodes.
    pub tolerations: Vec<Toleration>,
    /// The memory of each of its GPUs.
    pub gpu_bytes: u64,
    /// At least 1.
    pub gpus_per_node: usize,
    /// The most GPUs that Warmset grows it to. It is at least `gpus_per_node`.
    pub max_gpus: usize,
}

impl Pool {
    /// How much of its limit a worker with so many GPUs takes, counting those that such workers leave
    /// over on a node.
    pub fn gpus_taken_by(&self, gpus: usize) -> usize {
        (self.gpus_per_node).div_ceil((self.gpus_per_node / gpus).max(1))
    }

    /// Whether a node with these labels is one of its own.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        (self.node_selector.iter()).all(|(key, value)| labels.get(key) == Some(value))
    }
}

/// A pool, as its nodes show it now.
#[derive(Clone, Copy, Debug)]
pub struct PoolCapacity<'a> {
    pub pool: &'a Pool,
    /// What a model can use of one of its GPUs.
    pub usable_bytes: u64,
    /// How many more GPUs it may gain, those of the nodes that are joining included.
    pub spare_gpus: usize,
}
