//! The operator's part: it queues jobs, feeds the learner and asks the planner.

use std::collections::{BTreeMap, VecDeque};

use warmset_core::limits::MAX_QUEUED_TASKS;
use warmset_core::{Footprint, ModelKey, ModelUri, Policy, Priority, Range, Tier, Variant};

use super::batch;
use super::cluster::{Cluster, Error, Strategy};
use super::status::{Order, Report, Status};
use super::trace::BatchSize;
use crate::cycle::plan;
use crate::learner::{Learner, Observation};
use crate::plan::{Outcome, Why};
use crate::ranges::Batch;
use crate::snapshot::{Demand, Gpu, Job, Memory, Node, Resident, Snapshot, Task, Worker};
use crate::time::Time;

const NAMESPACE: &str = "simulated";
/// The planner is shown this many jobs for each GPU, oldest first. Those behind them could only
/// wait, and leaving them out keeps an overloaded replay linear in its length.
const JOBS_SHOWN_PER_GPU: usize = 64;

/// A job that needs a task.
struct Pending {
    job: usize,
    model: usize,
    /// When it arrived or, for a batch, when it was last given a range.
    created: Time,
    last_task: u32,
    /// Set if it stands for one fixed part of a batch.
    part: Option<Range>,
}

pub struct Control<'a> {
    cluster: &'a Cluster,
    strategy: &'a Strategy,
    names: Vec<String>,
    models: Vec<(Variant, ModelKey)>,
    ids: foldhash::HashMap<ModelKey, usize>,
    pending: VecDeque<Pending>,
    /// The unfinished batches, by job. They list the workers that have finished a range.
    batches: BTreeMap<usize, Batch>,
    learner: Learner,
    last_in_turn: Option<usize>,
    /// When time alone may change the plan.
    pub replan_at: Option<Time>,
}

impl<'a> Control<'a> {
    pub fn new(cluster: &'a Cluster, strategy: &'a Strategy) -> Self {
        Self {
            cluster,
            strategy,
            names: (0..cluster.gpus.len())
                .map(|n| format!("gpu.{n}"))
                .collect(),
            models: Vec::new(),
            ids: foldhash::HashMap::default(),
            pending: VecDeque::new(),
            batches: BTreeMap::new(),
            learner: Learner::default(),
            last_in_turn: None,
            replan_at: None,
        }
    }

    fn policy(&self) -> Policy {
        match self.strategy {
            Strategy::Policy(policy) => *policy,
            Strategy::Custom(_) => Policy::Custom,
            Strategy::PodPerJob => Policy::LeastLoaded,
        }
    }

    pub fn arrived(&mut self, job: usize, model: usize, size: Option<BatchSize>, now: Time) {
        for id in self.models.len()..=model {
            let uri: ModelUri = format!("hf://trace/m{id}").parse().expect("it is valid");
            self.ids.insert(uri.key(), id);
            self.models.push((uri.clone().into(), uri.key()));
        }
        let may_prefetch = self.policy() == Policy::Fastest;
        (self.learner).arrived(NAMESPACE, &self.models[model].0, may_prefetch, now);
        let mut parts = vec![None];
        if let Some(BatchSize {
            requests,
            parallelism,
        }) = size
        {
            (self.batches).insert(
                job,
                Batch {
                    requests,
                    parallelism,
                    ..Batch::default()
                },
            );
            if matches!(self.strategy, Strategy::PodPerJob) {
                let each = requests.div_ceil(parallelism as u64);
                let part = |nth| Range {
                    first: nth * each,
                    end: requests.min((nth + 1) * each),
                };
                parts = (0..requests.div_ceil(each)).map(part).map(Some).collect();
            }
        }
        (self.pending).extend((0..).zip(parts).map(|(last_task, part)| Pending {
            job,
            model,
            created: now,
            last_task,
            part,
        }));
    }

    /// Takes in a task's report. Returns its job if that has now finished.
    pub fn finished(&mut self, report: &Report, now: Time) -> Option<usize> {
        let model = &self.models[report.order.model].1;
        if let Some(start) = report.start {
            self.learner.worker_started(start.as_secs_f64());
        }
        let footprint = Footprint {
            weight_bytes: self.cluster.model_bytes,
            ..Footprint::default()
        };
        self.learner
            .measured(NAMESPACE, model, footprint, Time::MAX);
        self.learner.finished(&Observation {
            namespace: NAMESPACE,
            model,
            product: &self.cluster.gpus[report.order.gpu].product,
            size: report.order.size(),
            load: report.load.map(|load| (None, load.as_secs_f64())),
            run_seconds: report.run.as_secs_f64(),
        });
        let job = report.order.job?;
        if report.order.range.is_some() {
            let batch = self.batches.get_mut(&job)?;
            batch::count(batch, report, now);
            (batch.done.requests() == batch.requests).then_some(())?;
            self.batches.remove(&job);
            self.pending.retain(|pending| pending.job != job);
        }
        Some(job)
    }

    /// Plans once, deletes any task that is recalled, and returns the new tasks.
    pub fn decide(&mut self, statuses: &mut [Status], now: Time) -> Result<Vec<Order>, Error> {
        let snapshot = self.snapshot(statuses, now);
        let plan = plan(&snapshot, &self.learner, now);
        let ids = |keys: &[ModelKey]| keys.iter().map(|key| self.ids[key]).collect();
        let (mut orders, mut placed) = (Vec::new(), BTreeMap::<_, u32>::new());
        let mut last_in_turn = self.last_in_turn;
        for decision in plan.decisions {
            match decision.outcome {
                Outcome::Place(assignment) => {
                    let (pending, gpu) = (&self.pending[decision.job], assignment.gpus[0]);
                    let number = placed.entry(decision.job).or_insert(pending.last_task);
                    *number += 1;
                    orders.push(Order {
                        gpu,
                        model: pending.model,
                        job: Some(pending.job),
                        number: *number,
                        range: assignment.range.or(pending.part),
                        evict: ids(&assignment.evict),
                    });
                    if assignment.why == Why::InTurn {
                        last_in_turn = Some(gpu);
                    }
                }
                Outcome::Reject(error) => return Err(error.into()),
                _ => {}
            }
        }
        orders.extend(plan.prefetches.iter().map(|load| Order {
            gpu: load.gpu,
            model: self.ids[&load.model.key()],
            job: None,
            number: 0,
            range: None,
            evict: ids(&load.evict),
        }));
        if let Some(gpu) = plan.recall {
            statuses[gpu].tasks.pop_back();
        }

        (self.replan_at, self.last_in_turn) = (plan.replan_at, last_in_turn);
        for (position, last_task) in placed.into_iter().rev() {
            let pending = &mut self.pending[position];
            if pending.part.is_none() && self.batches.contains_key(&pending.job) {
                (pending.created, pending.last_task) = (now, last_task);
            } else {
                (self.learner).placed(NAMESPACE, Priority::Normal, pending.created);
                self.pending.remove(position);
            }
        }
        Ok(orders)
    }

    fn snapshot(&self, statuses: &[Status], now: Time) -> Snapshot<'_> {
        let shown = (self.pending.iter()).take(JOBS_SHOWN_PER_GPU * statuses.len());
        let jobs = shown.map(|pending| {
            let mut job = Job {
                created: pending.created,
                policy: self.policy(),
                expression: match self.strategy {
                    Strategy::Custom(expression) => Some(expression),
                    _ => None,
                },
                ..Job::new(NAMESPACE, &self.models[pending.model].1)
            };
            if let (Some(batch), None) = (self.batches.get(&pending.job), pending.part) {
                let batch = batch::describe(batch, pending.job, statuses, now);
                job.size = batch.requests_per_worker().max(1);
                job.demand = Demand::Ranges(batch.into());
            }
            job
        });
        Snapshot {
            nodes: vec![Node {
                name: NAMESPACE,
                ..Node::default()
            }],
            gpus: (statuses.iter().enumerate())
                .map(|(n, status)| self.gpu(n, status))
                .collect(),
            jobs: jobs.collect(),
            last_in_turn: self.last_in_turn.map(|gpu| &*self.names[gpu]),
            seed: self.cluster.seed,
            ..Snapshot::default()
        }
    }

    fn gpu(&self, index: usize, status: &Status) -> Gpu<'_> {
        let (hardware, bytes) = (&self.cluster.gpus[index], self.cluster.model_bytes);
        let key = |model: usize| self.models[model].1.clone();
        let tasks = status
            .tasks
            .iter()
            .enumerate()
            .map(|(position, order)| Task {
                namespace: NAMESPACE,
                model: key(order.model),
                size: order.size(),
                since: status.since,
                priority: Some(Priority::Normal),
                is_recallable: position > 0 && order.range.is_some(),
                cold: if position == 0 {
                    status.cold
                } else {
                    !status.resident.contains(&order.model)
                },
            });
        let resident = status.resident.iter().map(|&model| Resident {
            model: key(model),
            lineage: &self.models[model].1,
            tier: Tier::Gpu,
            bytes,
            namespace: None,
        });
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it saturates"
        )]
        let percent = (hardware.speed * 100.0) as u32;
        let used_bytes = bytes.saturating_mul(status.resident.len() as u64);
        Gpu {
            compute_capability: (percent, 0),
            memory: Some(Memory {
                total_bytes: hardware.memory_bytes,
                usable_bytes: hardware.memory_bytes,
                free_bytes: hardware.memory_bytes.saturating_sub(used_bytes),
            }),
            weight: percent,
            schedulable: hardware.memory_bytes >= bytes,
            max_models: self.cluster.models_per_gpu,
            max_tasks: match self.strategy {
                Strategy::PodPerJob => 1,
                _ => MAX_QUEUED_TASKS,
            },
            worker: if status.has_worker {
                Worker::plain(NAMESPACE)
            } else {
                Worker::None
            },
            tasks: tasks.collect(),
            resident: resident.collect(),
            ..Gpu::new(&self.names[index], &hardware.product)
        }
    }
}
