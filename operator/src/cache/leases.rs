//! The GPUs that each worker holds.

use std::sync::Arc;

use warmset_crds::{Allocation, Gpu, Holder};

use super::table::Table;
use crate::meta::{Id, id};

#[derive(Default)]
pub struct Leases {
    leased: Index,
    /// In shared allocation kubelet gives a worker its GPUs before the leases, and takes them back
    /// first. So either counts.
    chosen: Index,
}

#[derive(Default)]
struct Index(Table<Vec<Arc<Gpu>>>);

impl Leases {
    pub fn replace(&mut self, old: Option<&Arc<Gpu>>, new: Option<&Arc<Gpu>>) {
        self.leased
            .replace(old, new, |gpu| [gpu.spec.holder.as_ref(), None]);
        self.chosen.replace(old, new, |gpu| {
            let holder = gpu.spec.holder.as_ref();
            let pod = gpu.allocated_to().filter(|&pod| Some(pod) != holder);
            [holder, pod].map(|it| it.filter(|_| gpu.allocation() == Allocation::Shared))
        });
    }

    pub fn held_by(&self, worker: Id) -> &[Arc<Gpu>] {
        self.leased.get(worker)
    }

    /// The GPUs that kubelet has chosen for a pod, in shared allocation. They show one by one.
    pub fn chosen_for(&self, pod: Id) -> &[Arc<Gpu>] {
        self.chosen.get(pod)
    }
}

impl Index {
    fn replace(
        &mut self,
        old: Option<&Arc<Gpu>>,
        new: Option<&Arc<Gpu>>,
        pods_of: fn(&Gpu) -> [Option<&Holder>; 2],
    ) {
        if let Some(gpu) = old {
            for pod in pods_of(gpu).into_iter().flatten() {
                let held = self.0.get_or_default(pod.worker());
                held.retain(|other| id(&**other) != id(&**gpu));
                if held.is_empty() {
                    self.0.remove(pod.worker());
                }
            }
        }
        if let Some(gpu) = new {
            for pod in pods_of(gpu).into_iter().flatten() {
                let held = self.0.get_or_default(pod.worker());
                let position = held.partition_point(|other| id(&**other) < id(&**gpu));
                held.insert(position, gpu.clone());
            }
        }
    }

    fn get(&self, pod: Id) -> &[Arc<Gpu>] {
        self.0.get(pod).map_or(&[], Vec::as_slice)
    }
}
