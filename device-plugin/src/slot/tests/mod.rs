//! A slot's decisions, run synchronously against a model of the API server and a clock that the test
//! turns.

mod gpu;
mod link;
mod tasks;

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use warmset_core::{Parameters, Report, Stage, Work};
use warmset_crds::{Gpu, GpuStatus, InferenceTask, InferenceTaskSpec};
use warmset_wire::{TaskId, ToPlugin, ToWorker};

use super::state::{State, View};
use super::write::{Outcome, Write};
use crate::fixtures::{holder, resident};
use crate::inventory::Occupant;

const NOTHING: [&str; 0] = [];

struct Rig {
    state: State,
    /// The truth. The state sees it only through [`Rig::watch`].
    world: View,
    now: Instant,
    versions: i64,
    api_is_down: bool,
}

impl Rig {
    /// A slot that has no `Gpu` yet.
    fn new(occupant: Occupant) -> Self {
        let world = View {
            occupant,
            is_registered: true,
            gpu: None,
            tasks: Vec::new(),
            cached: Arc::default(),
            max_resident_models: 3,
        };
        let now = Instant::now();
        Self {
            state: State::new(world.clone(), now),
            world,
            now,
            versions: 0,
            api_is_down: false,
        }
    }

    /// A settled slot whose worker, in the namespace "team", is connected and has a model.
    fn warm(occupant: Occupant) -> Self {
        let mut rig = Self::new(occupant);
        rig.step();
        rig.lease(Some("team"));
        rig.hello(&[]);
        rig.residency(&["model"]);
        rig.step();
        assert_eq!(rig.wait(Duration::from_mins(1)), NOTHING);
        rig
    }

    fn watch(&mut self) {
        self.state.observe(self.world.clone());
    }

    fn restart(&mut self) {
        self.state = State::new(self.world.clone(), self.now);
    }

    fn stamp<K: Resource>(&mut self, mut object: K) -> Arc<K> {
        self.versions += 1;
        object.meta_mut().resource_version = Some(self.versions.to_string());
        Arc::new(object)
    }

    fn lease(&mut self, namespace: Option<&str>) {
        let mut gpu = Gpu::clone(self.world.gpu.as_ref().unwrap());
        gpu.spec.holder = namespace.map(holder);
        self.world.gpu = Some(self.stamp(gpu));
        self.watch();
    }

    fn create_task(&mut self, namespace: &str, name: &str) {
        let spec = InferenceTaskSpec {
            attempt: 1,
            node: "node".to_owned(),
            gpus: vec![Gpu::name_for("node", 0)],
            worker: holder(namespace).pod,
            why: String::new(),
            tolerations: Vec::new(),
            work: Work {
                model: resident("model").uri,
                evict: Vec::new(),
                prompts: vec!["hello".to_owned()],
                batch: None,
                parameters: Parameters::default(),
            },
        };
        let mut task = InferenceTask::new(name, spec);
        task.metadata.namespace = Some(namespace.to_owned());
        task.metadata.uid = Some(name.to_owned());
        let created = Timestamp::from_second(self.versions).unwrap();
        task.metadata.creation_timestamp = Some(Time(created));
        let task = self.stamp(task);
        self.world.tasks.push(task);
        self.watch();
    }

    fn delete_task(&mut self, name: &str) {
        self.world.tasks.retain(|task| task.name_any() != name);
        self.watch();
    }

    fn hello(&mut self, held: &[&str]) {
        let tasks = held.iter().map(|&name| TaskId(name.to_owned())).collect();
        self.state.heard(ToPlugin::Hello { protocol: 1, tasks });
    }

    fn residency(&mut self, names: &[&str]) {
        let models = names.iter().copied().map(resident).collect();
        self.state.heard(ToPlugin::Residency { models });
    }

    fn report(&mut self, name: &str, report: Report) {
        let task = TaskId(name.to_owned());
        self.state.heard(ToPlugin::Report { task, report });
    }

    fn gpu_status(&self) -> &GpuStatus {
        self.world.gpu.as_ref().unwrap().status.as_ref().unwrap()
    }

    fn task_status(&self) -> &Report {
        self.world.tasks[0].status.as_ref().unwrap()
    }

    /// Does all that is due now, and lists it.
    fn step(&mut self) -> Vec<String> {
        let mut done = Vec::new();
        loop {
            let messages = self.state.next_messages(self.now).into_iter();
            done.extend(messages.map(|message| match message {
                ToWorker::Assign { task, .. } => format!("assign {task}"),
                ToWorker::Cancel { task } => format!("cancel {task}"),
                ToWorker::Acknowledge { task } => format!("acknowledge {task}"),
                greeting => panic!("{greeting:?}"),
            }));
            let Some(write) = self.state.next_write(self.now) else {
                return done;
            };
            let (outcome, what) = self.store(&write);
            done.push(what);
            self.state.wrote(write, outcome, self.now);
            self.watch();
        }
    }

    fn wait(&mut self, time: Duration) -> Vec<String> {
        let end = self.now + time;
        let mut done = Vec::new();
        while self.now < end {
            self.now += super::TICK;
            done.extend(self.step());
        }
        done
    }

    fn store(&mut self, write: &Write) -> (Outcome, String) {
        match write {
            _ if self.api_is_down => (Outcome::Failed, "fail".to_owned()),
            Write::CreateGpu => {
                self.world.gpu = Some(self.stamp(Gpu::in_slot("node", 0)));
                (Outcome::Done, "create gpu".to_owned())
            }
            Write::DeleteGpu(_) => {
                self.world.gpu = None;
                (Outcome::Done, "delete gpu".to_owned())
            }
            Write::GpuStatus(base, status) => {
                assert_eq!(self.world.gpu.as_ref(), Some(base));
                let gpu = self.stamp(Gpu {
                    status: Some(status.clone()),
                    ..Gpu::clone(base)
                });
                self.world.gpu = Some(gpu.clone());
                (Outcome::Gpu(gpu), format!("gpu {:?}", status.state))
            }
            Write::TaskStatus(base, report) => {
                let task = self.stamp(InferenceTask {
                    status: Some(report.clone()),
                    ..InferenceTask::clone(base)
                });
                let stored = self.world.tasks.iter_mut().find(|task| *task == base);
                *stored.unwrap() = task.clone();
                let what = format!("{} {:?}", task.name_any(), report.stage);
                (Outcome::Task(task), what)
            }
        }
    }
}

fn at(stage: Stage, completion_tokens: u64) -> Report {
    let mut report = Report {
        stage,
        ..Report::default()
    };
    report.usage.completion_tokens = completion_tokens;
    report
}

fn finished() -> Report {
    at(Stage::Finished, 7)
}
