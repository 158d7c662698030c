//! A slot's decisions, run synchronously against a model of the API server and a clock that the test
//! turns.

mod allocation;
mod failures;
mod gpu;
mod hardware;
mod jobs;
mod memory;
mod metrics;
mod several_gpus;
mod tasks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, ResourceExt};
use warmset_core::{Failure, Reason, Report, ResidentModel, Stage, Work};
use warmset_crds::{Gpu, GpuSpec, GpuStatus, InferenceTask, InferenceTaskSpec};
use warmset_wire::{TaskId, ToPlugin, ToWorker};

use super::device::View;
use super::state::NodeState;
use crate::api::{Outcome, Write};
use crate::clock::Now;
use crate::discovery::{GpuAllocation, Occupant};
use crate::fixtures::{card, holder, resident, timeouts};
use crate::health::Faults;
use crate::state_dir::device_name;

const NOTHING: [&str; 0] = [];
const TICK: Duration = Duration::from_millis(250);
const A_WHILE: Duration = Duration::from_mins(1);

struct Rig {
    state: NodeState,
    /// The truth. The state sees it only through [`Rig::watch`].
    world: View,
    /// The same for the slots after the first.
    others: Vec<View>,
    tasks: Vec<Arc<InferenceTask>>,
    start: Now,
    /// The node's record of faults.
    record: BTreeMap<String, Faults>,
    now: Instant,
    versions: i64,
    api_is_down: bool,
}

impl Rig {
    /// A slot that has no `Gpu` yet.
    fn new(occupant: Occupant) -> Self {
        let now = Instant::now();
        let start = Now {
            instant: now,
            time: "2030-01-01T00:00:00Z".parse().unwrap(),
        };
        let world = View {
            occupant,
            allocation: GpuAllocation::default(),
            nvlink_peers: Vec::new(),
            polled_at: now,
            alarms: BTreeMap::new(),
            recorded: None,
            is_registered: true,
            gpu: None,
            cached: Arc::default(),
            max_resident_models: 3,
        };
        let mut rig = Self {
            state: NodeState::new("node".to_owned(), timeouts()),
            tasks: Vec::new(),
            start,
            world,
            others: Vec::new(),
            record: BTreeMap::new(),
            now,
            versions: 0,
            api_is_down: false,
        };
        rig.watch();
        rig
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

    fn time(&self) -> Timestamp {
        self.start.time + (self.now - self.start.instant)
    }

    fn clock(&self) -> Now {
        Now {
            instant: self.now,
            time: self.time(),
        }
    }

    fn slots(&self) -> impl Iterator<Item = (u32, &View)> {
        (0..).zip([&self.world].into_iter().chain(&self.others))
    }

    fn world_of(&mut self, slot: u32) -> &mut View {
        match slot.checked_sub(1) {
            None => &mut self.world,
            Some(index) => &mut self.others[index as usize],
        }
    }

    fn view(&self, slot: u32, world: &View) -> View {
        let name = (world.occupant.device()).map(|device| device_name(slot, &device));
        let faults = name.as_ref().and_then(|name| self.record.get(name));
        View {
            recorded: name.map(|name| (name, faults.cloned().unwrap_or_default())),
            ..world.clone()
        }
    }

    /// The device monitor polls, and finds this occupant.
    fn find(&mut self, occupant: Occupant) -> Vec<String> {
        let mut done = self.wait(TICK);
        self.now += Duration::from_millis(1);
        (self.world.occupant, self.world.polled_at) = (occupant, self.now);
        self.watch();
        done.extend(self.wait(A_WHILE));
        done
    }

    fn watch(&mut self) {
        let views = self.slots().map(|(slot, it)| (slot, self.view(slot, it)));
        let views: Vec<_> = views.collect();
        self.state.observe(views, &self.tasks, self.clock());
    }

    fn restart(&mut self) {
        self.state = NodeState::new("node".to_owned(), timeouts());
        self.watch();
    }

    fn stamp<K: Resource>(&mut self, mut object: K) -> Arc<K> {
        self.versions += 1;
        object.meta_mut().resource_version = Some(self.versions.to_string());
        Arc::new(object)
    }

    fn edit_gpu(&mut self, edit: impl FnOnce(&mut GpuSpec)) {
        self.edit_gpu_of(0, edit);
    }

    fn edit_gpu_of(&mut self, slot: u32, edit: impl FnOnce(&mut GpuSpec)) {
        let mut gpu = Gpu::clone(self.world_of(slot).gpu.as_ref().unwrap());
        edit(&mut gpu.spec);
        self.world_of(slot).gpu = Some(self.stamp(gpu));
        self.watch();
    }

    fn lease(&mut self, namespace: Option<&str>) {
        self.edit_gpu(|spec| spec.holder = namespace.map(holder));
    }

    fn clear_faults_before(&mut self, time: Timestamp) {
        self.edit_gpu(|spec| spec.clear_faults_before = Some(Time(time)));
    }

    fn create_task(&mut self, namespace: &str, name: &str) {
        self.create_task_for(namespace, name, prompt());
    }

    fn create_task_for(&mut self, namespace: &str, name: &str, work: Work) {
        let spec = InferenceTaskSpec {
            alternatives: Vec::new(),
            attempt: 1,
            node: "node".to_owned(),
            gpus: vec![Gpu::name_for("node", 0)],
            worker: holder(namespace).pod,
            why: String::new(),
            tolerations: Vec::new(),
            profile: warmset_core::Profile::default(),
            aged_levels: None,
            preempts: None,
            work,
        };
        let mut task = InferenceTask::new(name, spec);
        task.metadata.namespace = Some(namespace.to_owned());
        task.metadata.uid = Some(name.to_owned());
        let created = Timestamp::from_second(self.versions).unwrap();
        task.metadata.creation_timestamp = Some(Time(created));
        let task = self.stamp(task);
        self.tasks.push(task);
        self.watch();
    }

    fn create_preemptor(&mut self, namespace: &str, name: &str, victims: &[&str]) {
        self.create_task(namespace, name);
        let mut task = InferenceTask::clone(&self.tasks.pop().unwrap());
        task.spec.preempts = Some(warmset_crds::Preemption {
            tasks: victims.iter().map(|&victim| victim.to_owned()).collect(),
            message: "made way".to_owned(),
        });
        let task = self.stamp(task);
        self.tasks.push(task);
        self.watch();
    }

    fn delete_task(&mut self, name: &str) {
        self.tasks.retain(|task| task.name_any() != name);
        self.watch();
    }

    fn receive(&mut self, message: ToPlugin) {
        self.state.receive(0, message, self.clock());
    }

    fn hello(&mut self, held: &[&str]) {
        let tasks = held.iter().map(|&name| TaskId(name.to_owned())).collect();
        self.receive(ToPlugin::Hello {
            protocol: warmset_wire::PROTOCOL,
            tasks,
        });
    }

    fn residency(&mut self, names: &[&str]) {
        self.holds(names.iter().copied().map(resident).collect(), 0);
    }

    fn holds(&mut self, models: Vec<ResidentModel>, device_bytes: u64) {
        self.receive(ToPlugin::Residency {
            models,
            device_bytes,
        });
    }

    fn report(&mut self, name: &str, report: Report) {
        let task = TaskId(name.to_owned());
        self.receive(ToPlugin::Report { task, report });
    }

    fn gpu_status(&self) -> &GpuStatus {
        self.world.gpu.as_ref().unwrap().status.as_ref().unwrap()
    }

    fn task_status(&self) -> &Report {
        self.tasks[0].status.as_ref().unwrap()
    }

    /// Does all that is due now, and lists it.
    fn step(&mut self) -> Vec<String> {
        let slots: Vec<_> = self.slots().map(|(slot, _)| slot).collect();
        (slots.into_iter().flat_map(|slot| self.step_slot(slot))).collect()
    }

    fn step_slot(&mut self, slot: u32) -> Vec<String> {
        let mut done = Vec::new();
        loop {
            self.state.advance(slot, self.clock());
            let health = &self.state.device(slot).health;
            if let Some(name) = &health.name {
                self.record.insert(name.clone(), health.faults.clone());
            }
            let now = self.clock();
            let probe = self.state.device_mut(slot).next_probe(now);
            done.extend(probe.map(|uuid| format!("probe {uuid}")));
            let messages = self.state.next_messages(slot, now).into_iter();
            done.extend(messages.map(|message| match message {
                ToWorker::Assign { task, .. } => format!("assign {task}"),
                ToWorker::Stop { task, .. } => format!("stop {task}"),
                ToWorker::Cancel { task } => format!("cancel {task}"),
                ToWorker::Acknowledge { task } => format!("acknowledge {task}"),
                ToWorker::Download { download: None } => "download nothing".to_owned(),
                ToWorker::Download { download: Some(it) } => format!("download {}", it.model),
                ToWorker::Discard { batch } => format!("discard {}", batch.job_uid),
                greeting => panic!("{greeting:?}"),
            }));
            let Some((member, write)) = self.state.next_write(slot, now) else {
                return done;
            };
            let (outcome, what) = self.store(member, &write);
            done.push(what);
            self.state.wrote(member, &write, outcome, now);
            self.watch();
        }
    }

    /// It also checks that nothing happens before the deadline that the state announced.
    fn wait(&mut self, time: Duration) -> Vec<String> {
        let end = self.now + time;
        let (mut done, mut deadline) = (Vec::new(), Some(self.now));
        while self.now < end {
            self.now += TICK;
            let step = self.step();
            let is_due = deadline.is_some_and(|deadline| deadline <= self.now);
            assert!(is_due || step.is_empty(), "no deadline announced {step:?}");
            done.extend(step);
            let deadline_of = |(slot, _)| self.state.next_deadline(slot, self.clock());
            deadline = self.slots().filter_map(deadline_of).min();
        }
        done
    }

    fn store(&mut self, slot: u32, write: &Write) -> (Outcome, String) {
        match write {
            _ if self.api_is_down => (Outcome::Failed, "fail".to_owned()),
            Write::CreateGpu => {
                self.world_of(slot).gpu = Some(self.stamp(Gpu::in_slot("node", slot)));
                (Outcome::Done, "create gpu".to_owned())
            }
            Write::DeleteGpu(_) => {
                self.world_of(slot).gpu = None;
                (Outcome::Done, "delete gpu".to_owned())
            }
            Write::GpuStatus(base, status) => {
                assert_eq!(self.world_of(slot).gpu.as_ref(), Some(base));
                let gpu = self.stamp(Gpu {
                    status: Some(status.clone()),
                    ..Gpu::clone(base)
                });
                self.world_of(slot).gpu = Some(gpu.clone());
                (Outcome::Gpu(gpu), format!("gpu {:?}", status.state))
            }
            Write::TaskStatus(base, report) => {
                let task = self.stamp(InferenceTask {
                    status: Some(report.clone()),
                    ..InferenceTask::clone(base)
                });
                let stored = self.tasks.iter_mut().find(|task| *task == base);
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

fn failed(reason: Reason) -> Report {
    Report::failed(Failure::new(reason, "a tenant's own words"))
}

fn prompt() -> Work {
    Work {
        prompts: vec!["hello".to_owned()],
        ..Work::load(resident("model").uri)
    }
}

/// The work of one step of the batch `job`.
fn batch(job: &str, step: serde_json::Value) -> Work {
    let mut batch = serde_json::json!({
        "jobUid": job, "input": "pvc://data/in", "output": "pvc://data/out", "ifExists": "Fail",
    });
    batch["step"] = step;
    Work {
        batch: serde_json::from_value(batch).unwrap(),
        ..Work::load(resident("model").uri)
    }
}

fn range(job: &str) -> Work {
    let pinned = serde_json::json!({"modelRevision": "a", "inputVersion": "b", "requests": 2});
    let run = serde_json::json!({"pinned": pinned, "range": {"first": 0, "end": 1}});
    batch(job, serde_json::json!({ "run": run }))
}

fn gpu(uuid: &str) -> Occupant {
    Occupant::Gpu(card(uuid))
}

fn missing() -> Occupant {
    Occupant::Missing("no driver".to_owned())
}
