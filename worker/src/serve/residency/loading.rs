//! Brings weights into memory: over an older revision's if they can, or else beside the others.

use std::cell::Cell;
use std::time::Instant;

use warmset_core::{ModelUri, Report, Start, Tier};
use warmset_engine::{DeviceError, Engine, LoadError};
use warmset_hub::{Commit, ModelError};

use super::{Residency, admit, failed, quantization};
use crate::admission::Held;
use crate::models::{Adapter, FailedUpdate, Model, Versions};
use crate::serve::failure::Interruption;
use crate::serve::ledger::{OnDevice, Task};
use crate::serve::resident::Resident;

impl<'a> Residency<'a> {
    /// No weights are fetched until the model is known to fit, and nothing is evicted until they are
    /// on disk. So one that is misspelt, unsupported or too large costs the others nothing.
    pub(super) fn load(
        &mut self,
        task: &Task,
        versions: &Versions,
        pinned_adapter: Option<&Commit>,
        report: &mut Report,
    ) -> Result<Resident, Interruption> {
        report.start = Some(Start::Cold);
        self.ledger.report(&task.id, report.clone());

        let source = Cell::new(Some(Tier::Disk));
        let on_download = |_: &str, _, _| source.set(None);
        let adapter_version = self.pin_adapter(task, pinned_adapter)?;
        let mut model = versions
            .open(quantization(&task.work)?, &task.cancel, &on_download)
            .map_err(failed(task))?;
        let outline = model.outline().map_err(failed(task))?;
        let demand = self.demand(task, &outline)?;
        let adapter = self.measure_adapter(task, adapter_version.as_ref(), &outline)?;
        let full_demand = demand.with_adapter(adapter.as_ref().map(|adapter| adapter.footprint));
        report.footprint = Some(full_demand.footprint);
        let verdict = self.shelf.judge_if_emptied(&full_demand, Held::default())?;
        admit(task, &verdict, report)?;
        (adapter.iter().try_for_each(Adapter::fetch)).map_err(failed(task))?;
        model.fetch().map_err(failed(task))?;
        task.cancel.check()?;

        let variant = task.work.variant();
        let has_room = self.shelf.has_room(task, &full_demand)?;
        let old = self.shelf.take_overwritable(task, &outline, has_room);
        let (engine, room) = if let Some(old) = old {
            (self.overwrite(task, &mut model, old)?, None)
        } else {
            if self.shelf.has_lineage_of(&variant) {
                model.check().map_err(failed(task))?;
            }
            let on_device = self.ledger.on_device();
            self.shelf.forget(&variant);
            let room = self.make_room(task, &full_demand, Held::default(), report)?;
            self.announce();
            drop(on_device);
            let (_on_device, device) =
                (self.on_device_unless_claim(uris(task)), self.device.clone());
            (self.insist(task, || model.load(&device))?, Some(room))
        };
        report.in_place = room.is_none();
        let mut resident = Resident {
            engine,
            variant,
            commits: versions.commits(),
            resolved_at: None,
            named_at: Instant::now(),
            demand,
            claims: model.into_cache_locks(),
            adapter: None,
        };
        let outcome = match room {
            Some(room) => self.start(task, &mut resident, adapter, room),
            None => self.wake(task, &mut resident, adapter, report),
        };
        let resident = self.settle(resident, outcome)?;
        report.loaded_from = source.get();
        Ok(resident)
    }

    /// `old` goes back on the shelf if the new weights are refused.
    fn overwrite(
        &mut self,
        task: &Task,
        model: &mut Model,
        mut old: Resident,
    ) -> Result<Engine, Interruption> {
        let _on_device = self.on_device_unless_claim(uris(task));
        let Err(FailedUpdate {
            error,
            is_old_whole,
        }) = model.overwrite(&mut old.engine)
        else {
            let revision = &old.commits.model;
            tracing::info!(model = %old.variant, %revision, "replaced in place");
            return Ok(old.engine);
        };
        if is_old_whole {
            self.shelf.put(old);
        }
        Err(failed(task)(error))
    }

    /// Tries `load` again for as long as it lacks memory and there is a model to evict.
    pub(super) fn insist<T>(
        &mut self,
        task: &Task,
        mut load: impl FnMut() -> Result<T, ModelError>,
    ) -> Result<T, Interruption> {
        loop {
            match load() {
                Err(ModelError::Load(LoadError::Device(DeviceError::OutOfMemory { .. })))
                    if self.shelf.evict(task) => {}
                loaded => return loaded.map_err(failed(task)),
            }
        }
    }

    /// Weights in a claim are read as they are uploaded, and the volume may be what hangs.
    pub(super) fn on_device_unless_claim<'u>(
        &self,
        uris: impl IntoIterator<Item = &'u ModelUri>,
    ) -> Option<OnDevice<'a>> {
        let is_cached = uris.into_iter().all(|uri| uri.pvc().is_none());
        is_cached.then(|| self.ledger.on_device())
    }
}

fn uris(task: &Task) -> impl Iterator<Item = &ModelUri> {
    let blend = task.work.blend.iter().map(|blend| &blend.uri);
    blend.chain([&task.work.model])
}
