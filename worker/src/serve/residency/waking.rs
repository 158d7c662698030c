//! Readies a model that is in memory, with the task's adapter.

use warmset_core::{ModelUri, Report, Start, Tier};
use warmset_engine::{Outline, Room};
use warmset_hub::{Commit, Version};

use super::{Residency, admit, check_workload, failed};
use crate::models::Adapter;
use crate::serve::failure::Interruption;
use crate::serve::ledger::Task;
use crate::serve::resident::{Resident, ResidentAdapter};

impl Residency<'_> {
    pub(super) fn resume(
        &mut self,
        task: &Task,
        mut resident: Resident,
        pinned_adapter: Option<&Commit>,
        report: &mut Report,
    ) -> Result<Resident, Interruption> {
        let tier = resident.tier();
        report.start = Some(if tier == Tier::Gpu {
            Start::Warm
        } else {
            Start::Cold
        });
        let outcome = self.try_resume(task, &mut resident, pinned_adapter, report);
        let resident = self.settle(resident, outcome)?;
        report.loaded_from = Some(tier);
        Ok(resident)
    }

    /// A task's own failure leaves the model on the shelf. The device's may have damaged it.
    pub(super) fn settle(
        &mut self,
        resident: Resident,
        outcome: Result<(), Interruption>,
    ) -> Result<Resident, Interruption> {
        let Err(interruption) = outcome else {
            return Ok(resident);
        };
        if !interruption.is_of_device() {
            self.shelf.put(resident);
        }
        Err(interruption)
    }

    fn try_resume(
        &mut self,
        task: &Task,
        resident: &mut Resident,
        pinned_adapter: Option<&Commit>,
        report: &mut Report,
    ) -> Result<(), Interruption> {
        check_workload(&task.work, resident.engine.outline())?;
        let repository = task.work.adapter.as_ref().map(ModelUri::repository);
        let held = (resident.adapter.as_ref())
            .filter(|held| Some(&held.repository) == repository.as_ref())
            .map(|held| &held.commit);
        if held.is_some() && held == pinned_adapter {
            return self.wake(task, resident, None, report);
        }
        let version = self.pin_adapter(task, pinned_adapter)?;
        if held.is_some() && held == version.as_ref().map(|version| &version.commit) {
            return self.wake(task, resident, None, report);
        }

        let adapter = self.measure_adapter(task, version.as_ref(), resident.engine.outline())?;
        if let Some(adapter) = &adapter {
            self.ledger.report(&task.id, report.clone());
            let demand =
                (resident.demand.sized(task.work.sizing)).with_adapter(Some(adapter.footprint));
            report.footprint = Some(demand.footprint);
            resident.engine.rest();
            let verdict = self
                .shelf
                .judge_if_emptied(&demand, resident.own_memory())?;
            admit(task, &verdict, report)?;
            adapter.fetch().map_err(failed(task))?;
        }
        resident.remove_adapter();
        self.wake(task, resident, adapter, report)
    }

    pub(super) fn measure_adapter<'a>(
        &self,
        task: &'a Task,
        version: Option<&'a Version>,
        model: &Outline,
    ) -> Result<Option<Adapter<'a>>, Interruption> {
        let measure =
            |version| Adapter::measure(version, model, &self.device, &task.cancel, &|_, _, _| {});
        version.map(measure).transpose().map_err(failed(task))
    }

    /// `adapter` is one to load, on a model that has none.
    pub(super) fn wake(
        &mut self,
        task: &Task,
        resident: &mut Resident,
        adapter: Option<Adapter>,
        report: &mut Report,
    ) -> Result<(), Interruption> {
        let sizing = task.work.sizing;
        let demand = (resident.full_demand().sized(sizing))
            .with_adapter(adapter.as_ref().map(|adapter| adapter.footprint));
        report.footprint = Some(demand.footprint);
        resident.renew_claims();

        let on_device = self.ledger.on_device();
        let engine = &mut resident.engine;
        // Resizing gives a batch that has shrunk its whole size again, but drops its requests.
        let is_ready = !engine.is_idle()
            || (engine.is_awake()
                && resident.demand.footprint.sizing == sizing
                && engine.shrunk_batch().is_none());
        if is_ready && adapter.is_none() {
            self.shelf.make_place(task);
            return Ok(());
        }
        engine.rest();
        let room = self.make_room(task, &demand, resident.own_memory(), report)?;
        resident.demand = resident.demand.sized(sizing);
        drop(on_device);
        self.start(task, resident, adapter, room)
    }

    pub(super) fn start(
        &mut self,
        task: &Task,
        resident: &mut Resident,
        adapter: Option<Adapter>,
        room: Room,
    ) -> Result<(), Interruption> {
        if let Some((mut adapter, uri)) = adapter.zip(task.work.adapter.as_ref()) {
            let _on_device = self.on_device_unless_claim([uri]);
            self.insist(task, || adapter.load(&mut resident.engine))?;
            tracing::info!(model = %resident.variant, adapter = %uri, "loaded an adapter");
            resident.adapter = Some(ResidentAdapter {
                repository: uri.repository(),
                commit: adapter.commit().clone(),
                footprint: adapter.footprint,
                claim: adapter.into_cache_lock(),
            });
        }
        let _on_device = self.ledger.on_device();
        resident.engine.resize(room);
        Ok((resident.engine).wake_freeing(&mut || self.shelf.evict(task))?)
    }
}
