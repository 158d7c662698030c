//! What an admin allows each namespace, and what each has.

use std::collections::BTreeMap;

use foldhash::HashMap;
use warmset_core::Priority;

use crate::Snapshot;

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

/// What one namespace has of the fleet.
#[derive(Default)]
pub(crate) struct Share {
    /// The GPUs that have its tasks.
    pub busy: Vec<usize>,
    /// What counts against it in the queue. A prefetch is no job's, so it does not.
    pub served: usize,
    /// The GPUs that have its worker or are about to, idle or not.
    pub workers: usize,
    /// Whether a job that waits at its limit has reserved the busy ones.
    pub is_reserved: bool,
    /// Whether room for one more GPU is kept for an overdue job. The first such job decides.
    pub keeps_room: Option<bool>,
}

impl Share {
    pub fn of_all<'a>(snapshot: &Snapshot<'a>) -> HashMap<&'a str, Self> {
        let mut shares: HashMap<&str, Self> = HashMap::default();
        for (index, gpu) in snapshot.gpus.iter().enumerate() {
            if let Some((namespace, _)) = gpu.worker.tenant() {
                shares.entry(namespace).or_default().workers += 1;
            }
            // While a GPU changes hands it counts for both.
            for task in &gpu.tasks {
                let share = shares.entry(task.namespace).or_default();
                if share.busy.last() != Some(&index) {
                    share.busy.push(index);
                    share.served += usize::from(task.size > 0);
                }
            }
        }
        shares
    }
}
