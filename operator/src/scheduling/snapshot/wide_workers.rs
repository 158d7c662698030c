//! Joins the GPUs of each worker that has several, once they have been described one by one.

use std::collections::HashMap;

use warmset_placement::{Gpu, Worker};

use crate::meta::Id;

/// By worker: how many GPUs it needs, and those on which it is the worker that the next task would find.
#[derive(Default)]
pub struct WideWorkers<'a>(HashMap<Id<'a>, (usize, Vec<usize>)>);

impl<'a> WideWorkers<'a> {
    /// Returns whether the GPU is the first of its worker's.
    pub fn add(&mut self, worker: Id<'a>, gpu_count: usize, gpu: usize) -> bool {
        let (_, members) = self.0.entry(worker).or_insert((gpu_count, Vec::new()));
        members.push(gpu);
        members.len() == 1
    }

    /// A worker that has lost one of its GPUs, or is about to, takes no task on the others.
    pub fn join(self, gpus: &mut [Gpu]) {
        for (gpu_count, members) in self.0.into_values() {
            let is_whole = members.len() == gpu_count
                && (members.iter()).all(|&gpu| gpus[gpu].worker != Worker::Unavailable);
            for &gpu in &members {
                gpus[gpu].members.clone_from(&members);
                if !is_whole {
                    gpus[gpu].worker = Worker::Unavailable;
                }
            }
        }
    }
}
