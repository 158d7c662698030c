//! Gets a task its model, from the quickest tier that has it, and keeps it running.
//!
//! ```text
//! in memory ──────────────────────────────────────────────▶ wake ─┐
//! another revision is on the device ─▶ check ─▶ overwrite ─▶ wake ─┼─▶ adapter ─▶ start
//! neither ─────────────────────────▶ make room ─▶ load ───────────┘
//! ```

mod loading;
mod prompts;
mod waking;

use std::time::Instant;

use warmset_core::{
    Failure, LoadedModel, ModelUri, PromptResult, Reason, Report, Variant, Work, Workload,
};
use warmset_engine::{Device, Engine, Finished, Outline, Quantization, Room};
use warmset_hub::{Commit, ModelError, ModelStore, Part, Version};

use super::attempt::Attempt;
use super::failure::Interruption;
use super::feed::Feed;
use super::host::Host;
use super::ledger::{Ledger, Task};
use super::pins::{Pin, REVISION_LIFETIME};
use super::resident::Resident;
use super::shelf::Shelf;
use crate::admission::{Demand, Held, Verdict};
use crate::models::{Commits, Versions};

pub struct Residency<'a> {
    device: Device,
    store: ModelStore,
    ledger: &'a Ledger,
    shelf: Shelf,
}

impl Host for Residency<'_> {
    type Answerer = Engine;

    fn measure(&mut self, task: &Task, report: &mut Report) -> Result<LoadedModel, Interruption> {
        let quantization = quantization(&task.work)?;
        let versions = self.pin(task, None)?;
        let adapter = self.pin_adapter(task, None)?;
        let model = versions.open(quantization, &task.cancel, &|_, _, _| {});
        let outline = (model.and_then(|mut model| model.outline())).map_err(failed(task))?;
        let demand = self.demand(task, &outline)?;
        let measured = self.measure_adapter(task, adapter.as_ref(), &outline)?;
        let demand = demand.with_adapter(measured.map(|adapter| adapter.footprint));
        report.footprint = Some(demand.footprint);
        let verdict = self.shelf.judge_if_emptied(&demand, Held::default())?;
        self.announce();
        let context_length = match verdict.admit() {
            Ok(room) => room.context_length,
            // The first GPU that holds the model decides.
            Err(refusal) if refusal.reason == Reason::InsufficientGpuMemory => 0,
            Err(refusal) => return Err(refused(task, refusal)),
        };
        let adapter = adapter.as_ref().map(|adapter| &adapter.commit);
        let revisions = versions.commits().revisions(adapter);
        Ok(LoadedModel::new(revisions, context_length))
    }

    fn acquire(&mut self, task: &Task, report: &mut Report) -> Result<(), Interruption> {
        let outcome = self.find(task, report).map(|resident| {
            let adapter = resident.adapter.as_ref().map(|adapter| &adapter.commit);
            let context_length = resident.engine.context_length() as u64;
            let revisions = resident.commits.revisions(adapter);
            report.model = Some(LoadedModel::new(revisions, context_length));
            note_shrinking(&resident.engine, report);
            self.shelf.put_acquired(resident);
        });
        self.announce();
        outcome
    }

    fn keep_for_job(&mut self, task: &Task) {
        self.shelf.keep_newest_for(&task.work);
    }

    fn end_job(&mut self, job_uid: &str) {
        self.shelf.end_job(job_uid);
        self.announce();
    }

    fn answerer(&mut self) -> &mut Engine {
        self.shelf.newest()
    }

    /// If memory runs out, idle models go, and then the batch shrinks.
    fn step(&mut self, task: &Task, report: &mut Report) -> Result<Vec<Finished>, Interruption> {
        let _on_device = self.ledger.on_device();
        let mut running = self.shelf.take_newest();
        let mut ran_out = false;
        let stepped = running.engine.step_freeing(&mut || {
            ran_out = true;
            self.shelf.evict(task)
        });
        note_shrinking(&running.engine, report);
        self.shelf.put(running);
        if ran_out {
            tracing::warn!(task = %task.id, "the device ran out of memory");
            self.announce();
        }
        Ok(stepped?)
    }

    fn generate(
        &mut self,
        attempt: &mut Attempt,
        feed: &Feed,
        results: &mut Vec<PromptResult>,
    ) -> Result<(), Interruption> {
        prompts::generate(attempt, self, feed, results)
    }
}

impl<'a> Residency<'a> {
    pub fn new(device: Device, store: ModelStore, ledger: &'a Ledger) -> Self {
        Self {
            shelf: Shelf::new(device.clone()),
            device,
            store,
            ledger,
        }
    }

    fn announce(&self) {
        (self.ledger).set_residency(self.shelf.list(), self.shelf.device_bytes());
    }

    fn find(&mut self, task: &Task, report: &mut Report) -> Result<Resident, Interruption> {
        let (variant, pin) = (task.work.variant(), Pin::of(&task.work)?);
        let (pinned, pinned_adapter) =
            pin.map_or((None, None), |pin| (Some(pin.weights), pin.adapter));
        let pinned_adapter = pinned_adapter.as_ref();
        let known = pinned.clone().or_else(|| self.recent_commits(&variant));
        if let Some(resident) = known.and_then(|commits| self.shelf.take(&variant, &commits)) {
            return self.resume(task, resident, pinned_adapter, report);
        }

        let versions = self.pin(task, pinned.as_ref())?;
        let now = Instant::now();
        let resident = match self.shelf.take(&variant, &versions.commits()) {
            Some(resident) => self.resume(task, resident, pinned_adapter, report)?,
            None => self.load(task, &versions, pinned_adapter, report)?,
        };
        Ok(Resident {
            resolved_at: pinned.is_none().then_some(now),
            named_at: now,
            ..resident
        })
    }

    /// A folder's files are looked at for each job, so that one overwritten is never served stale.
    fn recent_commits(&self, variant: &Variant) -> Option<Commits> {
        let held = self.shelf.named(variant)?;
        let is_recent = held.resolved_at?.elapsed() < REVISION_LIFETIME;
        let blend = variant.blend.iter().map(|blend| &blend.uri);
        let is_on_hub = (blend.chain([&variant.uri])).all(|uri| matches!(uri, ModelUri::Hub(_)));
        (is_recent && is_on_hub).then(|| held.commits.clone())
    }

    fn pin(&self, task: &Task, wanted: Option<&Commits>) -> Result<Versions, Interruption> {
        let pin = |part, uri, wanted| {
            (self.store.pin(part, uri, wanted, &task.cancel)).map_err(failed(task))
        };
        let model = pin(Part::Model, &task.work.model, wanted.map(|it| &it.model))?;
        let wanted = wanted.and_then(|it| it.blend.as_ref());
        let blend = match &task.work.blend {
            Some(blend) => Some((pin(Part::Blend, &blend.uri, wanted)?, blend.alpha)),
            None => None,
        };
        Ok(Versions { model, blend })
    }

    fn pin_adapter(
        &self,
        task: &Task,
        wanted: Option<&Commit>,
    ) -> Result<Option<Version>, Interruption> {
        let pin = |uri| self.store.pin(Part::Adapter, uri, wanted, &task.cancel);
        (task.work.adapter.as_ref().map(pin).transpose()).map_err(failed(task))
    }

    /// What the model alone needs, if it is of the kind that the task is for.
    fn demand(&self, task: &Task, model: &Outline) -> Result<Demand, Interruption> {
        check_workload(&task.work, model)?;
        Ok(Demand::measure(&self.device, model)?.sized(task.work.sizing))
    }

    /// `own` is what the model holds already.
    fn make_room(
        &mut self,
        task: &Task,
        demand: &Demand,
        own: Held,
        report: &mut Report,
    ) -> Result<Room, Interruption> {
        admit(task, &self.shelf.judge_if_emptied(demand, own)?, report)?;
        admit(task, &self.shelf.make_room(task, demand, own)?, report)
    }
}

fn failed(task: &Task) -> impl Fn(ModelError) -> Interruption {
    |error| Interruption::from_model(&task.work.model, error)
}

fn quantization(work: &Work) -> Result<Option<Quantization>, Interruption> {
    let parsed = (work.quantization.as_ref()).map(|name| name.as_str().parse());
    (parsed.transpose())
        .map_err(|error| Interruption::from_model(&work.model, ModelError::Load(error)))
}

fn check_workload(work: &Work, model: &Outline) -> Result<(), Interruption> {
    let fix = match (work.workload, model.is_encoder()) {
        _ if work.is_load() => return Ok(()),
        (Workload::LlmInference, false) | (Workload::Embedding, true) => return Ok(()),
        (Workload::LlmInference, true) => {
            "makes embeddings and writes no text; set spec.workload to Embedding"
        }
        (Workload::ImageGeneration | Workload::VideoGeneration, _) => {
            "needs a runtime for this workload; set spec.runtime"
        }
        (Workload::Embedding, false) => {
            "writes text and makes no embeddings; choose a sentence-transformers model of the \
             BERT family, or leave spec.workload out"
        }
    };
    let failure = Failure::new(Reason::UnsupportedModel, format!("{} {fix}", work.model));
    Err(Interruption::Failed(failure))
}

fn admit(task: &Task, verdict: &Verdict, report: &mut Report) -> Result<Room, Interruption> {
    verdict.admit().map_err(|refusal| {
        if refusal.reason == Reason::InsufficientGpuMemory {
            report.usable_bytes = verdict.supply.gpu_usable_bytes();
        }
        refused(task, refusal)
    })
}

fn refused(task: &Task, Failure { reason, message }: Failure) -> Interruption {
    let limit = match reason {
        Reason::HostOutOfMemory => " (the limit is the chart's worker.resources.limits.memory)",
        _ => "",
    };
    // Another slot has held this job's context, so it can go on there.
    let has_begun = task.work.pinned_revisions().is_some();
    let reason = match (reason, task.work.sizing.context_length) {
        (Reason::HostOutOfMemory, Some(_)) if has_begun => Reason::InsufficientGpuMemory,
        (reason, _) => reason,
    };
    let with = (task.work.adapter.as_ref()).map_or("", |_| " with its adapter");
    let message = format!("cannot load {}{with}: {message}{limit}", task.work.model);
    Interruption::Failed(Failure::new(reason, message))
}

fn note_shrinking(engine: &Engine, report: &mut Report) {
    let shrunk = engine.shrunk_batch().map(|requests| requests as u64);
    report.shrunk_batch = shrunk.or(report.shrunk_batch);
}
