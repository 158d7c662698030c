//! Turns a plan's decisions into tasks, and keeps count of what it has given each GPU.

use std::collections::HashMap;
use std::ops::Range;

use warmset_core::Step;
use warmset_crds::Gpu;
use warmset_placement::{Assignment, Job, Obstacle, Plan, Prefetch, Scope, Tally, Why};

use super::mounts::Mounts;
use super::placement::{Applicant, standing};
use super::startup::Startup;
use super::task::{self, Seat};
use super::{Claims, View, Writes, leases, priority, runtimes, status};
use crate::facts::CachedJob;
use crate::meta::uid;
use crate::startup::check_pod;
use crate::table::id;
use crate::worker;
use crate::write::Write;

/// Each search looks at every GPU, so only the first jobs in line get one.
const MAX_SEARCHES: usize = 8;

pub struct Placer<'a> {
    pub view: View<'a>,
    claims: &'a Claims<'a>,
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
    pub fn new(view: View<'a>, claims: &'a Claims<'a>) -> Self {
        Self {
            view,
            claims,
            mounts: Mounts::new(view, claims),
            startup: Startup::new(view, claims),
            gpus: view.world.gpus.iter().map(|gpu| &*gpu.object).collect(),
            workers: HashMap::new(),
            last_in_turn: None,
            searches: 0..MAX_SEARCHES,
        }
    }

    pub fn assign(
        &mut self,
        job: &mut Applicant<'a>,
        assignment: &Assignment,
        writes: &mut Writes,
    ) {
        let (gpu, facts) = (self.gpus[assignment.gpu], &job.cached.facts);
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
        if !(self.mounts).take(namespace, &facts.profile) {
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
                priority::preemption(self.view, &job.cached.object, self.claims.on(id(gpu).1))
            }),
        };
        self.create(job, step, assignment.gpu, seat, writes);
        if assignment.why == Why::InTurn {
            self.last_in_turn = Some(id(gpu).1);
        }
    }

    /// A batch that owes a GPU takes back the range that waits there behind another, so that the job
    /// whose turn it is waits for one range and not two. One such GPU at a time is enough.
    fn recall_range(&self, owed: &[&str], writes: &mut Writes) {
        let lines = owed.iter().map(|gpu| self.claims.on(gpu));
        if lines.clone().any(|line| line.len() < 2) {
            return;
        }
        let waiting = lines.filter_map(|line| match line {
            // The next plan would only preempt again.
            [_, next] if next.task.spec.preempts.is_some() => None,
            [_, next] if next.task.status.is_none() && next.task.range().is_some() => {
                self.view.world.tasks.get(id(next.task))
            }
            _ => None,
        });
        let first = waiting.min_by_key(|task| task.gpu());
        writes.extend(first.map(|task| Write::DeleteTask(task.clone())));
    }

    /// Gives batches' GPUs their next ranges. Every job must have had its turn in the plan.
    pub fn keep_batches_going(&mut self, plan: &Plan, jobs: &mut [Applicant], writes: &mut Writes) {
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
                let (history, now) = (&self.view.world.history, self.view.clock.now);
                let stint = history.crews.stint(uid(&*job.cached.object), gpu);
                let stint = stint.filter(|stint| now < stint.turn_end());
                let gpu = self.gpus[index];
                let seat = Seat {
                    gpu,
                    worker: self.worker_of(gpu),
                    why: "it is working on the job already".to_owned(),
                    evict: Vec::new(),
                    aged_levels: stint.and_then(|stint| stint.aged_levels),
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
        writes: &mut Writes,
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
        match self.claims.on(id(gpu).1) {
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
        writes: &mut Writes,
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
                if let (Some(gpu), []) = (self.index_of(name), self.claims.on(name))
                    && !self.workers.contains_key(&gpu)
                {
                    self.remove_worker(gpu, writes);
                }
            }
        }
    }

    /// Removes one of the namespace's idle workers, or else a check pod. The same one is chosen
    /// until it has gone.
    fn free_quota(&mut self, namespace: &str, writes: &mut Writes) {
        let idle = self.gpus.iter().position(|gpu| {
            (gpu.spec.holder.as_ref()).is_some_and(|holder| holder.namespace == namespace)
                && self.claims.on(id(*gpu).1).is_empty()
        });
        match idle {
            Some(gpu) if self.workers.contains_key(&gpu) => {}
            Some(gpu) => self.remove_worker(gpu, writes),
            None => {
                let mut pods = self.view.world.pods.iter().map(|pod| &pod.object);
                let check = pods.find(|pod| id(&***pod).0 == namespace && check_pod::is_check(pod));
                let check = check.filter(|pod| !worker::is_terminating(pod));
                writes.extend(check.map(|pod| Write::DeletePod(pod.clone())));
            }
        }
    }

    pub fn remove_worker(&mut self, gpu: usize, writes: &mut Writes) {
        let (holder, pods) = (self.gpus[gpu].spec.holder.as_ref(), &self.view.world.pods);
        let pod = holder.and_then(|holder| pods.get((&holder.namespace, &holder.pod)));
        let pod = pod.filter(|pod| !worker::is_terminating(pod));
        writes.extend(pod.map(|pod| Write::DeletePod(pod.clone())));
        self.workers.insert(gpu, None);
    }

    /// This comes after the jobs, so that even with no idle time a queue keeps its worker.
    pub fn use_idle_gpus(&self, loads: Vec<Prefetch>, writes: &mut Writes) {
        let has_no_strike = |load: &Prefetch| {
            let standing = standing(self.view, load.namespace, &load.model.key(), || None);
            standing.struck.is_empty()
        };
        let loads = loads.into_iter().filter(has_no_strike);
        let loads: HashMap<_, _> = loads.map(|load| (load.gpu, load)).collect();
        for (index, gpu) in self.gpus.iter().enumerate() {
            let name = id(*gpu).1;
            if self.workers.contains_key(&index)
                || !self.claims.on(name).is_empty()
                || self.claims.cancelling.contains(name)
            {
                continue;
            }
            writes.extend(match leases::overstayed(self.view, gpu) {
                Some(pod) => Some(Write::DeletePod(pod.clone())),
                None => (loads.get(&index).and_then(|load| task::for_load(load, gpu)))
                    .map(|task| Write::CreateTask(task.into())),
            });
        }
    }
}
