//! Turns a plan's decisions into tasks, and keeps count of what it has given each GPU.

use std::collections::HashMap;
use std::ops::Range;

use warmset_core::Step;
use warmset_crds::{Gpu, Holder};
use warmset_placement::{Assignment, Job, Obstacle, Plan, Prefetch, Scope, Tally, Why};

use super::mounts::Mounts;
use super::startup::Startup;
use super::task::{self, Seat};
use super::{Applicant, runtimes, standing};
use crate::cache::derived::CachedJob;
use crate::executor::write::Write;
use crate::meta::{id, uid};
use crate::pod::{check_pod, worker_pod};
use crate::reconcile::job::{priority, status};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::worker::idle;
use crate::reconcile::write_queue::WriteQueue;

/// Each search looks at every GPU, so only the first jobs in line get one.
const MAX_SEARCHES: usize = 8;

pub struct Placer<'a> {
    pub view: View<'a>,
    pub reservations: &'a Reservations<'a>,
    pub mounts: Mounts<'a>,
    pub startup: Startup<'a>,
    /// In the snapshot's order, which is that of their names.
    gpus: Vec<&'a Gpu>,
    /// The worker of each GPU that this plan has given a job, or `None` if no task came of it.
    workers: HashMap<usize, Option<String>>,
    pub last_in_turn: Option<&'a str>,
    searches: Range<usize>,
}

impl<'a> Placer<'a> {
    pub fn new(view: View<'a>, reservations: &'a Reservations<'a>) -> Self {
        Self {
            view,
            reservations,
            mounts: Mounts::new(view, reservations),
            startup: Startup::new(view, reservations),
            gpus: view.cache.gpus.iter().map(|gpu| &*gpu.object).collect(),
            workers: HashMap::new(),
            last_in_turn: None,
            searches: 0..MAX_SEARCHES,
        }
    }

    pub fn assign(
        &mut self,
        job: &mut Applicant<'a>,
        assignment: &Assignment,
        writes: &mut WriteQueue,
    ) {
        let (gpu, derived) = (self.gpus[assignment.gpu], &job.cached.derived);
        let worker = match self.workers.insert(assignment.gpu, None) {
            // The plan counts on a task that there will not be.
            Some(None) => return,
            Some(worker) => worker,
            None => self.worker_of(gpu).map(str::to_owned),
        };
        let namespace = id(&*job.cached.object).0;
        if !assignment.warmth.keeps_worker() {
            if worker.is_some() && !self.startup.may_evict(job.cached, gpu, writes) {
                return;
            }
            self.startup.note_new_worker(namespace);
        }
        if !(self.mounts).take(namespace, &derived.profile) {
            return;
        }
        let step = match job.demand.as_mut().map(|d| d.for_newcomer(id(gpu).1)) {
            Some(None) => return,
            step => step.flatten(),
        };
        let loads_no_model = matches!(step, Some((_, Step::Finalize { .. })));
        let seat = Seat {
            gpu,
            worker: (worker.as_deref()).filter(|_| assignment.warmth.keeps_worker()),
            why: assignment.to_string(),
            evict: if loads_no_model {
                Vec::new()
            } else {
                assignment.evict.clone()
            },
            aged_levels: Some(assignment.aged_levels).filter(|&levels| levels > 0),
            runtime: runtimes::serving(
                self.view,
                &job.cached.object,
                assignment.why == Why::Offloads,
            ),
            preempts: matches!(assignment.why, Why::Preempts { .. }).then(|| {
                priority::preemption(
                    self.view,
                    &job.cached.object,
                    self.reservations.on(id(gpu).1),
                )
            }),
        };
        self.create(job, step, assignment.gpu, seat, writes);
        if assignment.why == Why::InTurn {
            self.last_in_turn = Some(id(gpu).1);
        }
    }

    /// A batch that owes a GPU takes back the range that waits there behind another, so that the job
    /// whose turn it is waits for one range and not two. One such GPU at a time is enough.
    fn recall_range(&self, owed: &[&str], writes: &mut WriteQueue) {
        let lines = owed.iter().map(|gpu| self.reservations.on(gpu));
        if lines.clone().any(|line| line.len() < 2) {
            return;
        }
        let waiting = lines.filter_map(|line| match line {
            // The next plan would only preempt again.
            [_, next] if next.task.spec.preempts.is_some() => None,
            [_, next] if next.task.status.is_none() && next.task.range().is_some() => {
                self.view.cache.tasks.get(id(next.task))
            }
            _ => None,
        });
        let first = waiting.min_by_key(|task| task.gpu());
        writes.extend(first.map(|task| Write::DeleteTask(task.clone())));
    }

    /// Gives batches' GPUs their next ranges. Every job must have had its turn in the plan.
    pub fn keep_batches_going(
        &mut self,
        plan: &Plan,
        jobs: &mut [Applicant],
        writes: &mut WriteQueue,
    ) {
        let mut owed = Vec::new();
        for job in jobs {
            let (Some(demand), Some(described)) = (&mut job.demand, &job.running) else {
                continue;
            };
            let holds = demand.workers().unwrap_or(0);
            let (tasks, leaving) = demand.for_members(
                |gpu| {
                    !described.struck.contains(&gpu)
                        && (self.index_of(gpu)).is_some_and(|gpu| plan.may_keep(described, gpu))
                },
                |gpu| (self.index_of(gpu)).is_some_and(|gpu| plan.is_owed(gpu, described, holds)),
            );
            owed.extend(leaving);
            for (gpu, number, step) in tasks {
                // Two batches may both have run on a GPU that is idle now.
                let Some(index) = self.index_of(gpu).filter(|i| !self.workers.contains_key(i))
                else {
                    continue;
                };
                // A job that had to age to get the GPU keeps those levels for its whole turn.
                let (history, now) = (&self.view.history, self.view.clock.now);
                let stats = history.worker_stats.get(uid(&*job.cached.object), gpu);
                let stats = stats.filter(|stats| now < stats.turn_end());
                let gpu = self.gpus[index];
                let seat = Seat {
                    gpu,
                    worker: self.worker_of(gpu),
                    why: "it is working on the job already".to_owned(),
                    evict: Vec::new(),
                    aged_levels: stats.and_then(|stats| stats.aged_levels),
                    // It has the model already, however it came to.
                    runtime: runtimes::serving(self.view, &job.cached.object, true),
                    preempts: None,
                };
                self.create(job, Some((number, step)), index, seat, writes);
            }
        }
        self.recall_range(&owed, writes);
    }

    fn create(
        &mut self,
        job: &Applicant,
        step: Option<(u32, Step)>,
        gpu: usize,
        seat: Seat,
        writes: &mut WriteQueue,
    ) {
        let priority = self.view.priority(&job.cached.object);
        let given = match task::for_job(job.cached, job.model, priority, step, seat) {
            Ok(task) => {
                let worker = task.spec.worker.clone();
                (writes.push(Write::CreateTask(task.into()))).then_some(worker)
            }
            Err(why) => {
                let (job, now) = (&job.cached.object, self.view.clock.now);
                writes.extend(status::reject(job, status::INVALID_REQUEST, &why, now));
                None
            }
        };
        self.workers.insert(gpu, given);
    }

    /// Nothing more is done with the GPU in this decision.
    pub fn set_aside(&mut self, gpu: usize) {
        self.workers.insert(gpu, None);
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.gpus.binary_search_by_key(&name, |gpu| id(*gpu).1).ok()
    }

    /// The worker that one more task would have found before this plan.
    fn worker_of(&self, gpu: &'a Gpu) -> Option<&'a str> {
        match self.reservations.on(id(gpu).1) {
            [.., last] => Some(&last.task.spec.worker),
            [] => gpu.spec.holder.as_ref().map(|holder| holder.pod.as_str()),
        }
    }

    /// For a job that no GPU can take: removes the idle workers that keep it from one, by filling
    /// its node or its namespace's quota, or by having its claim mounted on another node.
    pub fn clear_the_way(
        &mut self,
        plan: &mut Plan,
        cached: &'a CachedJob,
        job: &Job<'a>,
        tally: &Tally,
        writes: &mut WriteQueue,
    ) {
        let (namespace, profile) = (job.namespace, job.profile);
        let users = self.mounts.users(namespace, profile);
        if tally.clears_by_itself() {
            if users.is_empty() {
                self.mounts.withhold(namespace, profile);
            }
        } else if job.scope == Scope::OwnNamespace {
            if tally.count(Obstacle::NeedsNewWorker) > 0
                && job.holds.unwrap_or(0) == 0
                && self.startup.is_refusal_current(cached)
                && self.searches.next().is_some()
            {
                self.free_quota(namespace, writes);
            }
        } else if tally.count(Obstacle::NodeFull) > 0
            && job.scope == Scope::Any
            && self.searches.next().is_some()
        {
            if let Some(gpu) = plan.make_room(job) {
                self.set_aside(gpu);
                if self.startup.may_evict(cached, self.gpus[gpu], writes) {
                    self.remove_worker(gpu, writes);
                }
            }
        } else if !users.is_empty()
            && job.holds.unwrap_or(0) == 0
            && self.searches.next().is_some()
            && let Some(volumes) = self.mounts.reach_once_freed(namespace, profile)
            && plan.could_run(&Job {
                volumes,
                ..job.clone()
            })
        {
            self.mounts.withhold(namespace, profile);
            for name in users.into_iter().map(|gpu| id(gpu).1) {
                if let (Some(gpu), []) = (self.index_of(name), self.reservations.on(name))
                    && !self.workers.contains_key(&gpu)
                {
                    self.remove_worker(gpu, writes);
                }
            }
        }
    }

    /// Removes one of the namespace's idle workers, or else a check pod. The same one is chosen
    /// until it has gone.
    fn free_quota(&mut self, namespace: &str, writes: &mut WriteQueue) {
        let idle = self.gpus.iter().position(|gpu| {
            (gpu.spec.holder.as_ref()).is_some_and(|holder| holder.namespace == namespace)
                && self.reservations.on(id(*gpu).1).is_empty()
        });
        match idle {
            Some(gpu) if self.workers.contains_key(&gpu) => {}
            Some(gpu) => self.remove_worker(gpu, writes),
            None => {
                let mut pods = self.view.cache.pods.iter().map(|pod| &pod.object);
                let check = pods.find(|pod| id(&***pod).0 == namespace && check_pod::is_check(pod));
                let check = check.filter(|pod| !worker_pod::is_terminating(pod));
                writes.extend(check.map(|pod| Write::DeletePod(pod.clone())));
            }
        }
    }

    pub fn remove_worker(&mut self, gpu: usize, writes: &mut WriteQueue) {
        let (holder, pods) = (self.gpus[gpu].spec.holder.as_ref(), &self.view.cache.pods);
        let pod = holder.and_then(|holder| pods.get((&holder.namespace, &holder.pod)));
        let pod = pod.filter(|pod| !worker_pod::is_terminating(pod));
        writes.extend(pod.map(|pod| Write::DeletePod(pod.clone())));
        self.workers.insert(gpu, None);
    }

    /// This comes after the jobs, so that even with no idle time a queue keeps its worker.
    pub fn use_idle_gpus(&self, loads: Vec<Prefetch>, writes: &mut WriteQueue) {
        let has_no_strike = |load: &Prefetch| {
            let standing = standing(self.view, load.namespace, &load.model.key(), || None);
            standing.struck.is_empty()
        };
        let loads = loads.into_iter().filter(has_no_strike);
        let loads: HashMap<_, _> = loads.map(|load| (load.gpu, load)).collect();
        for (index, gpu) in self.gpus.iter().enumerate() {
            let name = id(*gpu).1;
            if self.workers.contains_key(&index)
                || !self.reservations.on(name).is_empty()
                || self.reservations.is_cancelling(name)
            {
                continue;
            }
            let holder = gpu.spec.holder.as_ref().map(Holder::worker);
            writes.extend(
                match holder.and_then(|worker| idle::expired(self.view, worker)) {
                    Some(pod) => Some(Write::DeletePod(pod.clone())),
                    None => (loads.get(&index).and_then(|load| task::for_load(load, gpu)))
                        .map(|task| Write::CreateTask(task.into())),
                },
            );
        }
    }
}
