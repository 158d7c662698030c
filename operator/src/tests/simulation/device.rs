//! A GPU, and its device plugin's rules: what it counts against the GPU, and what it relays.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use warmset_core::health::{FAILURES_TO_DEGRADE, OOM_LIFETIME};
use warmset_core::{Failure, Reason, Report};
use warmset_crds::{Gpu, GpuMemory, GpuState, GpuStatus, Holder, InferenceTask, Oom};

use super::process::{Card, Process};
use super::promises::Truth;
use super::run::Fate;
use crate::meta::{created, id, uid};
use crate::tests::cluster::Cluster;

pub const GIB: u64 = 1 << 30;
const DEGRADED_FOR: SignedDuration = SignedDuration::from_mins(1);
const WATCHDOG: SignedDuration = SignedDuration::from_mins(5);

pub struct Device {
    pub name: String,
    pub node: &'static str,
    pub slot: u32,
    pub card: Card,
    pub is_unhealthy: bool,
    pub process: Option<Process>,
    /// What kubelet will say of a worker that has died.
    pub last_exit: &'static str,
    failures: u32,
    degraded_until: Option<Timestamp>,
    broken: Option<Holder>,
    ooms: Vec<Oom>,
}

impl Device {
    pub fn new(node: &'static str, slot: u32, gib: u64) -> Self {
        Self {
            name: Gpu::name_for(node, slot),
            node,
            slot,
            card: Card::with(gib * GIB),
            is_unhealthy: false,
            process: None,
            last_exit: "Error",
            failures: 0,
            degraded_until: None,
            broken: None,
            ooms: Vec::new(),
        }
    }

    pub fn takes_work(&self) -> bool {
        !self.is_unhealthy && self.degraded_until.is_none()
    }

    pub fn is_working(&self) -> bool {
        let is_busy = |p: &Process| p.hung_since.is_none() && !p.tasks.is_empty();
        self.process.as_ref().is_some_and(is_busy)
    }

    pub fn alarm(&self) -> Option<Timestamp> {
        let hung = self
            .process
            .as_ref()
            .filter(|process| process.current().is_some());
        let bite = hung.and_then(|process| Some(process.hung_since? + WATCHDOG));
        let lapses = self.ooms.iter().map(|oom| oom.time.0 + OOM_LIFETIME);
        lapses.chain(bite).chain(self.degraded_until).min()
    }

    pub fn work(&mut self, now: Timestamp, fate: &mut Fate, truth: &mut Truth) {
        if let Some(process) = self.process.as_mut().filter(|p| p.hung_since.is_none())
            && let Some(ended) = process.step(&self.card, fate, truth)
        {
            let (name, verdict) = (id(&ended.task).1, ended.report.verdict());
            fate.note(now, &self.name, format_args!("ends {name}: {verdict:?}"));
        }
    }

    pub fn run_plugin(&mut self, cluster: &mut Cluster, fate: &mut Fate) {
        let now = cluster.now;
        self.degraded_until.take_if(|end| *end <= now);
        self.ooms.retain(|oom| now < oom.time.0 + OOM_LIFETIME);
        let Some(gpu) = cluster.gpus.get(("", &self.name)) else {
            cluster.gpus.create(Gpu::in_slot(self.node, self.slot), now);
            return;
        };
        let holder = gpu.spec.holder.as_ref();
        self.broken.take_if(|broken| Some(&*broken) != holder);
        // A worker that has lost its lease has lost its socket too.
        let mut process = self
            .process
            .take_if(|process| Some(&process.holder) == holder);
        if let Some(process) = &mut process {
            self.hear(process, now);
            let mut tasks: Vec<_> = (cluster.tasks.iter())
                .filter(|task| task.is_for(gpu) && !task.is_finished())
                .collect();
            tasks.sort_by_key(|task| (created(*task), task.spec.attempt));
            process
                .tasks
                .retain(|held| tasks.iter().any(|task| uid(*task) == uid(&held.task)));
            for &task in &tasks {
                if let Some(failure) = cluster.tasks.iter().find_map(|other| other.stops(task)) {
                    process.stop(task, failure);
                }
            }
            if self.takes_work() && self.broken.is_none() {
                process.take_next(&tasks);
            }
        }
        let status = self.status(process.as_ref());
        if gpu.status.as_ref() != Some(&status) {
            if gpu
                .status
                .as_ref()
                .is_some_and(|old| old.state != status.state)
            {
                fate.note(now, &self.name, format_args!("is {:?}", status.state));
            }
            (cluster.gpus).edit(("", &self.name), |gpu| gpu.status = Some(status));
        }
        for held in process.iter().flat_map(|process| &process.tasks) {
            // A report may be lost, and one that is out of date may come again.
            let report = match &held.earlier {
                _ if fate.strikes_one_in(4) => continue,
                Some(earlier) if fate.strikes_one_in(8) => earlier,
                _ => &held.report,
            };
            if cluster.tasks.get(id(&held.task)).unwrap().status.as_ref() != Some(report) {
                (cluster.tasks).edit(id(&held.task), |task| task.status = Some(report.clone()));
            }
        }
        self.process = process.or(self.process.take());
    }

    fn hear(&mut self, process: &mut Process, now: Timestamp) {
        if process
            .hung_since
            .is_some_and(|since| since + WATCHDOG <= now)
            && let Some(current) = process.current()
        {
            let hung = Report::failed(Failure::new(Reason::WorkerHung, "no progress"));
            process.tasks[current].report = hung;
        }
        for held in &mut process.tasks {
            if held.report.is_finished() && !std::mem::replace(&mut held.is_counted, true) {
                self.count(&held.task, &held.report, now);
            }
        }
    }

    fn count(&mut self, task: &InferenceTask, report: &Report, now: Timestamp) {
        let (namespace, work) = (id(task).0, &task.spec.work);
        match report.failure.as_ref().map(|failure| &failure.reason) {
            None if report.requests.completed > 0 => {
                self.failures = 0;
                (self.ooms)
                    .retain(|oom| oom.namespace != namespace || oom.model != work.model_key());
            }
            Some(Reason::CudaOutOfMemory) => {
                self.failures += u32::from(work.sizing.gpu_memory_bytes.is_none());
                self.ooms.push(Oom {
                    namespace: namespace.to_owned(),
                    model: work.model_key(),
                    footprint_bytes: report.footprint.map_or(0, |f| f.portable_bytes()),
                    time: MicroTime(now),
                });
            }
            Some(Reason::DeviceError) => self.failures += 1,
            Some(Reason::CudaContextLost | Reason::WorkerHung) => {
                self.failures += 1;
                self.broken = Some(task.holder());
            }
            _ => {}
        }
        if self.failures >= FAILURES_TO_DEGRADE {
            (self.failures, self.degraded_until) = (0, Some(now + DEGRADED_FOR));
        }
    }

    fn status(&self, process: Option<&Process>) -> GpuStatus {
        GpuStatus {
            state: match self.degraded_until {
                _ if self.is_unhealthy => GpuState::Unhealthy,
                Some(_) => GpuState::Degraded,
                None => GpuState::Idle,
            },
            memory: Some(GpuMemory {
                total_bytes: self.card.total_bytes,
                free_bytes: self.card.usable_bytes(),
                used_by_others_bytes: self.card.used_by_others_bytes,
            }),
            degraded_until: self.degraded_until.map(Time),
            broken_worker: self.broken.clone(),
            recent_ooms: self.ooms.clone(),
            resident_models: process.and_then(Process::resident).into_iter().collect(),
            ..GpuStatus::default()
        }
    }
}
