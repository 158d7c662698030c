//! A worker: it does what it was last told, whatever has become of the API server since.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use warmset_core::{
    Failure, FinishReason, Footprint, LoadedModel, ModelUri, PromptResult, Reason, Report,
    ResidentModel, Stage, Start, Step, Tier, Variant,
};
use warmset_crds::{Holder, InferenceTask};

use super::device::GIB;
use super::promises::Truth;
use super::quality::answer;
use super::run::Fate;
use crate::meta::{id, uid};

pub const SMALL: &str = "hf://org/small";
pub const OTHER: &str = "hf://org/other";
/// It fits one GPU.
pub const LARGE: &str = "hf://org/large";
/// It fits none.
pub const HUGE: &str = "hf://org/huge";
pub const MISSING: &str = "hf://org/missing";

/// `None` if there is no such model.
pub fn need_bytes(model: &ModelUri) -> Option<u64> {
    match model.to_string().as_str() {
        MISSING => None,
        HUGE => Some(100 * GIB),
        LARGE => Some(30 * GIB),
        _ => Some(4 * GIB),
    }
}

pub struct Card {
    pub total_bytes: u64,
    pub used_by_others_bytes: u64,
    /// The requests of a batch that it answers in a step.
    pub speed: u64,
    /// What befalls most tasks on it.
    pub ailment: Option<Reason>,
}

impl Card {
    pub fn with(total_bytes: u64) -> Self {
        Self {
            total_bytes,
            used_by_others_bytes: 0,
            speed: total_bytes / GIB,
            ailment: None,
        }
    }

    pub fn usable_bytes(&self) -> u64 {
        self.total_bytes - self.used_by_others_bytes
    }
}

pub struct Process {
    pub pod_uid: String,
    pub holder: Holder,
    pub hung_since: Option<Timestamp>,
    /// It keeps each until the plugin has stored its last report.
    pub tasks: Vec<Held>,
    model: Option<Variant>,
}

pub struct Held {
    pub task: InferenceTask,
    pub report: Report,
    pub earlier: Option<Report>,
    /// Whether the plugin has counted its end for or against the GPU.
    pub is_counted: bool,
}

impl Process {
    pub fn of(pod: &Pod) -> Self {
        Self {
            pod_uid: uid(pod).to_owned(),
            holder: Holder {
                namespace: id(pod).0.to_owned(),
                pod: id(pod).1.to_owned(),
            },
            hung_since: None,
            tasks: Vec::new(),
            model: None,
        }
    }

    pub fn resident(&self) -> Option<ResidentModel> {
        self.model.clone().map(|model| ResidentModel {
            uri: model.uri,
            quantization: model.quantization,
            blend: model.blend,
            runtime: model.runtime,
            revision: String::new(),
            tier: Tier::Gpu,
            bytes: GIB,
            namespace: None,
        })
    }

    pub fn current(&self) -> Option<usize> {
        self.tasks
            .iter()
            .position(|held| !held.report.is_finished())
    }

    /// `tasks` are all its unfinished ones, in order.
    pub fn take_next(&mut self, tasks: &[&InferenceTask]) {
        let is_new =
            |task: &&&InferenceTask| self.tasks.iter().all(|held| uid(&held.task) != uid(**task));
        if let (None, Some(&task)) = (self.current(), tasks.iter().find(is_new)) {
            self.tasks.push(Held::new(task));
        }
    }

    /// Ends the task with what it has finished, whether it had begun or not.
    pub fn stop(&mut self, task: &InferenceTask, failure: Failure) {
        let is_it = |held: &Held| uid(&held.task) == uid(task);
        if !self.tasks.iter().any(is_it) {
            self.tasks.push(Held::new(task));
        }
        let held = self.tasks.iter_mut().find(|held| is_it(held)).unwrap();
        if self.hung_since.is_none() && !held.report.is_finished() {
            (held.report.stage, held.report.failure) = (Stage::Finished, Some(failure));
        }
    }

    /// Returns the task if the step ends it.
    pub fn step(&mut self, card: &Card, fate: &mut Fate, truth: &mut Truth) -> Option<&Held> {
        let current = self.current()?;
        let held = &mut self.tasks[current];
        held.earlier = Some(held.report.clone());
        held.report.usage.gpu_seconds += 1.0;
        let work = &held.task.spec.work;
        let uses_gpu = work.batch.is_none() || held.task.range().is_some();
        let step = match (&card.ailment, &work.batch) {
            _ if held.report.stage == Stage::Loading => held.load(card, &mut self.model),
            (Some(reason), _) if uses_gpu && !fate.one_in(4) => {
                truth.ooms += usize::from(*reason == Reason::CudaOutOfMemory);
                Err(Failure::new(reason.clone(), "the GPU ails"))
            }
            (_, Some(_)) if truth.is_storage_down => {
                Err(Failure::new(Reason::StorageUnavailable, "no answer"))
            }
            _ if fate.strikes_one_in(3) => Ok(()),
            (_, Some(batch)) => {
                let folder = (batch.job_uid.clone(), work.variant().to_string());
                let files = truth.files.entry(folder).or_default();
                files.step(batch, &mut held.report, card.speed, fate.below(1000));
                Ok(())
            }
            _ => {
                held.answer(truth);
                Ok(())
            }
        };
        if let Err(failure) = step {
            (held.report.stage, held.report.failure) = (Stage::Finished, Some(failure));
        }
        held.report.is_finished().then_some(held)
    }
}

impl Held {
    fn new(task: &InferenceTask) -> Self {
        Self {
            task: task.clone(),
            report: Report::default(),
            earlier: None,
            is_counted: false,
        }
    }

    fn load(&mut self, card: &Card, resident: &mut Option<Variant>) -> Result<(), Failure> {
        let (work, report) = (&self.task.spec.work, &mut self.report);
        report.stage = Stage::Generating;
        if matches!(self.task.step(), Some(Step::Finalize { .. })) {
            return Ok(());
        }
        let missing = || Failure::new(Reason::ModelNotFound, "no such model");
        let footprint = Footprint {
            weight_bytes: need_bytes(&work.model).ok_or_else(missing)?,
            sizing: work.sizing,
            ..Footprint::default()
        };
        report.footprint = Some(footprint);
        if matches!(self.task.step(), Some(Step::Prepare {})) {
            return Ok(());
        }
        if !footprint.fits(card.usable_bytes()) {
            report.usable_bytes = Some(card.usable_bytes());
            return Err(Failure::new(
                Reason::InsufficientGpuMemory,
                footprint.terms(),
            ));
        }
        let is_warm = resident.replace(work.variant()) == Some(work.variant());
        report.start = Some(if is_warm { Start::Warm } else { Start::Cold });
        report.load_seconds = Some(if is_warm { 0.0 } else { 20.0 });
        report.usage.gpu_seconds = if is_warm { 0.0 } else { 20.0 };
        report.model = Some(LoadedModel {
            revision: "commit".to_owned(),
            blend_revision: None,
            adapter_revision: None,
            context_length: 1,
        });
        if work.is_load() {
            report.stage = Stage::Finished;
        }
        Ok(())
    }

    /// Answers the last prompt that is left.
    fn answer(&mut self, truth: &mut Truth) {
        let (prompts, report) = (&self.task.spec.work.prompts, &mut self.report);
        let index = prompts.len() - report.results.len() - 1;
        let text = answer(&prompts[index], &self.task.spec.work.variant().to_string());
        let result = PromptResult::answered(index as u64, text, FinishReason::Stop);
        report.results.insert(0, result);
        report.requests.total = prompts.len() as u64;
        report.requests.completed += 1;
        report.usage.completion_tokens += 1;
        truth.answered(&self.task);
        if index == 0 {
            report.stage = Stage::Finished;
        }
    }
}
