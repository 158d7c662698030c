//! The GPUs that each worker holds.

use std::sync::Arc;

use warmset_crds::{Gpu, InferenceTask};

use super::table::Table;
use crate::meta::{Id, id};

#[derive(Default)]
pub struct Leases(Table<Vec<Arc<Gpu>>>);

impl Leases {
    pub fn replace(&mut self, old: Option<&Arc<Gpu>>, new: Option<&Arc<Gpu>>) {
        if let Some(gpu) = old
            && let Some(holder) = &gpu.spec.holder
        {
            let held = self.0.get_or_default(holder.worker());
            held.retain(|other| id(&**other) != id(&**gpu));
            if held.is_empty() {
                self.0.remove(holder.worker());
            }
        }
        if let Some(gpu) = new
            && let Some(holder) = &gpu.spec.holder
        {
            let held = self.0.get_or_default(holder.worker());
            let position = held.partition_point(|other| id(&**other) < id(&**gpu));
            held.insert(position, gpu.clone());
        }
    }

    pub fn held_by(&self, worker: Id) -> &[Arc<Gpu>] {
        self.0.get(worker).map_or(&[], Vec::as_slice)
    }

    /// A task that names no GPU runs on those that its worker holds, which may be none so far.
    pub fn gpus_of<'a>(&'a self, task: &'a InferenceTask) -> impl Iterator<Item = &'a str> + Clone {
        let held = match task.spec.gpus[..] {
            [] => self.held_by(task.worker()),
            _ => &[],
        };
        (task.spec.gpus.iter().map(String::as_str)).chain(held.iter().map(|gpu| id(&**gpu).1))
    }
}
