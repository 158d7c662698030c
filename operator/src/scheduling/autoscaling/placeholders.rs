//! Keeps one placeholder for each worker's GPUs that the plan asks for, and deletes the rest.
//!
//! Placeholders that request the same are interchangeable. They share a prefix, and are numbered
//! from 0, so a repeated creation fails.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::RangeFrom;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use warmset_core::WorkerSize;
use warmset_placement::{DryRun, NewGpu};

use super::pools::{Placeholder, PoolState, Stage};
use crate::cache::derived::CachedJob;
use crate::executor::write::{Kind, Target, Write};
use crate::history::scale_ups::ScaleUps;
use crate::meta::{controlled_by, id};
use crate::pod::placeholder;
use crate::pod::pod_status::{self, State};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::write_queue::WriteQueue;
use crate::scheduling::startup::Startup;

/// How long a GPU must have been wanted before it is ordered, if one that exists may yet do. It
/// outlasts the ranges that a batch finishes before it gives way.
const SCALE_UP_DELAY: SignedDuration = SignedDuration::from_secs(30);
/// How long a placeholder stays once it is not wanted, in case the demand comes back.
const SCALE_DOWN_DELAY: SignedDuration = SignedDuration::from_secs(15);

/// How far one GPU's placeholder has got.
#[derive(Clone, Copy)]
pub enum Progress<'a> {
    Delayed,
    Creating,
    Refused(&'a str),
    Unbound,
    /// To this node, which is joining.
    Bound(&'a str),
}

/// The placeholders that request the same of one pool.
struct Group<'a> {
    /// Its name is their prefix.
    model: Pod,
    /// Those whose GPUs are on their way, and that no GPU of the plan has been matched with.
    unmatched: VecDeque<Placeholder<'a>>,
    numbers: RangeFrom<usize>,
}

pub struct Changes<'c, 'q, 'a> {
    view: View<'a>,
    startup: &'c Startup<'a>,
    pools: &'c [PoolState<'a>],
    writes: &'c mut WriteQueue<'q>,
    /// The prefix for each pool, runtime, size and number of GPUs, which spares building a pod for every GPU.
    prefixes: HashMap<(usize, Option<&'a str>, WorkerSize, usize), String>,
    groups: HashMap<String, Group<'a>>,
    /// By pool: how many of its GPUs are on their way.
    awaited: Vec<usize>,
    wanted: HashSet<&'a str>,
    dry_runs: Vec<usize>,
    memory: ScaleUps,
}

impl<'c, 'q, 'a> Changes<'c, 'q, 'a> {
    pub fn new(
        view: View<'a>,
        startup: &'c Startup<'a>,
        pools: &'c [PoolState<'a>],
        writes: &'c mut WriteQueue<'q>,
    ) -> Self {
        Self {
            view,
            startup,
            pools,
            writes,
            prefixes: HashMap::new(),
            groups: HashMap::new(),
            awaited: pools
                .iter()
                .map(|pool| awaited(pool).map(|it| it.gpus).sum())
                .collect(),
            wanted: HashSet::new(),
            dry_runs: Vec::new(),
            memory: ScaleUps {
                pools: pools.iter().map(|pool| pool.record.clone()).collect(),
                ..ScaleUps::default()
            },
        }
    }

    /// Matches the GPU with a placeholder, or creates one once that is due.
    pub fn provide(&mut self, gpu: &NewGpu, job: &'a CachedJob) -> Progress<'a> {
        let (view, pool) = (self.view, &self.pools[gpu.pool]);
        let group = self.group(gpu.pool, job);
        if let Some(Placeholder { pod, node, .. }) = group.unmatched.pop_front() {
            if !matches!(pod_status::state(pod), State::Ended(_)) {
                self.wanted.insert(id(&**pod).1);
            }
            return node.map_or(Progress::Unbound, Progress::Bound);
        }
        let (namespace, prefix) = id(&group.model);
        let name = loop {
            let name = format!("{prefix}{}", group.numbers.next().unwrap_or_default());
            if view.cache.placeholders.get((namespace, &name)).is_none() {
                break name;
            }
        };
        let mut pod = group.model.clone();
        pod.metadata.name = Some(name.clone());

        let since = first_time(view, &view.history.scale_ups.missing_since, &name);
        self.memory.missing_since.insert(name, since);
        // A pool's own GPUs may be out of reach for only a moment, as while a node's appear one by one.
        let is_due =
            (gpu.is_urgent && !pool.has_gpus) || view.clock.has_reached(since + SCALE_UP_DELAY);
        // Placeholders of another size may still be using up the pool's limit.
        let gpus = (pool.capacity.pool).gpus_taken_by(job.derived.profile.gpu_count());
        if !is_due || self.awaited[gpu.pool] + gpus > pool.capacity.spare_gpus {
            return Progress::Delayed;
        }
        self.awaited[gpu.pool] += gpus;
        let target = Target::new(Kind::Pod, id(&pod));
        if self.startup.limits(job).1.dry_run == DryRun::Accepted {
            self.writes.push(Write::CreatePod(pod.into()));
        } else if !view.expectations.blocks(&target, view.clock.now) {
            // No node is bought for a worker that the API server would refuse.
            self.dry_runs.push(gpu.job);
        }
        (view.expectations.refusal(&target)).map_or(Progress::Creating, Progress::Refused)
    }

    fn group(&mut self, pool: usize, job: &'a CachedJob) -> &mut Group<'a> {
        let (view, state, profile) = (self.view, &self.pools[pool], &job.derived.profile);
        let build = || {
            let worker = (self.startup).pod(job, self.startup.future_gpu(), String::new());
            let mut pod = placeholder::for_pool(
                view.template,
                state.capacity.pool,
                &worker,
                profile.gpu_count(),
            );
            // The pods go with the release, and `kubectl drain` evicts only pods with a controller.
            let settings = view.cache.config_maps.iter().next();
            pod.metadata.owner_references = settings.map(|it| controlled_by(&*it.object));
            pod
        };
        let prefix = (self.prefixes)
            .entry((
                pool,
                profile.runtime.as_deref(),
                profile.size,
                profile.gpu_count(),
            ))
            .or_insert_with(|| id(&build()).1.to_owned());
        self.groups.entry(prefix.clone()).or_insert_with(|| {
            let is_own = |it: &&Placeholder| id(&**it.pod).1.starts_with(&*prefix);
            // One that holds a GPU of no use stays, or the next would only be given that GPU.
            let arrived = (state.placeholders.iter()).filter(|it| it.stage == Stage::Arrived);
            (self.wanted).extend(arrived.filter(is_own).map(|it| id(&**it.pod).1));
            Group {
                model: build(),
                unmatched: awaited(state).filter(is_own).copied().collect(),
                numbers: 0..,
            }
        })
    }

    /// Returns what to remember, and the jobs that need a dry run.
    pub fn remove_the_rest(mut self, reservations: &Reservations) -> (ScaleUps, Vec<usize>) {
        let (view, cache) = (self.view, self.view.cache);
        let mut unwanted_now = HashSet::new();
        for pool in self.pools {
            let failed = (pool.placeholders.iter()).filter(|it| it.stage == Stage::Failed);
            // An autoscaler would answer these with a node that the pool may not have.
            let mut gpus = 0;
            let excess = awaited(pool).filter(|it| {
                gpus += it.gpus;
                gpus > pool.capacity.spare_gpus && it.node.is_none()
            });
            unwanted_now.extend(failed.chain(excess).map(|it| id(&**it.pod).1));
        }
        let pods = (cache.placeholders.iter().map(|cached| &cached.object))
            .filter(|pod| placeholder::pool_of(pod).is_some() && !pod_status::is_terminating(pod));
        let mut starting = None;
        for pod in pods {
            let name = id(&**pod).1;
            // Karpenter removes an empty node at once, so a placeholder stays until a worker's pod is there.
            let starting: &HashSet<_> = starting.get_or_insert_with(|| {
                let tasks = reservations.tasks();
                let unstarted = tasks.filter(|task| cache.pods.get(task.worker()).is_none());
                unstarted.map(|task| task.spec.node.clone()).collect()
            });
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
            if unwanted_now.contains(name) {
                self.writes.push(Write::DeletePod(pod.clone()));
            } else if !self.wanted.contains(name) && !node.is_some_and(|it| starting.contains(it)) {
                let since = first_time(view, &view.history.scale_ups.surplus_since, name);
                self.memory.surplus_since.insert(name.to_owned(), since);
                if view.clock.has_reached(since + SCALE_DOWN_DELAY) {
                    self.writes.push(Write::DeletePod(pod.clone()));
                }
            }
        }
        (self.memory, self.dry_runs)
    }
}

fn awaited<'p, 'a>(pool: &'p PoolState<'a>) -> impl Iterator<Item = &'p Placeholder<'a>> {
    (pool.placeholders.iter()).filter(|it| it.stage == Stage::Awaited)
}

fn first_time(view: View, times: &HashMap<String, Timestamp>, name: &str) -> Timestamp {
    times.get(name).copied().unwrap_or(view.clock.now)
}
