//! What an admin allows each namespace.

use std::collections::BTreeMap;

use warmset_core::Priority;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Teams {
    /// For the namespaces that are not listed.
    pub default: Limits,
    pub namespaces: BTreeMap<String, Limits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// A job that asks for more runs at this.
    pub max_priority: Priority,
    /// The most GPUs that have its tasks at once. Idle workers past this many are removed.
    pub max_gpus: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_priority: Priority::Critical,
            max_gpus: None,
        }
    }
}

impl Teams {
    pub fn of(&self, namespace: &str) -> Limits {
        (self.namespaces.get(namespace).copied()).unwrap_or(self.default)
    }
}
