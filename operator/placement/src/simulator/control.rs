//! The operator's part: it queues jobs, feeds the learner and asks the planner.

use std::collections::VecDeque;

use warmset_core::limits::MAX_QUEUED_TASKS;
use warmset_core::{
    Footprint, ModelKey, ModelUri, Policy, Priority, Profile, Sizing, Tier, Variant, Workload,
};

use super::{Cluster, Error, Strategy};
use crate::{
    Gpu, Health, Job, Learner, Memory, Node, NodeState, Observation, Outcome, Resident, Scope,
    Snapshot, Task, Time, Volumes, Wait, Why, Worker, WorkerAge, plan,
};

const NAMESPACE: &str = "simulated";
/// The planner is shown this many jobs for each GPU, oldest first. Those behind them could only
/// wait, and leaving them out keeps an overloaded replay linear in its length.
const JOBS_SHOWN_PER_GPU: usize = 64;

/// A task, as both sides know it.
#[derive(Clone, Debug)]
pub struct Order {
    pub gpu: usize,
    pub model: usize,
    /// The request's number. A prefetch has none.
    pub job: Option<usize>,
    pub evict: Vec<usize>,
}

/// What a GPU's status and tasks show.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub has_worker: bool,
    /// Least recently used first.
    pub resident: Vec<usize>,
    pub tasks: VecDeque<Order>,
    /// When the first task began, and whether it began cold.
    pub since: Time,
    pub cold: bool,
}

/// What a finished task says.
pub struct Report {
    pub order: Order,
    pub start: Option<Time>,
    pub load: Option<Time>,
    pub run: Time,
}

struct Pending {
    job: usize,
    model: usize,
    created: Time,
}

pub struct Control<'a> {
    cluster: &'a Cluster,
    strategy: &'a Strategy,
    names: Vec<String>,
    models: Vec<(Variant, ModelKey)>,
    ids: foldhash::HashMap<ModelKey, usize>,
    pending: VecDeque<Pending>,
    learner: Learner,
    last_in_turn: Option<usize>,
    /// Whether a job is passing over an idle GPU, so that time alone may change the plan.
    pub is_deferring: bool,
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
            learner: Learner::default(),
            last_in_turn: None,
            is_deferring: false,
        }
    }

    fn policy(&self) -> Policy {
        match self.strategy {
            Strategy::Policy(policy) => *policy,
            Strategy::Custom(_) => Policy::Custom,
            Strategy::PodPerJob => Policy::LeastLoaded,
        }
    }

    pub fn arrived(&mut self, job: usize, model: usize, now: Time) {
        for id in self.models.len()..=model {
            let uri: ModelUri = format!("hf://trace/m{id}").parse().expect("it is valid");
            self.ids.insert(uri.key(), id);
            self.models.push((uri.clone().into(), uri.key()));
        }
        let roams = self.policy() == Policy::Fastest;
        (self.learner).arrived_for(NAMESPACE, &self.models[model].0, roams, now);
        self.pending.push_back(Pending {
            job,
            model,
            created: now,
        });
    }

    pub fn finished(&mut self, report: &Report) {
        let model = &self.models[report.order.model].1;
        if let Some(start) = report.start {
            self.learner.worker_started(start.as_secs_f64());
        }
        let footprint = Footprint {
            weight_bytes: self.cluster.model_bytes,
            workspace_bytes: 0,
            kv_bytes_per_token: 0,
            max_context_length: 0,
            ..Footprint::default()
        };
        self.learner
            .measured(NAMESPACE, model, footprint, Time::MAX);
        self.learner.finished(&Observation {
            namespace: NAMESPACE,
            model,
            product: &self.cluster.gpus[report.order.gpu].product,
            size: report.order.job.is_some().into(),
            load: report.load.map(|load| (None, load.as_secs_f64())),
            run_seconds: report.run.as_secs_f64(),
        });
    }

    pub fn decide(&mut self, statuses: &[Status], now: Time) -> Result<Vec<Order>, Error> {
        let snapshot = self.snapshot(statuses);
        let ids = |keys: &[ModelKey]| keys.iter().map(|key| self.ids[key]).collect();
        let (mut orders, mut placed) = (Vec::new(), Vec::new());
        let (mut is_deferring, mut last_in_turn) = (false, self.last_in_turn);

        let mut plan = plan(&snapshot, &self.learner, now);
        for decision in &mut plan {
            match decision.outcome {
                Outcome::Place(assignment) => {
                    let Pending { job, model, .. } = self.pending[decision.job];
                    let (gpu, evict) = (assignment.gpu, ids(&assignment.evict));
                    orders.push(Order {
                        gpu,
                        model,
                        job: Some(job),
                        evict,
                    });
                    placed.push(decision.job);
                    if assignment.why == Why::InTurn {
                        last_in_turn = Some(gpu);
                    }
                }
                Outcome::Wait(wait) => is_deferring |= matches!(wait, Wait::Sooner { .. }),
                Outcome::Reject(error) => return Err(error.into()),
                Outcome::BackOff => {}
            }
        }
        orders.extend(plan.prefetches().into_iter().map(|load| Order {
            gpu: load.gpu,
            model: self.ids[&load.model.key()],
            job: None,
            evict: ids(&load.evict),
        }));

        (self.is_deferring, self.last_in_turn) = (is_deferring, last_in_turn);
        for &position in placed.iter().rev() {
            if let Some(job) = self.pending.remove(position) {
                self.learner
                    .placed(NAMESPACE, Priority::Normal, job.created);
            }
        }
        Ok(orders)
    }

    fn snapshot(&self, statuses: &[Status]) -> Snapshot<'_> {
        let shown = self
            .pending
            .iter()
            .take(JOBS_SHOWN_PER_GPU * statuses.len());
        let jobs = shown.map(|pending| Job {
            namespace: NAMESPACE,
            workload: Workload::LlmInference,
            max_offload_bytes: None,
            model: &self.models[pending.model].1,
            lineage: &self.models[pending.model].1,
            size: 1,
            created: pending.created,
            not_before: Time::ZERO,
            failed_on: Vec::new(),
            profile: Profile::PLAIN,
            volumes: Volumes::default(),
            priority: Priority::Normal,
            may_preempt: true,
            scope: Scope::Any,
            thwarted_since: None,
            holds: None,
            struck: Vec::new(),
            sizing: Sizing::default(),
            footprint: None,
            policy: self.policy(),
            placement: None,
            expression: match self.strategy {
                Strategy::Custom(expression) => Some(expression),
                _ => None,
            },
        });
        let node = Node {
            name: "simulated",
            state: NodeState::Ready,
            room: usize::MAX,
            labels: None,
            taints: Vec::new(),
        };
        Snapshot {
            nodes: vec![node],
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
                size: order.job.is_some().into(),
                since: status.since,
                priority: Some(Priority::Normal),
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
            name: &self.names[index],
            node: 0,
            product: &hardware.product,
            compute_capability: (percent, 0),
            memory: Some(Memory {
                total_bytes: hardware.memory_bytes,
                usable_bytes: hardware.memory_bytes,
                free_bytes: hardware.memory_bytes.saturating_sub(used_bytes),
            }),
            weight: percent,
            health: Health::Sound,
            schedulable: hardware.memory_bytes >= bytes,
            offered: true,
            max_models: self.cluster.models_per_gpu,
            worker_age: WorkerAge::Established,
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
        }
    }
}
