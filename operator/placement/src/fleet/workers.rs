//! A worker as one unit, however many GPUs it holds.

use std::borrow::Cow;

use super::{Fleet, Request};
use crate::plan::Warmth;
use crate::snapshot::{Job, Resources, Worker};

impl<'a> Fleet<'a> {
    /// The GPU that stands for the worker of this one.
    pub fn first_member(&self, gpu: usize) -> usize {
        self.slots[gpu].members.first().copied().unwrap_or(gpu)
    }

    /// All the GPUs of this one's worker.
    pub fn members(&self, gpu: usize) -> impl Iterator<Item = usize> {
        let members = &self.slots[gpu].members;
        (members.iter().copied()).chain(members.is_empty().then_some(gpu))
    }

    /// The GPU by which a policy judges a set: the first that has a worker, if any has.
    pub fn representative(&self, gpus: &[usize]) -> usize {
        let has_worker = |&gpu: &usize| !matches!(self.slots[gpu].worker, Worker::None);
        gpus.iter().copied().find(has_worker).unwrap_or(gpus[0])
    }

    /// One of `gpus` for each of their workers.
    pub fn workers_on(&self, gpus: &[usize]) -> impl Iterator<Item = usize> {
        let firsts = gpus.iter().map(|&gpu| self.first_member(gpu));
        (firsts.clone().enumerate())
            .filter(move |&(position, first)| firsts.clone().take(position).all(|it| it != first))
            .map(|(position, _)| gpus[position])
    }

    /// What replacing the workers of these GPUs would free of their node.
    pub fn size_of_workers(&self, gpus: &[usize]) -> Resources {
        let sizes = self.workers_on(gpus).map(|gpu| self.slots[gpu].worker_size);
        sizes.fold(Resources::default(), Resources::plus)
    }

    /// A worker is kept only if it holds exactly these GPUs.
    pub fn warmth(&self, job: &Job, gpus: &[usize]) -> Warmth {
        let slot = &self.slots[self.representative(gpus)];
        match slot.warmth(job) {
            warmth if warmth.keeps_worker() && gpus.len() > 1 && *slot.members != *gpus => {
                Warmth::OtherProfile
            }
            warmth => warmth,
        }
    }

    pub fn assign(&mut self, job: &'a Job<'a>, gpus: &[usize]) -> Warmth {
        let (warmth, model_bytes) = (self.warmth(job, gpus), self.learner.weight_bytes(job));
        if !warmth.keeps_worker() {
            self.replace_workers(job, gpus);
        }
        for &gpu in gpus {
            self.uncount_worker(gpu);
            let (slot, share) = (
                &mut self.slots[gpu],
                self.shares.entry(job.namespace).or_default(),
            );
            if slot.tasks == 0 || slot.namespace() != Some(job.namespace) {
                share.busy.push(gpu);
            }
            (share.served, share.workers) = (share.served + 1, share.workers + 1);
            slot.assign(job, warmth, model_bytes / gpus.len() as u64);
        }
        self.bookings.push((job, gpus[0]));
        warmth
    }

    /// Keeps the GPUs from every later job of this cycle, with the CPU and memory that the job lacks.
    pub fn reserve(&mut self, request: Request<'a>, gpus: &[usize], neighbours: &[usize]) {
        let (job, first) = (request.job, &self.slots[gpus[0]]);
        let growth = job.requests.minus(self.size_of_workers(gpus));
        self.set_free(first.gpu.node, first.node_free().minus(growth));
        self.keep(job.namespace, gpus.len());
        let is_overtaken = request.workers == 0;
        for &gpu in gpus.iter().chain(neighbours) {
            let slot = &mut self.slots[gpu];
            slot.is_reserved = true;
            slot.add_waiter(Request {
                is_overtaken,
                ..request
            });
        }
    }

    /// Keeps all the GPUs of this one's worker from every later job of this cycle.
    pub fn close_worker(&mut self, gpu: usize) {
        for member in self.members(gpu).collect::<Vec<_>>() {
            self.slots[member].close();
        }
    }

    /// A worker that loses one of its GPUs stops, and its others come free only once it has gone.
    fn replace_workers(&mut self, job: &Job, gpus: &[usize]) {
        let first = &self.slots[gpus[0]];
        let (node, free, freed) = (
            first.gpu.node,
            first.node_free(),
            self.size_of_workers(gpus),
        );
        // A worker that shrinks frees nothing until it has been replaced.
        let growth = job.requests.minus(freed);
        let mut has_changed = growth != Resources::default() || gpus.len() > 1;
        for &gpu in gpus {
            for &other in std::mem::take(&mut self.slots[gpu].members).iter() {
                if !gpus.contains(&other) {
                    self.uncount_worker(other);
                    self.slots[other].lose_worker();
                    has_changed = true;
                }
            }
            self.slots[gpu].worker_size = freed.plus(growth);
            if gpus.len() > 1 {
                self.slots[gpu].members = Cow::Owned(gpus.to_vec());
            }
        }
        if has_changed {
            self.set_free(node, free.minus(growth));
        }
    }

    fn uncount_worker(&mut self, gpu: usize) {
        if let Some(share) = (self.slots[gpu].namespace()).and_then(|it| self.shares.get_mut(it)) {
            share.workers -= 1;
        }
    }
}
