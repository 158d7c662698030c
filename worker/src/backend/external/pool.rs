//! A worker's servers. One is awake, and the others sleep with their weights in host memory.
//!
//! NVML names processes by the host's ids, which a pod cannot match with its own. So the servers' use
//! of a GPU is measured as the fall in its free memory since the worker last had no server.

use warmset_core::limits::MAX_MODELS_IN_MEMORY;
use warmset_core::{Failure, HostFootprint, ModelKey, ResidentModel, Size, Tier};
use warmset_engine::DeviceMemory;
use warmset_storage::CancelToken;

use super::gpus::{Gpus, tightest};
use super::resident::Resident;
use crate::admission::{Demand, Held, HostMemory, Supply, Verdict};
use crate::task::{ModelSpec, Task, TaskError, TaskQueue};

pub struct Pool {
    gpus: Gpus,
    queue: &'static TaskQueue,
    pub awake: Option<Resident>,
    /// Least recently used first.
    asleep: Vec<Sleeper>,
    /// What was free when the worker last had no server, on each GPU and on the host.
    empty_gpu_bytes: Vec<u64>,
    empty_host_bytes: u64,
}

struct Sleeper {
    resident: Resident,
    /// What it still holds on each GPU.
    kept_bytes: Vec<u64>,
}

/// Measuring.
impl Pool {
    pub fn new(gpus: Gpus, queue: &'static TaskQueue) -> Self {
        Self {
            gpus,
            queue,
            awake: None,
            asleep: Vec::new(),
            empty_gpu_bytes: Vec::new(),
            empty_host_bytes: 0,
        }
    }

    /// Forgets the servers that have died, and tells the device plugin what the others hold.
    pub fn refresh(&mut self) {
        self.awake.take_if(|it| !it.supervisor.is_running());
        (self.asleep).retain_mut(|it| it.resident.supervisor.is_running());
        let held = match &self.awake {
            None => None,
            Some(awake) if self.gpus.is_cpu() => Some(vec![awake.supervisor.resident_set_bytes()]),
            Some(_) => self.held_bytes().ok(),
        };
        if let Some((awake, held)) = self.awake.as_mut().zip(held) {
            awake.note_bytes(held);
        }
        let awake = self.awake.iter().map(|it| it.describe(Tier::Gpu));
        let asleep = self
            .asleep
            .iter()
            .map(|it| it.resident.describe(Tier::Host));
        let mut models: Vec<_> = awake.chain(asleep).collect();
        models.sort_by_cached_key(ResidentModel::key);
        let kept = self.asleep.iter().flat_map(|it| &it.kept_bytes);
        let device_bytes = kept.chain(self.awake.iter().flat_map(|it| &it.awake_bytes));
        self.queue.set_residency(models, device_bytes.sum());
    }

    /// The server that could run `spec`, awake or not. There is at most one for each model.
    pub fn find(&self, spec: &ModelSpec) -> Option<&Resident> {
        let asleep = self.asleep.iter().map(|it| &it.resident);
        self.awake.iter().chain(asleep).find(|it| it.suits(spec))
    }

    /// The memory that is free beside the servers.
    pub fn supply(&mut self) -> Result<Supply, Failure> {
        Ok(Supply::new(tightest(&self.memory()?), Held::default()))
    }

    /// The memory that would be free if every server were stopped.
    pub fn supply_if_empty(&mut self) -> Result<Supply, Failure> {
        let mut gpus = self.memory()?;
        for (gpu, &bytes) in gpus.iter_mut().zip(&self.empty_gpu_bytes) {
            gpu.free_bytes = gpu.free_bytes.max(bytes);
        }
        let mut supply = Supply::new(tightest(&gpus), Held::default());
        if let Some(host) = supply.host.as_ref().filter(|_| self.len() > 0) {
            supply.held.host_bytes = self.empty_host_bytes.saturating_sub(host.bytes);
        }
        Ok(supply)
    }

    fn memory(&mut self) -> Result<Vec<DeviceMemory>, Failure> {
        let gpus = self.gpus.memory()?;
        if self.len() == 0 {
            self.empty_gpu_bytes = gpus.iter().map(|gpu| gpu.free_bytes).collect();
            self.empty_host_bytes = free_host_bytes();
        }
        Ok(gpus)
    }

    /// What is in use on each GPU, beyond what the sleeping servers keep.
    fn held_bytes(&self) -> Result<Vec<u64>, Failure> {
        let gpus = self.gpus.memory()?;
        let held = gpus.iter().zip(&self.empty_gpu_bytes).enumerate();
        let held = held.map(|(index, (gpu, empty_bytes))| {
            let kept_bytes: u64 = self.asleep.iter().map(|it| it.kept_bytes[index]).sum();
            empty_bytes.saturating_sub(gpu.free_bytes + kept_bytes)
        });
        Ok(held.collect())
    }

    fn len(&self) -> usize {
        self.asleep.len() + usize::from(self.awake.is_some())
    }
}

/// Changing the model.
impl Pool {
    /// Clears the devices for a new server, and judges it against the memory that is then free.
    pub fn make_room(&mut self, task: &Task, demand: &Demand) -> Result<Verdict, TaskError> {
        let (key, evict) = (task.model.variant.key(), &task.model.evict);
        self.awake.take_if(|it| it.spec.variant.key() == key);
        self.asleep
            .retain(|it| it.resident.spec.variant.key() != key);
        let host_bytes = Verdict::new(demand, self.supply_if_empty()?).host_need_bytes();
        self.vacate(task, host_bytes, 0);
        task.cancel.check()?;
        loop {
            let verdict = Verdict::new(demand, self.supply()?);
            if verdict.is_ample_for_server() || !self.stop_a_sleeper(evict) {
                self.refresh();
                return Ok(verdict);
            }
        }
    }

    /// Makes the server that suits the task the awake one, and returns the tier that it was in. It
    /// returns `None` if that server cannot be woken, and has been stopped.
    pub fn activate(&mut self, task: &Task) -> Result<Option<Tier>, TaskError> {
        let spec = &task.model;
        if self.awake.as_ref().is_some_and(|it| it.suits(spec)) {
            while self.len() > max_servers(spec) && self.stop_a_sleeper(&spec.evict) {}
            return Ok(Some(Tier::Gpu));
        }
        task.cancel.check()?;
        let Some(position) = self.asleep.iter().position(|it| it.resident.suits(spec)) else {
            return Ok(None);
        };
        let Sleeper {
            resident,
            kept_bytes,
        } = self.asleep.remove(position);
        // While it is out of the list, what it keeps must not be counted against the awake server.
        shift(&mut self.empty_gpu_bytes, &kept_bytes, u64::saturating_sub);
        self.vacate(task, 0, resident.host_need_bytes + resident.sleep_bytes());
        shift(&mut self.empty_gpu_bytes, &kept_bytes, u64::saturating_add);

        let model = &spec.variant;
        match self.wake(&resident, &kept_bytes, task) {
            Ok(()) => {
                tracing::info!(%model, "woke the server");
                self.awake = Some(resident);
                Ok(Some(Tier::Host))
            }
            Err(why) => {
                tracing::warn!(%model, "stopped a sleeping server, because {why}");
                Ok(task.cancel.check().map(|()| None)?)
            }
        }
    }

    /// Stops every sleeping server, and returns whether there was one.
    pub fn stop_sleepers(&mut self) -> bool {
        !std::mem::take(&mut self.asleep).is_empty()
    }

    /// Puts the awake server to sleep, or stops it. The task's server will take `next_bytes` more of
    /// host memory, beyond the `taken_bytes` that it has.
    fn vacate(&mut self, task: &Task, next_bytes: u64, taken_bytes: u64) {
        self.refresh();
        let (spec, most) = (&task.model, max_servers(&task.model));
        let awake = self
            .awake
            .take()
            .filter(|it| it.supervisor.launch.may_sleep && most > 1);
        let kept = usize::from(awake.is_some()) + 1;
        while self.asleep.len() + kept > most && self.stop_a_sleeper(&spec.evict) {}
        let Some(mut resident) = awake else {
            return;
        };
        let model = resident.spec.variant.clone();
        let mut more_bytes = next_bytes;
        let mut taken_bytes = resident.host_need_bytes + taken_bytes;
        if resident.has_slept {
            taken_bytes = taken_bytes.saturating_add(resident.sleep_bytes());
        } else {
            more_bytes = more_bytes.saturating_add(resident.sleep_bytes());
        }
        let outcome = self
            .free_host_memory(more_bytes, taken_bytes, &spec.evict)
            .and_then(|()| self.sleep(&resident, &task.cancel));
        match outcome {
            Ok(kept_bytes) => {
                tracing::info!(%model, "put the server to sleep");
                resident.has_slept = true;
                self.asleep.push(Sleeper {
                    resident,
                    kept_bytes,
                });
            }
            Err(why) => tracing::warn!(%model, "stopped the server, because {why}"),
        }
    }

    /// Stops sleeping servers until `bytes` are free. It stops none if that could not be enough,
    /// beside the `taken_bytes` of the servers that stay.
    fn free_host_memory(
        &mut self,
        bytes: u64,
        taken_bytes: u64,
        evict: &[ModelKey],
    ) -> Result<(), String> {
        let is_free = || bytes <= HostFootprint::allowed_bytes(free_host_bytes());
        let all_bytes = bytes.saturating_add(taken_bytes);
        let is_possible = all_bytes <= HostFootprint::allowed_bytes(self.empty_host_bytes);
        while !is_free() {
            if !(is_possible && self.stop_a_sleeper(evict)) {
                return Err(format!(
                    "its pod lacks the {} of memory in which it could sleep beside the next: raise \
                     the runtime's memory",
                    Size(all_bytes)
                ));
            }
        }
        Ok(())
    }

    /// Returns what it keeps on each GPU. A server may answer that it sleeps, and free nothing.
    fn sleep(&self, resident: &Resident, cancel: &CancelToken) -> Result<Vec<u64>, String> {
        (resident.supervisor.sleep(cancel)).map_err(|what| format!("asked to sleep, it {what}"))?;
        let kept_bytes = self.held_bytes().map_err(|failure| failure.message)?;
        if !resident.has_released(&kept_bytes) {
            let [kept, awake] =
                [&kept_bytes, &resident.awake_bytes].map(|it| Size(it.iter().sum()));
            return Err(format!(
                "sleeping did not free its GPU memory: it kept {kept} of {awake}"
            ));
        }
        Ok(kept_bytes)
    }

    fn wake(&mut self, resident: &Resident, kept: &[u64], task: &Task) -> Result<(), String> {
        let budget_bytes = resident.supervisor.launch.budget.map_or(0, |it| it.bytes);
        loop {
            let gpus = self.gpus.memory().map_err(|failure| failure.message)?;
            let mut needs = gpus.iter().zip(kept).zip(&resident.awake_bytes);
            if needs.all(|((gpu, kept), &awake)| gpu.free_bytes + kept >= awake.max(budget_bytes)) {
                break;
            } else if !self.stop_a_sleeper(&task.model.evict) {
                return Err("other processes have taken its GPU memory".to_owned());
            }
        }
        (resident.supervisor.wake(&task.cancel))
            .map_err(|what| format!("asked to wake, it {what}"))?;
        if resident.has_released(&self.held_bytes().map_err(|failure| failure.message)?) {
            return Err("waking did not bring its weights back to the GPU".to_owned());
        }
        Ok(())
    }

    /// Stops the first that `evict` lists, or else the least recently used.
    fn stop_a_sleeper(&mut self, evict: &[ModelKey]) -> bool {
        let rank = |&position: &usize| {
            let key = self.asleep[position].resident.spec.variant.key();
            evict.iter().position(|it| *it == key).unwrap_or(usize::MAX)
        };
        let Some(position) = (0..self.asleep.len()).min_by_key(rank) else {
            return false;
        };
        let Sleeper { resident, .. } = self.asleep.remove(position);
        tracing::info!(model = %resident.spec.variant, "evicted");
        true
    }
}

fn max_servers(spec: &ModelSpec) -> usize {
    (spec.max_resident_models as usize).clamp(1, MAX_MODELS_IN_MEMORY)
}

fn free_host_bytes() -> u64 {
    HostMemory::measure().map_or(0, |memory| memory.bytes)
}

fn shift(totals: &mut [u64], amounts: &[u64], by: fn(u64, u64) -> u64) {
    for (total, &amount) in totals.iter_mut().zip(amounts) {
        *total = by(*total, amount);
    }
}
