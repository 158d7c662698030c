//! Gets a task its model in a runtime's server. There is one server at a time, and to evict is to stop it.

mod prompts;

use std::cell::Cell;
use std::time::Instant;

use warmset_core::{
    Failure, Footprint, LoadedModel, ModelUri, PromptResult, Reason, Report, ResidentModel,
    Revisions, Serving, Start, Tier, Variant, Work,
};
use warmset_engine::Sampling;
use warmset_hub::{CacheLock, Commit, ModelError, ModelStore, Part, Version};
use warmset_wire::Device;

use super::attempt::Attempt;
use super::failure::Interruption;
use super::feed::Feed;
use super::host::Host;
use super::ledger::{Ledger, Task};
use super::pins::{Pin, REVISION_LIFETIME};
use crate::runtime::{Ended, Launch, Meter, Service, Stopped, max_offload_bytes};

pub struct Outside {
    device: Device,
    store: ModelStore,
    ledger: &'static Ledger,
    meter: Meter,
    held: Option<Held>,
}

struct Held {
    service: Service,
    variant: Variant,
    commit: Commit,
    /// When its URI was last seen to stand for `commit`.
    resolved_at: Option<Instant>,
    stated_bytes: Option<u64>,
    footprint: Option<Footprint>,
    /// What the device had free before the server started.
    free_before_bytes: u64,
    /// The most that it has been seen to hold.
    bytes: u64,
    claim: Option<CacheLock>,
}

impl Host for Outside {
    type Answerer = Service;

    fn measure(&mut self, task: &Task, report: &mut Report) -> Result<LoadedModel, Interruption> {
        let version = self.pin(task, None)?;
        let files = version.open(&task.cancel, &|_, _, _| {});
        let bytes = (files.and_then(|files| files.size_bytes())).map_err(failed(task))?;
        report.footprint = footprint(&task.work, bytes)?;
        Ok(loaded(&task.work, &version.commit))
    }

    fn acquire(&mut self, task: &Task, report: &mut Report) -> Result<(), Interruption> {
        let outcome = self.find(task, report);
        self.rest();
        if let (Ok(()), Some(held)) = (&outcome, &self.held) {
            held.claim.iter().for_each(CacheLock::renew);
            report.model = Some(loaded(&task.work, &held.commit));
            report.footprint = held.footprint.or_else(|| held.measured(&task.work));
        }
        outcome.and_then(|()| match self.held {
            Some(_) => Ok(()),
            None => Err(failure(
                Reason::RuntimeCrashed,
                "the server ended as soon as it was ready",
            )),
        })
    }

    fn answerer(&mut self) -> &mut Service {
        &mut self.held.as_mut().expect("a model was acquired").service
    }

    fn step(&mut self, task: &Task, report: &mut Report) -> Result<Vec<Ended>, Interruption> {
        let service = self.answerer();
        let stepped = service.step(&task.cancel);
        report.shrunk_batch = service.shrunk_batch().map(|requests| requests as u64);
        if let Some(fault) = service.take_fault() {
            report.runtime_fault = Some(fault.into());
        }
        stepped.map_err(|stopped| {
            self.ledger.set_residency(Vec::new(), 0);
            interruption(stopped, report)
        })
    }

    fn generate(
        &mut self,
        attempt: &mut Attempt,
        feed: &Feed,
        results: &mut Vec<PromptResult>,
    ) -> Result<(), Interruption> {
        prompts::generate(attempt, self, feed, results)
    }

    /// Says what the server holds now, and forgets one that has died.
    fn rest(&mut self) {
        self.held.take_if(|held| !held.service.is_running());
        let Some(held) = &mut self.held else {
            return self.ledger.set_residency(Vec::new(), 0);
        };
        let bytes = match self.device {
            Device::Cpu => held.service.resident_set_bytes(),
            Device::Gpu { .. } => (self.meter.read().ok())
                .map(|now| held.free_before_bytes.saturating_sub(now.free_bytes)),
        };
        // Each change is a write to the API server.
        let bytes = bytes.unwrap_or(0);
        if bytes > held.bytes + held.bytes / 20 {
            held.bytes = bytes;
        }
        let model = ResidentModel {
            uri: held.variant.uri.clone(),
            quantization: held.variant.quantization.clone(),
            blend: None,
            runtime: held.variant.runtime.clone(),
            revision: held.commit.to_string(),
            tier: Tier::Gpu,
            bytes: held.bytes,
            namespace: None,
        };
        self.ledger.set_residency(vec![model], held.bytes);
    }
}

impl Outside {
    pub fn open(
        device: &Device,
        store: ModelStore,
        ledger: &'static Ledger,
    ) -> Result<Self, Failure> {
        let _on_device = ledger.on_device();
        Ok(Self {
            meter: Meter::open(device)?,
            device: device.clone(),
            store,
            ledger,
            held: None,
        })
    }

    fn find(&mut self, task: &Task, report: &mut Report) -> Result<(), Interruption> {
        let work = &task.work;
        let pinned = Pin::of(work)?.map(|pin| pin.weights.model);
        let mut held = self.held.as_mut().filter(|held| held.suits(work));
        held.take_if(|held| !held.service.is_running());
        let is_known = |held: &Held| match (&pinned, &work.model) {
            (Some(commit), _) => *commit == held.commit,
            (None, ModelUri::Hub(_)) => held
                .resolved_at
                .is_some_and(|at| at.elapsed() < REVISION_LIFETIME),
            (None, ModelUri::Stored(_)) => false,
        };
        if !held.as_deref().is_some_and(is_known) {
            let version = self
                .store
                .pin(Part::Whole, &work.model, pinned.as_ref(), &task.cancel);
            let version = version.map_err(failed(task))?;
            let resolved_at = pinned.is_none().then(Instant::now);
            match held.filter(|held| held.commit == version.commit) {
                Some(held) => held.resolved_at = resolved_at,
                None => return self.load(task, &version, resolved_at, report),
            }
        }
        (report.start, report.loaded_from) = (Some(Start::Warm), Some(Tier::Gpu));
        Ok(())
    }

    /// No weights are fetched until the model is known to fit, and the running server is not stopped
    /// until they are on disk.
    fn load(
        &mut self,
        task: &Task,
        version: &Version,
        resolved_at: Option<Instant>,
        report: &mut Report,
    ) -> Result<(), Interruption> {
        let (work, serving) = (&task.work, serving(&task.work)?);
        report.start = Some(Start::Cold);
        self.ledger.report(&task.id, report.clone());

        let source = Cell::new(Some(Tier::Disk));
        let on_download = |_: &str, _, _| source.set(None);
        let mut files = (version.open(&task.cancel, &on_download)).map_err(failed(task))?;
        let footprint = footprint(work, files.size_bytes().map_err(failed(task))?)?;
        report.footprint = footprint;
        let mut admit = |outside: &Self| {
            let own_bytes = outside.held.as_ref().map_or(0, |held| held.bytes);
            let reading = outside
                .meter
                .read()
                .map_err(Interruption::Failed)?
                .after_freeing(own_bytes);
            let may_offload = serving.offloads && serving.spec.can_offload();
            let budget = reading.admit(footprint.as_ref(), may_offload.then(max_offload_bytes));
            let budget = budget.map_err(|refusal| {
                if refusal.reason == Reason::InsufficientGpuMemory {
                    report.usable_bytes = Some(reading.free_bytes);
                }
                failure(
                    refusal.reason,
                    &format!("cannot load {}: {}", work.model, refusal.message),
                )
            })?;
            Ok::<_, Interruption>((budget, reading.free_bytes))
        };
        self.rest();
        admit(self)?;
        let model_path = (files.read(|path| Ok(path.to_owned()))).map_err(failed(task))?;
        self.held = None;
        self.rest();
        let (budget, free_before_bytes) = admit(self)?;

        // The server may well run a model whose files the built-in engine cannot read.
        let sampling = warmset_engine::recommended_sampling(&model_path).unwrap_or_else(|error| {
            tracing::warn!("the model's own sampling settings are not used: {error}");
            Sampling::default()
        });
        let launch = Launch {
            runtime: serving.spec.clone(),
            device: self.device.clone(),
            model_path,
            sampling,
            context_length: work.sizing.context_length,
            quantization: work.quantization.clone(),
            components: serving.components,
            budget,
        };
        let service = Service::start(launch, &task.cancel);
        let service = service.map_err(|stopped| interruption(stopped, report))?;
        // A folder on a claim may have been overwritten while the server read it.
        files.read(|_| Ok(())).map_err(failed(task))?;
        report.loaded_from = source.get();
        self.held = Some(Held {
            service,
            variant: work.variant(),
            commit: version.commit.clone(),
            resolved_at,
            stated_bytes: work.sizing.gpu_memory_bytes,
            footprint,
            free_before_bytes,
            bytes: 0,
            claim: files.into_cache_lock(),
        });
        Ok(())
    }

    fn pin(&self, task: &Task, wanted: Option<&Commit>) -> Result<Version, Interruption> {
        (self
            .store
            .pin(Part::Whole, &task.work.model, wanted, &task.cancel))
        .map_err(failed(task))
    }
}

impl Held {
    /// Whether the task would start the same server, if its model's files are the same.
    fn suits(&self, work: &Work) -> bool {
        let launch = &self.service.launch;
        work.runtime.as_ref().is_some_and(|serving| {
            serving.spec == launch.runtime
                && serving.components.chosen().eq(launch.components.chosen())
        }) && self.variant.key() == work.model_key()
            && work.sizing.context_length == launch.context_length
            && work.sizing.gpu_memory_bytes == self.stated_bytes
    }

    /// Host memory says nothing of what it would take of a GPU.
    fn measured(&self, work: &Work) -> Option<Footprint> {
        self.service.launch.budget.map(|_| Footprint {
            weight_bytes: self.bytes,
            sizing: work.sizing,
            ..Footprint::default()
        })
    }
}

/// `None` if it is known only once the server has run.
fn footprint(work: &Work, file_bytes: u64) -> Result<Option<Footprint>, Interruption> {
    let rule = serving(work)?.spec.footprint.clone().unwrap_or_default();
    let stated = work.sizing.gpu_memory_bytes.map(|_| [0, 0]);
    let terms = rule.terms(file_bytes).or(stated);
    Ok(terms.map(|[weight_bytes, workspace_bytes]| Footprint {
        weight_bytes,
        workspace_bytes,
        sizing: work.sizing,
        ..Footprint::default()
    }))
}

fn loaded(work: &Work, commit: &Commit) -> LoadedModel {
    let revisions = Revisions {
        model: commit.to_string(),
        blend: None,
        adapter: None,
    };
    LoadedModel::new(revisions, work.sizing.context_length.unwrap_or(0))
}

fn serving(work: &Work) -> Result<&Serving, Interruption> {
    let stray = || {
        failure(
            Reason::WorkerNotStarted,
            "a runtime's worker was given a task with no runtime",
        )
    };
    work.runtime.as_deref().ok_or_else(stray)
}

fn interruption(stopped: Stopped, report: &mut Report) -> Interruption {
    match stopped {
        Stopped::Cancelled => Interruption::Cancelled,
        Stopped::Failed(fault) => {
            Interruption::Failed(report.runtime_fault.insert(fault.into()).failure())
        }
    }
}

fn failure(reason: Reason, message: &str) -> Interruption {
    Interruption::Failed(Failure::new(reason, message))
}

fn failed(task: &Task) -> impl Fn(ModelError) -> Interruption {
    |error| Interruption::from_model(&task.work.model, error)
}
