//! Loads a task's model from the fastest tier that has it.
//!
//! ```text
//! it is in memory ─────────────────────────────────────────▶ wake ─┐
//! another revision is on the device ─▶ check ─▶ overwrite ─▶ wake ─┼─▶ start, with any adapter
//! neither ───────────────────────────▶ evict ─▶ load ──────────────┘
//! ```

use std::cell::Cell;
use std::time::Instant;

use warmset_core::{Failure, LoadedModel, ModelUri, Reason, Report, Start, Tier, Workload};
use warmset_engine::{Device, DeviceError, Engine, LoadError, Outline, Room};
use warmset_hub::{ModelError, OnProgress, Part, Version};

use super::engine::Builtin;
use super::model_cache::ModelCache;
use super::resident::{Resident, ResidentAdapter};
use super::runtime_need;
use super::weights::{Adapter, Checkpoint, Measured};
use crate::admission::{Demand, Held};
use crate::backend::resolver::{Resolver, Versions, pinned_commit};
use crate::task::{ModelSpec, OnDevice, Task, TaskError, TaskQueue};

const NO_PROGRESS: OnProgress = &|_, _, _| {};

pub struct Loader {
    resolver: Resolver,
    cache: ModelCache,
}

/// One task's load.
struct Load<'a> {
    resolver: &'a mut Resolver,
    cache: &'a mut ModelCache,
    task: &'a Task,
    spec: &'a ModelSpec,
    report: &'a mut Report,
}

impl Loader {
    pub fn open(
        device: &warmset_wire::Device,
        resolver: Resolver,
        queue: &'static TaskQueue,
    ) -> Result<Self, Failure> {
        let device = match device {
            warmset_wire::Device::Cpu => Device::cpu(warmset_engine::default_threads()),
            warmset_wire::Device::Gpu { uuid } => {
                let _on_device = queue.on_device();
                open_gpu(uuid).map_err(|error| cannot_open(uuid, &error))?
            }
        };
        tracing::info!("using {device}");
        let cache = ModelCache::new(device, queue);
        Ok(Self { resolver, cache })
    }

    pub fn measure(&mut self, task: &Task, report: &mut Report) -> Result<LoadedModel, TaskError> {
        (self.pin_and_measure(task, report))
            .inspect_err(|error| runtime_need::note(error, &mut self.resolver, task, report))
    }

    fn pin_and_measure(
        &mut self,
        task: &Task,
        report: &mut Report,
    ) -> Result<LoadedModel, TaskError> {
        let versions = self.resolver.resolve(task, Part::Model)?;
        let adapter = self.resolver.resolve_adapter(task)?;
        let mut load = self.begin(task, report);
        let demand = (load.measure(&versions, adapter.as_ref(), NO_PROGRESS)?).demand;
        let verdict = self.cache.judge_if_empty(&demand, Held::default())?;
        self.cache.publish();
        let context_length = match verdict.admit() {
            // The first GPU that holds the model decides.
            Err(refusal) if refusal.reason == Reason::InsufficientGpuMemory => 0,
            _ => verdict.admit_task(&task.model, report)?.context_length,
        };
        let revisions = (versions.commits()).revisions(adapter.as_ref().map(|it| &it.commit));
        Ok(LoadedModel::new(revisions, context_length))
    }

    /// What is learnt about the model goes in `report`, even if loading fails.
    pub fn load(&mut self, task: &Task, report: &mut Report) -> Result<Builtin<'_>, TaskError> {
        let outcome = self.begin(task, report).find().map(|model| {
            let revisions = (model.commits).revisions(model.adapter.as_ref().map(|it| &it.commit));
            let context_length = model.engine.context_length() as u64;
            report.model = Some(LoadedModel::new(revisions, context_length));
            report.shrunk_batch = model.engine.shrunk_batch().map(|requests| requests as u64);
            self.cache.activate(model);
        });
        self.cache.publish();
        if let Err(error) = &outcome {
            runtime_need::note(error, &mut self.resolver, task, report);
        }
        outcome.map(|()| Builtin::cached(&mut self.cache))
    }

    pub fn end_job(&mut self, job_uid: &str) {
        self.cache.end_job(job_uid);
        self.cache.publish();
    }

    fn begin<'a>(&'a mut self, task: &'a Task, report: &'a mut Report) -> Load<'a> {
        self.cache.set_policy(&task.model);
        Load {
            resolver: &mut self.resolver,
            cache: &mut self.cache,
            task,
            spec: &task.model,
            report,
        }
    }
}

impl<'a> Load<'a> {
    fn find(&mut self) -> Result<Resident, TaskError> {
        let variant = &self.spec.variant;
        let known = self.resolver.known(self.spec)?;
        if let Some(model) = known.and_then(|commits| self.cache.take(variant, &commits)) {
            return self.reuse(model);
        }
        let versions = self.resolver.resolve(self.task, Part::Model)?;
        let mut model = match self.cache.take(variant, &versions.commits()) {
            Some(model) => self.reuse(model)?,
            None => self.load(&versions)?,
        };
        model.named_at = Instant::now();
        Ok(model)
    }

    fn measure<'v>(
        &mut self,
        versions: &'v Versions,
        adapter: Option<&'v Version>,
        on_progress: OnProgress<'v>,
    ) -> Result<Measured<'v>, TaskError>
    where
        'a: 'v,
    {
        let quantization = (self.spec.variant.quantization.as_ref()).map(|it| it.as_str().parse());
        let quantization = quantization.transpose().map_err(ModelError::Load)?;
        let measured = Checkpoint::open(versions, quantization, &self.task.cancel, on_progress)?
            .measure(adapter, &self.cache.device, self.spec.sizing, NO_PROGRESS)?;
        check_workload(self.spec, &measured.outline)?;
        self.report.footprint = Some(measured.demand.footprint);
        Ok(measured)
    }

    /// No weights are fetched until the model is known to fit, and nothing is evicted until they are
    /// on disk. So a model that is misspelt, unsupported or too large costs the others nothing.
    fn load(&mut self, versions: &Versions) -> Result<Resident, TaskError> {
        self.report.start = Some(Start::Cold);
        self.cache.queue.report(&self.task.id, self.report.clone());

        let tier = Cell::new(Some(Tier::Disk));
        let on_download = |_: &str, _, _| tier.set(None);
        let adapter = self.resolver.resolve_adapter(self.task)?;
        let mut measured = self.measure(versions, adapter.as_ref(), &on_download)?;
        let (variant, demand) = (&self.spec.variant, measured.demand);
        self.check_fits(&demand, Held::default())?;
        measured.fetch()?;
        self.task.cancel.check()?;

        let checkpoint = &mut measured.checkpoint;
        let old = (self.cache).take_overwritable(variant, &measured.outline, &demand)?;
        let (engine, capacity) = if let Some(old) = old {
            (self.overwrite(checkpoint, old)?, None)
        } else {
            if self.cache.has_lineage_of(variant) {
                checkpoint.check()?;
            }
            let on_device = self.cache.queue.on_device();
            self.cache.drop_revisions_of(variant);
            let capacity = self.free_memory(&demand, Held::default())?;
            self.cache.publish();
            drop(on_device);
            let _on_device = self.on_device_unless_pvc(&[Part::Model, Part::Blend]);
            let device = self.cache.device.clone();
            let engine = self.retry_evicting(|| checkpoint.load(&device))?;
            (engine, Some(capacity))
        };
        self.report.in_place = capacity.is_none();
        let mut model = Resident {
            engine,
            variant: variant.clone(),
            commits: versions.commits(),
            named_at: Instant::now(),
            demand: measured.base_demand,
            cache_locks: measured.checkpoint.into_cache_locks(),
            adapter: None,
        };
        let outcome = match capacity {
            Some(capacity) => self.start(&mut model, measured.adapter, capacity),
            None => self.wake(&mut model, measured.adapter),
        };
        self.finish(model, outcome, tier.get())
    }

    /// `old` goes back in the cache if the new weights are refused before any is written.
    fn overwrite(&mut self, new: &mut Checkpoint, mut old: Resident) -> Result<Engine, ModelError> {
        let _on_device = self.on_device_unless_pvc(&[Part::Model, Part::Blend]);
        let (outcome, has_written) = new.overwrite(&mut old.engine);
        if let Err(error) = outcome {
            if !has_written {
                self.cache.put(old);
            }
            return Err(error);
        }
        tracing::info!(model = %old.variant, revision = %old.commits.model, "replaced in place");
        Ok(old.engine)
    }

    fn reuse(&mut self, mut model: Resident) -> Result<Resident, TaskError> {
        let tier = model.tier();
        self.report.start = Some(match tier {
            Tier::Gpu => Start::Warm,
            _ => Start::Cold,
        });
        let outcome = self.switch_adapter(&mut model);
        self.finish(model, outcome, Some(tier))
    }

    /// After an error the model goes back in the cache, unless the device may have damaged it.
    fn finish(
        &mut self,
        model: Resident,
        outcome: Result<(), TaskError>,
        loaded_from: Option<Tier>,
    ) -> Result<Resident, TaskError> {
        let Err(error) = outcome else {
            self.report.loaded_from = loaded_from;
            return Ok(model);
        };
        if error.device_error().is_none() {
            self.cache.put(model);
        }
        Err(error)
    }

    /// Wakes a model that is in memory, with the task's adapter in place of its last one.
    fn switch_adapter(&mut self, model: &mut Resident) -> Result<(), TaskError> {
        let outline = model.engine.outline();
        check_workload(self.spec, outline)?;
        let repository = self.spec.adapter.as_ref().map(ModelUri::repository);
        let held =
            (model.adapter.as_ref()).filter(|it| Some(&it.repository) == repository.as_ref());
        let held = held.map(|adapter| &adapter.commit);
        if held.is_some() && held == pinned_commit(self.spec, Part::Adapter)?.as_ref() {
            return self.wake(model, None);
        }
        let version = self.resolver.resolve_adapter(self.task)?;
        if held.is_some() && held == version.as_ref().map(|version| &version.commit) {
            return self.wake(model, None);
        }

        let (device, cancel) = (&self.cache.device, &self.task.cancel);
        let adapter = Adapter::measure(version.as_ref(), outline, device, cancel, NO_PROGRESS)?;
        if let Some(adapter) = &adapter {
            self.cache.queue.report(&self.task.id, self.report.clone());
            let demand =
                (model.demand.sized(self.spec.sizing)).with_adapter(Some(adapter.footprint));
            self.report.footprint = Some(demand.footprint);
            model.engine.rest();
            self.check_fits(&demand, model.held())?;
            adapter.files.fetch()?;
        }
        model.remove_adapter();
        self.wake(model, adapter)
    }

    /// `adapter` is one to load, on a model that has none.
    fn wake(&mut self, model: &mut Resident, adapter: Option<Adapter>) -> Result<(), TaskError> {
        let sizing = self.spec.sizing;
        let demand = (model.demand_with_adapter().sized(sizing))
            .with_adapter(adapter.as_ref().map(|adapter| adapter.footprint));
        self.report.footprint = Some(demand.footprint);
        model.touch_files();

        let on_device = self.cache.queue.on_device();
        // A batch that has shrunk gets its whole size again by starting afresh.
        let is_ready = model.engine.is_awake() && model.engine.shrunk_batch().is_none();
        if is_ready && model.demand.footprint.sizing == sizing && adapter.is_none() {
            self.cache.free_slot();
            return Ok(());
        }
        model.engine.rest();
        let capacity = self.free_memory(&demand, model.held())?;
        model.demand = model.demand.sized(sizing);
        drop(on_device);
        self.start(model, adapter, capacity)
    }

    /// Loads the adapter, and allocates the KV cache.
    fn start(
        &mut self,
        model: &mut Resident,
        adapter: Option<Adapter>,
        capacity: Room,
    ) -> Result<(), TaskError> {
        if let Some((mut adapter, uri)) = adapter.zip(self.spec.adapter.as_ref()) {
            let _on_device = self.on_device_unless_pvc(&[Part::Adapter]);
            self.retry_evicting(|| adapter.load(&mut model.engine))?;
            tracing::info!(model = %model.variant, adapter = %uri, "loaded an adapter");
            model.adapter = Some(ResidentAdapter {
                repository: uri.repository(),
                commit: adapter.files.version.commit.clone(),
                footprint: adapter.footprint,
                cache_lock: adapter.files.into_cache_lock(),
            });
        }
        let _on_device = self.cache.queue.on_device();
        model.engine.resize(capacity);
        Ok(model.engine.wake_freeing(&mut || self.cache.evict())?)
    }

    /// Refuses a model that would not fit even alone. `own` is what it holds already.
    fn check_fits(&mut self, demand: &Demand, own: Held) -> Result<Room, TaskError> {
        (self.cache.judge_if_empty(demand, own)?).admit_task(self.spec, self.report)
    }

    fn free_memory(&mut self, demand: &Demand, own: Held) -> Result<Room, TaskError> {
        self.check_fits(demand, own)?;
        (self.cache.free_memory(demand, own)?).admit_task(self.spec, self.report)
    }

    /// Repeats `load` for as long as it runs out of memory and there is a model to evict.
    fn retry_evicting<T>(
        &mut self,
        mut load: impl FnMut() -> Result<T, ModelError>,
    ) -> Result<T, ModelError> {
        loop {
            match load() {
                Err(ModelError::Load(LoadError::Device(DeviceError::OutOfMemory { .. })))
                    if self.cache.evict() => {}
                loaded => return loaded,
            }
        }
    }

    /// Weights on a PVC are read while they are uploaded, so a hang may be the volume's fault.
    fn on_device_unless_pvc(&self, parts: &[Part]) -> Option<OnDevice<'static>> {
        let is_on_pvc = |&part| self.spec.uri(part).and_then(ModelUri::pvc).is_some();
        (!parts.iter().any(is_on_pvc)).then(|| self.cache.queue.on_device())
    }
}

fn check_workload(spec: &ModelSpec, model: &Outline) -> Result<(), TaskError> {
    let problem = match (spec.workload, model.is_encoder()) {
        (None, _) | (Some(Workload::LlmInference), false) | (Some(Workload::Embedding), true) => {
            return Ok(());
        }
        (Some(Workload::LlmInference), true) => {
            "makes embeddings and writes no text; set spec.workload to Embedding"
        }
        (Some(Workload::ImageGeneration | Workload::VideoGeneration), _) => {
            "needs a runtime for this workload; set spec.runtime"
        }
        (Some(Workload::Embedding), false) => {
            "writes text and makes no embeddings; choose a sentence-transformers model of the \
             BERT family, or leave spec.workload out"
        }
    };
    let message = format!("{} {problem}", spec.variant.uri);
    Err(TaskError::new(Reason::UnsupportedModel, message))
}

/// A container may be shown other GPUs too, so its own is found by UUID and never by position.
fn open_gpu(uuid: &str) -> Result<Device, DeviceError> {
    let visible = Device::cuda_uuids()?;
    let is_ours = |other: &String| other.eq_ignore_ascii_case(uuid);
    let ordinal = visible.iter().position(is_ours).ok_or_else(|| {
        let visible = visible.join(", ");
        DeviceError::NoDriver(format!("it is not among the container's GPUs [{visible}]"))
    })?;
    Device::cuda(ordinal)
}

/// Only `CudaContextLost` counts against the GPU's health.
fn cannot_open(uuid: &str, error: &DeviceError) -> Failure {
    let (reason, why) = match error {
        DeviceError::NoDriver(_) => (
            Reason::WorkerNotStarted,
            format!("{error}; check the chart's devices.injection and devices.runtimeClassName"),
        ),
        DeviceError::OutOfMemory { detail, .. } => (
            Reason::InsufficientGpuMemory,
            format!("{detail}; stop the other processes that fill it"),
        ),
        _ => (Reason::CudaContextLost, error.to_string()),
    };
    Failure::new(reason, format!("cannot use {uuid}: {why}"))
}
