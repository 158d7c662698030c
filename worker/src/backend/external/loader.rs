//! Gives a task a server for its model: the one that is awake, one that sleeps, or a new one.

use std::cell::Cell;
use std::path::PathBuf;

use warmset_core::{Failure, LoadedModel, Placeholder, Reason, Report, Serving, Start, Tier};
use warmset_engine::Sampling;
use warmset_hub::{CacheLock, Files, Part};
use warmset_wire::Device;

use super::adapter::Adapter;
use super::gpus::Gpus;
use super::launch::Launch;
use super::plan::{Plan, Planner};
use super::pool::Pool;
use super::resident::Resident;
use super::supervisor::Supervisor;
use super::{compile_cache, parsers};
use crate::admission::Verdict;
use crate::backend::architecture::Architecture;
use crate::backend::builtin;
use crate::backend::resolver::{Resolver, Versions, pinned_commit};
use crate::task::{ModelSpec, Task, TaskError, TaskQueue};

pub struct Loader {
    devices: Vec<Device>,
    cache_dir: PathBuf,
    resolver: Resolver,
    queue: &'static TaskQueue,
    pool: Pool,
}

impl Loader {
    pub fn open(
        devices: &[Device],
        cache_dir: PathBuf,
        resolver: Resolver,
        queue: &'static TaskQueue,
    ) -> Result<Self, Failure> {
        let _on_device = queue.on_device();
        Ok(Self {
            pool: Pool::new(Gpus::open(devices)?, queue),
            devices: devices.to_vec(),
            cache_dir,
            resolver,
            queue,
        })
    }

    pub fn measure(&mut self, task: &Task, report: &mut Report) -> Result<LoadedModel, TaskError> {
        let versions = self.resolver.resolve(task, Part::Whole)?;
        let (spec, commits) = (&task.model, versions.commits());
        let adapter = self.resolver.resolve_adapter(task)?;
        self.pool.refresh();
        let mut files = versions.model.open(&task.cancel, &|_, _, _| {})?;
        let (plan, verdict) = self.plan(spec, &mut files, report)?;
        let resident = self.pool.find(spec).filter(|it| it.commits == commits);
        let context_length = match (resident, verdict.admit()) {
            (Some(resident), _) => resident.plan.context_length,
            // The first GPU that holds the model decides.
            (None, Err(refusal)) if refusal.reason == Reason::InsufficientGpuMemory => None,
            (None, _) => verdict
                .admit_task(spec, report)
                .map(|_| plan.context_length)?,
        };
        let context_length = context_length.unwrap_or(0);
        let revisions = commits.revisions(adapter.as_ref().map(|it| &it.commit));
        Ok(LoadedModel::new(revisions, context_length))
    }

    /// What is learnt about the model goes in `report`, even if loading fails.
    pub fn load(&mut self, task: &Task, report: &mut Report) -> Result<&mut Supervisor, TaskError> {
        self.pool.refresh();
        let outcome = self.find(task, report);
        self.pool.refresh();
        outcome?;
        let Some(resident) = &mut self.pool.awake else {
            let message = "the server ended as soon as it was ready";
            return Err(TaskError::new(Reason::RuntimeCrashed, message));
        };
        resident.cache_locks.iter().for_each(CacheLock::renew);
        report.model = Some(resident.loaded_model());
        report.footprint = resident.footprint(&task.model);
        Ok(&mut resident.supervisor)
    }

    pub fn refresh(&mut self) {
        self.pool.refresh();
    }

    fn find(&mut self, task: &Task, report: &mut Report) -> Result<(), TaskError> {
        let held = self.pool.find(&task.model).map(|it| it.commits.clone());
        if held.is_none() || held != self.resolver.known(&task.model)? {
            let versions = self.resolver.resolve(task, Part::Whole)?;
            if held != Some(versions.commits()) {
                return self.start(task, &versions, report);
            }
        }
        let is_current = self.has_current_adapter(task)?;
        let tier = is_current.then(|| self.pool.activate(task)).transpose()?;
        let Some(tier) = tier.flatten() else {
            let versions = self.resolver.resolve(task, Part::Whole)?;
            return self.start(task, &versions, report);
        };
        let start = if tier == Tier::Gpu {
            Start::Warm
        } else {
            Start::Cold
        };
        (report.start, report.loaded_from) = (Some(start), Some(tier));
        Ok(())
    }

    /// Whether the server that suits the task has the revision of the adapter that the task needs.
    fn has_current_adapter(&self, task: &Task) -> Result<bool, TaskError> {
        let held = (self.pool.find(&task.model)).and_then(|it| it.adapter_commit.clone());
        Ok(held == pinned_commit(&task.model, Part::Adapter)?
            || held == self.resolver.resolve_adapter(task)?.map(|it| it.commit))
    }

    /// Sizes a server as if it were alone, so that the other models do not change a job's context.
    fn plan(
        &mut self,
        spec: &ModelSpec,
        files: &mut Files,
        report: &mut Report,
    ) -> Result<(Plan, Verdict), TaskError> {
        let (file_bytes, architecture) = (
            files.size_bytes()?,
            Architecture::read(files, &spec.variant.uri)?,
        );
        let supply = self.pool.supply_if_empty()?;
        let planner = Planner {
            spec,
            serving: serving(spec)?,
            architecture,
            file_bytes,
            devices: self.devices.len(),
            usable_bytes: supply.gpu_usable_bytes(),
        };
        // If the operator guessed the number of GPUs, the heads let it choose a better one.
        let plan = (planner.plan()).inspect_err(|_| report.footprint = planner.footprint(None))?;
        report.footprint = plan.footprint;
        Ok((plan, Verdict::new(&plan.demand, supply)))
    }

    /// No weights are fetched until the model is known to fit, and the awake server is not disturbed
    /// until they are on disk.
    fn start(
        &mut self,
        task: &Task,
        versions: &Versions,
        report: &mut Report,
    ) -> Result<(), TaskError> {
        let (spec, serving) = (&task.model, serving(&task.model)?);
        report.start = Some(Start::Cold);
        self.queue.report(&task.id, report.clone());

        let tier = Cell::new(Some(Tier::Disk));
        let on_download = |_: &str, _, _| tier.set(None);
        let mut files = versions.model.open(&task.cancel, &on_download)?;
        let (plan, verdict) = self.plan(spec, &mut files, report)?;
        verdict.admit_task(spec, report)?;
        // An adapter is small, so a bad one is found before the model is fetched.
        let adapter_version = self.resolver.resolve_adapter(task)?;
        let adapter_files =
            (adapter_version.as_ref()).map(|it| it.open(&task.cancel, &|_, _, _| {}));
        let mut adapter_files = adapter_files.transpose()?;
        let adapter = adapter_files.as_mut().map(Adapter::fetch).transpose()?;
        let model_path = files.read(|path| Ok(path.to_owned()))?;
        (adapter_files.iter_mut()).try_for_each(|files| Adapter::check(files, &model_path))?;

        // The server may well run a model whose files the built-in engine cannot read.
        let sampling = warmset_engine::recommended_sampling(&model_path).unwrap_or_else(|error| {
            tracing::warn!("the model's own sampling settings are not used: {error}");
            Sampling::default()
        });
        let needs_runtime = builtin::cannot_run(&model_path);
        let (compile_cache, compile_lock) =
            compile_cache::open(&self.cache_dir, &serving.spec).unzip();
        let launch = Launch {
            runtime: serving.spec.clone(),
            devices: self.devices.clone(),
            parsers: parsers::choose(serving, &model_path),
            adapter,
            model_path,
            sampling,
            context_length: plan.context_length,
            quantization: spec.variant.quantization.clone(),
            components: serving.components,
            cpu_kv_cache_bytes: plan.cpu_kv_cache_bytes,
            compile_cache,
            may_sleep: may_sleep(serving, &verdict),
            // These depend on what the sleeping servers keep.
            concurrency: 0,
            budget: None,
        };
        let (supervisor, host_need_bytes) = self.launch(launch, &plan, task, report)?;
        // A folder on a PVC may have been overwritten while the server read it.
        let mut cache_locks = Vec::from_iter(compile_lock);
        for mut files in adapter_files.into_iter().chain([files]) {
            (files.read(|_| Ok(()))).map_err(|error| files.version.blame(error))?;
            cache_locks.extend(files.into_cache_lock());
        }
        report.loaded_from = tier.get();
        self.pool.awake = Some(Resident {
            supervisor,
            spec: spec.clone(),
            commits: versions.commits(),
            adapter_commit: adapter_version.map(|it| it.commit),
            plan,
            needs_runtime,
            host_need_bytes,
            awake_bytes: Vec::new(),
            has_slept: false,
            cache_locks,
        });
        Ok(())
    }

    /// Returns the running server and the host memory that it needs. A lack of memory counts against
    /// a model only if it had the worker to itself.
    fn launch(
        &mut self,
        mut launch: Launch,
        plan: &Plan,
        task: &Task,
        report: &mut Report,
    ) -> Result<(Supervisor, u64), TaskError> {
        loop {
            let verdict = self.pool.make_room(task, &plan.demand)?;
            verdict.admit_task(&task.model, report)?;
            launch.budget = verdict.budget();
            launch.concurrency = plan.concurrency(launch.budget);
            match Supervisor::start(launch.clone(), self.queue, &task.cancel, report) {
                Err(TaskError::Failed(failure))
                    if matches!(
                        failure.reason,
                        Reason::CudaOutOfMemory | Reason::HostOutOfMemory
                    ) && self.pool.stop_sleepers() =>
                {
                    tracing::warn!("stopped the sleeping servers to try again after {failure}");
                    report.runtime_fault = None;
                }
                started => return Ok((started?, verdict.host_need_bytes())),
            }
        }
    }
}

/// On a CPU or with unified memory, the weights have nowhere else to go. A server that offloads has
/// taken the host memory already.
fn may_sleep(serving: &Serving, verdict: &Verdict) -> bool {
    serving.spec.sleep.is_some()
        && serving.spec.takes(Placeholder::Sleep)
        && verdict.supply.gpu.is_some_and(|gpu| !gpu.is_unified)
        && verdict.budget().is_some_and(|it| it.offload_bytes == 0)
}

fn serving(spec: &ModelSpec) -> Result<&Serving, Failure> {
    let message = "a runtime's worker was given a task with no runtime";
    (spec.runtime.as_deref()).ok_or_else(|| Failure::new(Reason::WorkerNotStarted, message))
}
