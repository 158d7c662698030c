//! The GPUs that no job is using, and which of them a waiting pod should get.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use warmset_core::Tier;
use warmset_crds::{Allocation, Gpu, Holder, Withheld};
use warmset_placement::Resources;

use super::needs::Needs;
use crate::cache::waiting_pods::Selection;
use crate::executor::write::{Kind, Target};
use crate::history::holds::Hold;
use crate::meta::{Id, id};
use crate::pod::{pod_status, requests};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::worker::occupant::{self, Occupant};
use crate::reconcile::worker::{health, size};

/// A batch's next task may wait for a write of the job's status.
const BETWEEN_TASKS: SignedDuration = SignedDuration::from_secs(3);

/// What it costs to give a GPU away, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    Free,
    /// Its worker is stopping anyway.
    Stopping,
    Idle {
        has_model: bool,
        last_job: Timestamp,
    },
}

struct SpareGpu<'a> {
    gpu: &'a Gpu,
    loss: Loss,
    worker: Option<&'a Holder>,
    /// What removing its worker frees, which is the same for each of that worker's GPUs. A worker
    /// that is stopping is not counted to begin with.
    frees: Resources,
}

impl SpareGpu<'_> {
    fn is_idle(&self) -> bool {
        matches!(self.loss, Loss::Idle { .. })
    }

    fn is_in(&self, selection: &Selection) -> bool {
        let uuid = self.gpu.status.as_ref().and_then(|it| it.uuid.as_ref());
        match selection {
            Selection::Uuids(uuids) => uuid.is_some_and(|uuid| uuids.contains(uuid)),
            Selection::Unknown | Selection::Any => true,
        }
    }
}

pub struct SpareNode<'a> {
    pub node: &'a Node,
    /// The cheapest first.
    gpus: Vec<SpareGpu<'a>>,
    /// How many GPUs it offers, spare or not.
    offered: usize,
    /// What its pods request, those that have a hold on it included.
    taken: Resources,
    /// The workers that `taken` includes.
    counted: HashSet<Id<'a>>,
}

/// The GPUs that a pod would get on one node.
pub struct Choice {
    /// Indices into the node's spare GPUs.
    gpus: Vec<usize>,
    is_guess: bool,
    pub cost: Cost,
}

/// How many workers are removed, and then the most valuable of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(usize, Loss);

/// The ready nodes that have a worker to give up.
pub fn nodes<'a>(view: View<'a>, reservations: &Reservations<'a>) -> Vec<SpareNode<'a>> {
    let cache = view.cache;
    let mut nodes = BTreeMap::new();
    for gpu in cache.gpus.iter().map(|cached| &*cached.object) {
        let node = cache.nodes.get(("", &gpu.spec.node));
        let is_shared = gpu.allocation() != Allocation::Exclusive;
        let Some(node) = node.filter(|node| is_shared && health::is_ready(node)) else {
            continue;
        };
        let node = nodes.entry(&gpu.spec.node).or_insert_with(|| SpareNode {
            node,
            gpus: Vec::new(),
            offered: 0,
            taken: cache.capacity.taken(&gpu.spec.node),
            counted: HashSet::new(),
        });
        node.add(view, reservations, gpu);
    }
    for hold in view.history.holds.iter().filter(|it| it.is_waiting(cache)) {
        if let Some(node) = nodes.get_mut(&hold.node) {
            node.taken = node.taken.plus(hold.pod.takes);
        }
    }
    let mut nodes: Vec<_> = nodes.into_values().filter(SpareNode::has_workers).collect();
    for node in &mut nodes {
        (node.gpus).sort_by_key(|gpu| (gpu.loss, gpu.worker.map(Holder::worker)));
    }
    nodes
}

impl<'a> SpareNode<'a> {
    fn add(&mut self, view: View<'a>, reservations: &Reservations<'a>, gpu: &'a Gpu) {
        let name = id(gpu).1;
        let is_offered = gpu.withheld() != Some(Withheld::NotAllocatable);
        self.offered += usize::from(is_offered);
        let occupant = occupant::of(view, gpu);
        let worker = match occupant {
            Occupant::Worker(worker) => Some(worker),
            _ => gpu.spec.holder.as_ref(),
        };
        let is_busy = reservations.has_job_on(name)
            || worker.is_some_and(|worker| reservations.has_job_for(worker.worker()));
        let loss = match worker {
            _ if is_busy || occupant == Occupant::OtherPod => None,
            Some(worker) => loss_of_worker(view, gpu, worker),
            // kube-scheduler preempts a placeholder by itself.
            None => Some(Loss::Free),
        };
        let stays = match loss {
            Some(Loss::Free | Loss::Stopping) => false,
            _ => is_busy || (worker.is_some() && !reservations.is_held(name)),
        };
        let frees = if stays {
            (worker.and_then(|worker| view.cache.capacity.worker(worker.worker())))
                .unwrap_or_else(|| size::on_gpu(view, gpu, reservations.on(name)))
        } else {
            Resources::default()
        };
        let next = reservations.on(name).last().map(|it| it.task.worker());
        let owner = worker.map(Holder::worker).or(next);
        if stays && owner.is_none_or(|owner| self.counted.insert(owner)) {
            self.taken = self.taken.plus(frees);
        }
        if let Some(loss) = loss.filter(|_| is_offered && !reservations.is_held(name)) {
            self.gpus.push(SpareGpu {
                gpu,
                loss,
                worker,
                frees,
            });
        }
    }

    pub fn has_workers(&self) -> bool {
        self.gpus.iter().any(|gpu| gpu.worker.is_some())
    }

    /// `None` if the pod would not fit here, or if no worker is what keeps it away. `is_repeat` says
    /// that an earlier hold did not help it.
    pub fn choose(&self, needs: &Needs, is_repeat: bool) -> Option<Choice> {
        if self.gpus[0].gpu.allocation() != needs.allocation || !needs.admits(self.node) {
            return None;
        }
        let mut rest: Vec<_> = (0..self.gpus.len()).collect();
        let cheapest = self.pick(needs, &mut rest.clone())?;
        // A worker gives up all its GPUs at once, and may so spare the cheaper workers.
        rest.sort_by_cached_key(|&index| {
            let gpu = &self.gpus[index];
            let is_chosen = |&other: &usize| self.gpus[other].worker == gpu.worker;
            let width = self.gpus.iter().filter(|it| it.worker == gpu.worker);
            let gain = cheapest.iter().any(is_chosen).then(|| width.count());
            gpu.is_idle().then_some(Reverse(gain))
        });
        let mut chosen = self.pick(needs, &mut rest)?;
        rest.sort_unstable();
        let has_worker = |&gpu: &usize| self.gpus[gpu].worker.is_some();
        let mut workers = rest.into_iter().filter(has_worker);
        while !self.has_room(needs, &chosen) {
            chosen.push(workers.find(|&gpu| self.gpus[gpu].is_idle())?);
        }
        // Any GPU may be the one that the selectors want. If it were free, the pod would have it.
        let is_unknown = needs.has_unknown_selection();
        if is_unknown && is_repeat {
            chosen.extend(workers);
        } else if is_unknown && !chosen.iter().any(has_worker) {
            chosen.extend(workers.next());
        }
        let loss = chosen.iter().map(|&gpu| self.gpus[gpu].loss).max()?;
        let removed = self.workers(&chosen).filter(|gpu| gpu.is_idle());
        let cost = Cost(removed.count(), loss);
        (loss != Loss::Free).then_some(Choice {
            gpus: chosen,
            is_guess: is_unknown && !is_repeat,
            cost,
        })
    }

    /// Takes the first of the `candidates` that meet the pod's requests.
    fn pick(&self, needs: &Needs, candidates: &mut Vec<usize>) -> Option<Vec<usize>> {
        let mut chosen = Vec::new();
        for request in &needs.requests {
            let count = request.count.unwrap_or(match &request.selection {
                Selection::Uuids(uuids) => uuids.len(),
                Selection::Unknown | Selection::Any => self.offered,
            });
            let before = chosen.len();
            let suitable =
                candidates.extract_if(.., |gpu| self.gpus[*gpu].is_in(&request.selection));
            chosen.extend(suitable.take(count));
            if chosen.len() - before < count {
                return None;
            }
        }
        Some(chosen)
    }

    /// One GPU for each of the workers that have these.
    fn workers(&self, gpus: &[usize]) -> impl Iterator<Item = &SpareGpu<'a>> {
        let mut seen = HashSet::new();
        let gpus = gpus.iter().map(|&gpu| &self.gpus[gpu]);
        gpus.filter(move |gpu| gpu.worker.is_some_and(|worker| seen.insert(worker)))
    }

    fn taken_without(&self, gpus: &[usize]) -> Resources {
        let freed = self.workers(gpus).map(|gpu| gpu.frees);
        freed.fold(self.taken, Resources::minus)
    }

    fn has_room(&self, needs: &Needs, gpus: &[usize]) -> bool {
        let free = requests::allocatable(self.node).minus(self.taken_without(gpus));
        needs.pod.takes.fits_in(free)
    }

    pub fn take(&mut self, needs: &Needs, choice: &Choice, now: Timestamp) -> Hold {
        self.taken = self.taken_without(&choice.gpus).plus(needs.pod.takes);
        let gpus = choice.gpus.iter().map(|&gpu| &self.gpus[gpu]);
        let hold = Hold {
            pod: needs.pod.clone(),
            node: id(self.node).1.to_owned(),
            gpus: gpus.map(|it| id(it.gpu).1.to_owned()).collect(),
            workers: (self
                .workers(&choice.gpus)
                .filter_map(|it| it.worker.cloned()))
            .collect(),
            is_guess: choice.is_guess,
            since: now,
            over_since: None,
        };
        (self.gpus).retain(|it| !hold.gpus.iter().any(|name| name == id(it.gpu).1));
        for gpu in &mut self.gpus {
            if gpu.worker.is_some_and(|it| hold.workers.contains(it)) {
                (gpu.loss, gpu.frees) = (Loss::Stopping, Resources::default());
            }
        }
        self.gpus.sort_by_key(|gpu| gpu.loss);
        hold
    }
}

/// What is lost with a worker that has no job's task, or `None` if it is about to get one.
fn loss_of_worker(view: View, gpu: &Gpu, worker: &Holder) -> Option<Loss> {
    let is_deleted = (view.expectations).is_deleting_pod(&Target::new(Kind::Pod, worker.worker()));
    let pod = view.cache.pods.get(worker.worker());
    if is_deleted || pod.is_none_or(|pod| pod_status::is_terminating(pod)) {
        return Some(Loss::Stopping);
    }
    let ends = view.history.last_ends(worker.worker());
    let mut models = gpu.status.iter().flat_map(|status| &status.resident_models);
    (view.clock.has_reached(ends.batch + BETWEEN_TASKS)).then(|| Loss::Idle {
        has_model: models.any(|model| model.tier != Tier::Disk),
        last_job: ends.job,
    })
}
