//! Gets a task its model, from the quickest tier that has it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use warmset_core::{Footprint, LoadedModel, ModelUri, Report, Start, Tier};
use warmset_engine::{Device, Engine};

use super::failure::Interruption;
use super::ledger::{Ledger, Task};
use super::shelf::{Need, Resident, Shelf};
use crate::cancel::CancelToken;
use crate::models::{Commit, ModelError, ModelStore};

/// How long a branch or tag is taken to point where it last did. Jobs in quick succession skip the
/// hub's round trip and spare its rate limit, and a job that starts this long after a push sees it.
const REVISION_LIFETIME: Duration = Duration::from_secs(10);

pub struct Residency<'a> {
    device: Device,
    store: ModelStore,
    ledger: &'a Ledger,
    shelf: Shelf,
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

    /// Makes the task's model ready to run. What is learnt on the way goes in `report`.
    pub fn acquire(
        &mut self,
        task: &Task,
        report: &mut Report,
    ) -> Result<&mut Engine, Interruption> {
        let uri = &task.work.model;
        let resolved = self.resolve(uri, &task.cancel);
        let (commit, resolved_at) =
            resolved.map_err(|error| Interruption::from_model(uri, error))?;

        let taken = match self.shelf.take(uri, &commit) {
            Some(resident) => self.wake(task, resident, report),
            None => self.load(task, &commit, report),
        };
        let outcome = taken.map(|resident| {
            report.model = Some(LoadedModel {
                revision: commit.to_string(),
                context_length: resident.engine.context_length() as u64,
            });
            self.shelf.put(Resident {
                uri: uri.clone(),
                resolved_at,
                ..resident
            });
        });
        (self.ledger).set_residency(self.shelf.list(), self.shelf.device_bytes());
        outcome.map(|()| self.shelf.newest())
    }

    fn resolve(
        &self,
        uri: &ModelUri,
        cancel: &CancelToken,
    ) -> Result<(Commit, Instant), ModelError> {
        match self.shelf.named(uri) {
            Some(held) if held.resolved_at.elapsed() < REVISION_LIFETIME => {
                Ok((held.commit.clone(), held.resolved_at))
            }
            _ => Ok((self.store.resolve(uri, cancel)?, Instant::now())),
        }
    }

    /// A model that cannot be woken is let go, so that its next task loads it to fit what is free.
    fn wake(
        &mut self,
        task: &Task,
        mut resident: Resident,
        report: &mut Report,
    ) -> Result<Resident, Interruption> {
        let tier = resident.tier();
        report.start = Some(if tier == Tier::Gpu {
            Start::Warm
        } else {
            Start::Cold
        });
        report.footprint = Some(resident.footprint);
        resident.claim.renew();

        let need = Need::new(task, resident.footprint);
        let held_bytes = resident.engine.resident_bytes();
        self.shelf.make_room(&need, held_bytes)?;
        (self.shelf.insist(&need, || Ok(resident.engine.wake()?)))?;
        let new_bytes = resident.engine.resident_bytes().saturating_sub(held_bytes);
        self.shelf.make_room_to_fill(&need, new_bytes)?;
        report.loaded_from = Some(tier);
        Ok(resident)
    }

    /// Nothing is evicted until the model is on disk and known to fit, so one that is misspelt,
    /// unsupported or too large costs the others nothing.
    fn load(
        &mut self,
        task: &Task,
        commit: &Commit,
        report: &mut Report,
    ) -> Result<Resident, Interruption> {
        let uri = &task.work.model;
        let failed = |error| Interruption::from_model(uri, error);
        report.start = Some(Start::Cold);
        self.ledger.report(&task.id, report.clone());

        let source = Cell::new(Some(Tier::Disk));
        let on_download = |_: &str, _, _| source.set(None);
        let fetched = self.store.fetch(uri, commit, &task.cancel, &on_download);
        let mut fetched = fetched.map_err(failed)?;
        let footprint = fetched.footprint(&self.device).map_err(failed)?;
        report.footprint = Some(footprint);
        task.cancel.check()?;

        let room_bytes = self.shelf.room_if_emptied()?;
        if !footprint.fits(room_bytes) {
            return Err(too_large(uri, footprint, room_bytes));
        }
        let need = Need::new(task, footprint);
        self.shelf.forget(uri);
        self.shelf.make_room(&need, 0)?;
        (self.ledger).set_residency(self.shelf.list(), self.shelf.device_bytes());
        let engine = (self.shelf).insist(&need, || fetched.load(&self.device).map_err(failed))?;
        let new_bytes = engine
            .resident_bytes()
            .saturating_sub(footprint.weight_bytes);
        self.shelf.make_room_to_fill(&need, new_bytes)?;
        report.loaded_from = source.get();
        Ok(Resident {
            engine,
            uri: uri.clone(),
            commit: commit.clone(),
            resolved_at: Instant::now(),
            footprint,
            claim: fetched.into_claim(),
        })
    }
}

fn too_large(uri: &ModelUri, footprint: Footprint, room_bytes: u64) -> Interruption {
    const MIB: u64 = 1 << 20;
    let least = footprint.least_bytes().div_ceil(MIB);
    let weights = footprint.weight_bytes / MIB;
    Interruption::OutOfMemory(format!(
        "{uri} needs {least} MiB ({weights} MiB of weights, and {} MiB of buffers and KV cache), \
         and the worker has {} MiB with every other model evicted",
        least - weights,
        room_bytes / MIB,
    ))
}
