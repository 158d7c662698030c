//! The fleet as it should be once each GPU has done what it has been given.

use foldhash::HashMap;
use warmset_core::{ModelKey, Tier, Workload};

use crate::fleet::{Fleet, Slot, Updates};
use crate::learner::{Known, Learner, Source, weight_bytes};
use crate::snapshot::{Gpu, Identity, Job, Tenant, Worker};
use crate::time::Time;

/// The rate of a model of which nothing is known, as after a restart: once a day.
const LEAST_RATE: f64 = 1.0 / 86_400.0;
/// A task that has run for some time is expected to need at least this share of that again, so the
/// further it overruns, the less it is worth waiting for.
const OVERRUN_SHARE: f64 = 0.25;
/// However long the queue, a load counts at most this many times more, so idle GPUs get used.
const MAX_BACKLOG: f64 = 2.0;
/// The share of a load that writing over an older revision is taken to need. It allocates nothing,
/// but still reads every weight.
const OVERWRITE_SHARE: f64 = 0.9;

pub struct Forecast<'a> {
    pub learner: &'a Learner,
    now: Time,
    pub models: Vec<Model<'a>>,
    pub gpus: Vec<GpuForecast<'a>>,
    /// The jobs queued for each GPU, each of which a load delays too.
    pub backlog: f64,
    updates: Updates<'a>,
    ids: HashMap<(Identity<'a>, &'a ModelKey), usize>,
}

/// A model to run, and what its worker must cover.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    /// An index into the forecast's models.
    pub model: usize,
    pub needs: Tenant<'a>,
}

/// A model, as the jobs and workers of one identity use it.
pub struct Model<'a> {
    pub key: &'a ModelKey,
    /// This and the workload are known only of a model that a job waits for.
    pub lineage: Option<&'a ModelKey>,
    pub workload: Workload,
    pub known: Option<&'a Known>,
    pub rate: f64,
    /// What loading it again would take.
    pub reload_seconds: f64,
    /// The jobs for it that have yet to be given a GPU.
    pub queued: usize,
    pub copies: usize,
    /// The sum of its GPUs' [`GpuForecast::log_busy`].
    pub log_all_busy: f64,
}

pub struct GpuForecast<'a> {
    pub gpu: &'a Gpu<'a>,
    pub in_service: bool,
    pub idle: bool,
    /// Whose jobs its worker runs.
    pub tenant: Option<Tenant<'a>>,
    pub free_in_seconds: f64,
    pub is_on_empty_node: bool,
    /// The models on the GPU, with their bytes. A worker with several GPUs has them on its first.
    pub held: Vec<(usize, u64)>,
    /// The logarithm of the chance that a job in the near future finds it busy.
    pub log_busy: f64,
}

impl Model<'_> {
    fn weight_bytes(&self) -> u64 {
        weight_bytes(self.known, self.workload)
    }
}

impl GpuForecast<'_> {
    pub fn holds(&self, model: usize) -> bool {
        self.held.iter().any(|&(held, _)| held == model)
    }

    pub fn serves(&self, load: Load) -> bool {
        self.tenant.is_some_and(|own| own.covers(load.needs))
    }

    pub fn is_warm(&self, load: Load) -> bool {
        self.holds(load.model) && self.serves(load)
    }
}

impl<'a> Forecast<'a> {
    pub fn new(fleet: &Fleet<'a>) -> Self {
        let backlog = fleet.requests.len().saturating_sub(1) as f64 / fleet.slots.len() as f64;
        let mut forecast = Self {
            learner: fleet.learner,
            now: fleet.now,
            models: Vec::new(),
            gpus: Vec::with_capacity(fleet.slots.len()),
            backlog: backlog.min(MAX_BACKLOG),
            updates: Updates::new(fleet.snapshot, fleet.learner),
            ids: HashMap::default(),
        };
        let requests = fleet.requests.iter().map(|request| request.job.requests);
        let least = (requests.reduce(|a, b| a.combine(b, u64::min))).unwrap_or_default();
        for (index, slot) in fleet.slots.iter().enumerate() {
            let (gpu, node) = (slot.gpu, &fleet.snapshot.nodes[slot.gpu.node]);
            let in_service = gpu.obstacle(node).is_none()
                && (gpu.worker != Worker::None || least.fits_in(gpu.room(node)));
            let state = forecast.describe(slot, index, in_service);
            forecast.gpus.push(state);
        }
        for gpu in 0..forecast.gpus.len() {
            forecast.gpus[gpu].log_busy = forecast.chance_busy(gpu).ln();
            let state = &forecast.gpus[gpu];
            for &(model, _) in &state.held {
                forecast.models[model].log_all_busy += state.log_busy;
            }
        }
        for request in &fleet.requests {
            let model = forecast.load_of(request.job).model;
            forecast.models[model].queued += 1;
        }
        forecast
    }

    /// The GPU before any of this cycle's bookings.
    fn describe(&mut self, slot: &Slot<'a>, index: usize, in_service: bool) -> GpuForecast<'a> {
        let gpu = slot.gpu;
        let mut state = GpuForecast {
            gpu,
            in_service,
            idle: gpu.tasks.is_empty()
                && slot.kept_for.is_none()
                && gpu.worker != Worker::Unavailable,
            tenant: gpu.worker.tenant(),
            free_in_seconds: 0.0,
            is_on_empty_node: slot.is_on_empty_node,
            held: Vec::new(),
            log_busy: 0.0,
        };
        for (position, task) in gpu.tasks.iter().enumerate() {
            let known = self.learner.known(task.namespace, &task.model);
            let mut seconds = match task.size {
                0 => 0.0,
                size => self.learner.run_seconds(known, gpu.product, Some(size)),
            };
            if task.cold {
                let tenant = state.tenant.unwrap_or(Tenant::plain(task.namespace));
                let source = source_on(gpu, tenant, &task.model);
                seconds += self.learner.load_seconds(known, gpu.product, source);
            }
            if position == 0 {
                let elapsed = self.now.saturating_sub(task.since).as_secs_f64();
                seconds = (seconds - elapsed).max(elapsed * OVERRUN_SHARE);
            }
            state.free_in_seconds += seconds;
        }
        let is_first = gpu.members.first().is_none_or(|&first| first == index);
        if let Some(tenant) = state.tenant.filter(|_| state.in_service && is_first) {
            let resident = gpu.resident.iter().filter(|r| r.tier == Tier::Gpu);
            let incoming = slot.incoming().map(|model| (model, None));
            for (key, bytes) in resident.map(|r| (&r.model, Some(r.bytes))).chain(incoming) {
                let id = self.load(tenant, key).model;
                if !state.holds(id) {
                    let model = &mut self.models[id];
                    model.copies += 1;
                    state.held.push((id, bytes.unwrap_or(model.weight_bytes())));
                }
            }
        }
        state
    }

    pub fn load_of(&mut self, job: &Job<'a>) -> Load<'a> {
        let load = self.load(job.tenant(), job.model);
        let model = &mut self.models[load.model];
        (model.lineage, model.workload) = (Some(job.lineage), job.workload);
        load
    }

    pub fn load(&mut self, needs: Tenant<'a>, key: &'a ModelKey) -> Load<'a> {
        let model = *self.ids.entry((needs.identity(), key)).or_insert_with(|| {
            let known = self.learner.known(needs.namespace, key);
            self.models.push(Model {
                key,
                lineage: None,
                workload: Workload::default(),
                known,
                rate: known.map_or(0.0, |known| known.rate(self.now)) + LEAST_RATE,
                reload_seconds: self.learner.reload_seconds(known),
                queued: 0,
                copies: 0,
                log_all_busy: 0.0,
            });
            self.models.len() - 1
        });
        Load { model, needs }
    }

    pub fn known_id(&self, tenant: Tenant<'a>, key: &'a ModelKey) -> Option<usize> {
        self.ids.get(&(tenant.identity(), key)).copied()
    }

    /// The older revision that the model would be written over on this GPU.
    pub fn overwritten(&self, gpu: usize, load: Load<'a>) -> Option<usize> {
        let (state, lineage) = (&self.gpus[gpu], self.models[load.model].lineage?);
        let old = self.updates.overwritten(state.gpu, load.needs, lineage)?;
        (self.known_id(load.needs, &old.model)).filter(|&old| state.holds(old))
    }

    /// Takes in that a job has been given the GPU, or waits for it.
    pub fn book_job(&mut self, gpu: usize, job: &Job<'a>) {
        let load = self.load_of(job);
        self.models[load.model].queued = self.models[load.model].queued.saturating_sub(1);
        self.book(gpu, load, job.size);
    }

    /// Takes in that the GPU is another of the worker that has just been booked on `first`.
    pub fn book_member(&mut self, gpu: usize, first: usize) {
        let GpuForecast {
            tenant,
            free_in_seconds,
            ..
        } = self.gpus[first];
        self.uncount_copies(gpu);
        let state = &mut self.gpus[gpu];
        state.held.clear();
        (state.idle, state.tenant, state.free_in_seconds) = (false, tenant, free_in_seconds);
    }

    fn uncount_copies(&mut self, gpu: usize) {
        let state = &self.gpus[gpu];
        for &(held, _) in &state.held {
            self.models[held].copies -= 1;
            self.models[held].log_all_busy -= state.log_busy;
        }
    }

    pub fn book(&mut self, gpu: usize, load: Load<'a>, size: u64) {
        let (setup, run) = self.seconds_for(gpu, load, size);
        let victims = self.victims(gpu, load);
        let model = load.model;
        self.uncount_copies(gpu);
        let state = &mut self.gpus[gpu];
        state.held.retain(|(held, _)| !victims.contains(held));
        if !state.holds(model) {
            state.held.push((model, self.models[model].weight_bytes()));
        }
        state.idle = false;
        if !state.serves(load) {
            state.tenant = Some(load.needs);
        }
        state.free_in_seconds += setup + run;
        for &(held, _) in &state.held {
            self.models[held].copies += 1;
        }
        let log_busy = self.chance_busy(gpu).ln();
        self.gpus[gpu].log_busy = log_busy;
        for &(held, _) in &self.gpus[gpu].held {
            self.models[held].log_all_busy += log_busy;
        }
    }

    /// How long the GPU takes to get ready for a task, and to run it.
    pub fn seconds_for(&self, gpu: usize, load: Load<'a>, size: u64) -> (f64, f64) {
        let (state, learner) = (&self.gpus[gpu], self.learner);
        let &Model { key, known, .. } = &self.models[load.model];
        let loading = || {
            learner.load_seconds(
                known,
                state.gpu.product,
                source_on(state.gpu, load.needs, key),
            )
        };
        let setup = if state.is_warm(load) {
            0.0
        } else if self.overwritten(gpu, load).is_some() {
            OVERWRITE_SHARE * loading()
        } else if state.serves(load) {
            loading()
        } else if state.idle && state.gpu.worker == Worker::None {
            learner.start_seconds() + loading()
        } else {
            // The old worker must stop first, which is taken to last as long as a start.
            2.0 * learner.start_seconds() + loading()
        };
        (
            setup,
            learner.run_seconds(known, state.gpu.product, Some(size)),
        )
    }

    /// The names by which a worker knows the models.
    pub fn keys(&self, models: &[usize]) -> Vec<ModelKey> {
        models
            .iter()
            .map(|&id| self.models[id].key.clone())
            .collect()
    }
}

/// Where the GPU would load a tenant's model from. Its namespace's workers share their copies on disk.
fn source_on(gpu: &Gpu, tenant: Tenant, model: &ModelKey) -> Source {
    let (serves, namespace) = (
        gpu.worker.tenant().is_some_and(|own| own.covers(tenant)),
        tenant.namespace,
    );
    let copies = (gpu.resident.iter()).filter(|r| {
        r.model.has_files_of(model) && r.namespace.map_or(serves, |owner| owner == namespace)
    });
    // Of another quantization, only the download is of use.
    let tiers = copies.map(|r| {
        if r.model == *model {
            r.tier
        } else {
            Tier::Disk
        }
    });
    match tiers.min() {
        // A task has loaded it already, and most likely from disk.
        Some(Tier::Gpu) => Source::Disk,
        tier => Source::of(tier),
    }
}
