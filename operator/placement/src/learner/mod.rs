//! What the past says of the future: demand, footprints, and load and run times.
//!
//! It is fed only what has already happened. Each namespace's models are its own, so one tenant's
//! reports cannot rule a GPU out for another. Nothing is stored: a restart costs a few guesses.

mod arrivals;
mod timing;

use foldhash::HashMap;
use warmset_core::{Footprint, ModelKey, Priority, Sizing, Tier, Variant, Workload};

use self::arrivals::Arrivals;
pub use self::timing::Source;
use self::timing::{Mean, Timing};
use crate::snapshot::Job;
use crate::time::Time;

/// Past this many, the quarter that was heard of longest ago is forgotten.
const MAX_MODELS: usize = 8192;
const MAX_PRODUCTS: usize = 16;

const ASSUMED_RUN_SECONDS: f64 = 10.0;
const ASSUMED_START_SECONDS: f64 = 3.0;
/// With no job for this long nothing is prefetched, so that an idle cluster comes to rest.
const QUIET_AFTER: Time = Time::from_mins(5);
/// A worker may not keep what the plan expects it to, and two models could then take turns for ever.
const MAX_PREFETCHES_PER_JOB: u8 = 2;

#[derive(Clone, Debug, Default)]
pub struct Learner {
    namespaces: HashMap<String, HashMap<ModelKey, Known>>,
    models: usize,
    /// When the job of each priority that each namespace last had placed was created.
    last_placed: HashMap<String, [Time; Priority::ALL.len()]>,
    /// Counts events, to order models by when they were last heard of.
    events: u64,
    /// Of all models, for those that have no times of their own.
    overall: Timings,
    worker_start: Mean,
    last_prefetchable_arrival: Option<Time>,
}

/// A task that succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    pub namespace: &'a str,
    pub model: &'a ModelKey,
    pub product: &'a str,
    /// As [`Task::size`](crate::Task::size).
    pub size: u64,
    /// Unless it started warm: the tier it loaded from, if it did not fetch, and the seconds taken.
    pub load: Option<(Option<Tier>, f64)>,
    pub run_seconds: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Known {
    /// For a job that says nothing of its size.
    pub footprint: Option<Footprint>,
    pub measured_at: Time,
    arrivals: Arrivals,
    timings: Timings,
    /// Set if its latest job could have run on any GPU that held it.
    prefetchable: Option<Variant>,
    /// Set once a job has asked for it.
    lineage: Option<ModelKey>,
    /// Whether another of its lineage has had its first job since its own latest.
    is_superseded: bool,
    /// Whether its latest task succeeded.
    works: bool,
    /// Since its latest job arrived.
    prefetches: u8,
    last_event: u64,
}

/// By GPU product, the latest heard of last.
#[derive(Clone, Debug, Default)]
struct Timings(Vec<(String, Timing)>);

impl Learner {
    /// Call it once for each job. Its model may be prefetched if the job has the `Fastest` policy, a
    /// plain profile, no pins and no node selector.
    pub fn arrived(&mut self, namespace: &str, model: &Variant, may_prefetch: bool, at: Time) {
        let key = model.key();
        if (self.known(namespace, &key)).is_none_or(|known| known.lineage.is_none()) {
            let lineage = Some(model.lineage());
            let models = self.namespaces.get_mut(namespace).into_iter().flatten();
            for (_, older) in models.filter(|(_, known)| known.lineage == lineage) {
                older.is_superseded = true;
            }
            self.entry(namespace, &key).lineage = lineage;
        }
        let known = self.entry(namespace, &key);
        known.is_superseded = false;
        known.arrivals.add(at);
        known.prefetches = 0;
        known.prefetchable = may_prefetch.then(|| model.clone());
        self.last_prefetchable_arrival = self
            .last_prefetchable_arrival
            .max(may_prefetch.then_some(at));
    }

    /// Call it when a job that was created at that time is given a GPU.
    pub fn placed(&mut self, namespace: &str, priority: Priority, created: Time) {
        if self.namespaces.contains_key(namespace) {
            self.last_placed.entry(namespace.to_owned()).or_default()[priority.level()] = created;
        }
    }

    pub fn finished(&mut self, observation: &Observation) {
        self.overall.add(observation);
        let known = self.entry(observation.namespace, observation.model);
        known.timings.add(observation);
        known.works = true;
        if observation.size == 0 {
            known.prefetches = known.prefetches.saturating_add(1);
        }
    }

    /// The model is not prefetched again until a job has succeeded with it.
    pub fn failed(&mut self, namespace: &str, model: &ModelKey) {
        self.entry(namespace, model).works = false;
    }

    pub fn measured(&mut self, namespace: &str, model: &ModelKey, footprint: Footprint, at: Time) {
        let known = self.entry(namespace, model);
        known.footprint = Some(footprint.sized(Sizing::default()));
        known.measured_at = at;
    }

    /// What the job's model needs in all, as far as anyone has said.
    pub fn whole_footprint(&self, job: &Job) -> Option<Footprint> {
        job.whole_footprint(self.known(job.namespace, job.model))
    }

    /// What it needs of each of a worker's GPUs.
    pub fn footprint(&self, job: &Job) -> Option<Footprint> {
        job.sized(self.known(job.namespace, job.model))
    }

    pub(crate) fn weight_bytes(&self, job: &Job) -> u64 {
        weight_bytes(self.known(job.namespace, job.model), job.workload)
    }

    /// How long a new worker took to be ready for its first task.
    pub fn worker_started(&mut self, seconds: f64) {
        self.worker_start.add(seconds);
    }

    fn entry(&mut self, namespace: &str, model: &ModelKey) -> &mut Known {
        if self.known(namespace, model).is_none() {
            if self.models == MAX_MODELS {
                self.forget_oldest();
            }
            self.models += 1;
        }
        self.events += 1;
        let models = self.namespaces.entry(namespace.to_owned()).or_default();
        let known = models.entry(model.clone()).or_default();
        known.last_event = self.events;
        known
    }

    fn forget_oldest(&mut self) {
        let mut events: Vec<_> = self.all().map(|(_, _, known)| known.last_event).collect();
        let (_, &mut oldest_kept, _) = events.select_nth_unstable(MAX_MODELS / 4);
        self.namespaces.retain(|_, models| {
            models.retain(|_, known| known.last_event >= oldest_kept);
            models.shrink_to_fit();
            !models.is_empty()
        });
        self.models -= MAX_MODELS / 4;
        (self.last_placed).retain(|namespace, _| self.namespaces.contains_key(namespace));
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, &ModelKey, &Known)> {
        self.namespaces.iter().flat_map(|(namespace, models)| {
            (models.iter()).map(|(model, known)| (namespace.as_str(), model, known))
        })
    }

    pub(crate) fn known(&self, namespace: &str, model: &ModelKey) -> Option<&Known> {
        self.namespaces.get(namespace)?.get(model)
    }

    /// Whether the last job of its namespace and priority to be placed was a later one.
    pub(crate) fn was_overtaken(&self, job: &Job) -> bool {
        (self.last_placed.get(job.namespace))
            .is_some_and(|created| created[job.priority.level()] > job.created)
    }

    pub(crate) fn expects_jobs(&self, now: Time) -> bool {
        (self.last_prefetchable_arrival).is_some_and(|at| now < at + QUIET_AFTER)
    }

    pub(crate) fn start_seconds(&self) -> f64 {
        self.worker_start.get().unwrap_or(ASSUMED_START_SECONDS)
    }

    pub(crate) fn load_seconds(&self, known: Option<&Known>, product: &str, from: Source) -> f64 {
        (self.estimate(known, product, |timing| timing.load_seconds(from)))
            .unwrap_or(from.assumed_seconds())
    }

    /// What loading the model again would take, on the GPU that is quickest at it.
    pub(crate) fn reload_seconds(&self, known: Option<&Known>) -> f64 {
        self.load_seconds(known, "", Source::Disk)
    }

    /// For a job of this size, or for a usual one.
    pub(crate) fn run_seconds(
        &self,
        known: Option<&Known>,
        product: &str,
        size: Option<u64>,
    ) -> f64 {
        (self.estimate(known, product, |timing| timing.run_seconds(size)))
            .unwrap_or(ASSUMED_RUN_SECONDS)
    }

    fn estimate(
        &self,
        known: Option<&Known>,
        product: &str,
        read: impl Fn(&Timing) -> Option<f64> + Copy,
    ) -> Option<f64> {
        (known.and_then(|known| known.timings.estimate(product, read)))
            .or_else(|| self.overall.estimate(product, read))
    }
}

impl Job<'_> {
    /// As [`Learner::footprint`].
    pub(crate) fn sized(&self, known: Option<&Known>) -> Option<Footprint> {
        let whole = self.whole_footprint(known)?;
        Some(match self.gpu_count() {
            1 => whole,
            gpus => whole.per_gpu(gpus),
        })
    }

    fn whole_footprint(&self, known: Option<&Known>) -> Option<Footprint> {
        let measured = (self.footprint.copied()).or_else(|| known?.footprint);
        let stated = || self.sizing.gpu_memory_bytes.map(|_| Footprint::default());
        Some(measured.or_else(stated)?.sized(self.sizing))
    }

    /// Whether its footprint is only what was measured before it came. The model's files may have
    /// been replaced since.
    pub(crate) fn has_inherited_footprint(&self, known: Option<&Known>) -> bool {
        self.footprint.is_none()
            && self.sizing.gpu_memory_bytes.is_none()
            && known.is_some_and(|known| known.measured_at < self.created)
    }
}

impl Known {
    pub fn rate(&self, now: Time) -> f64 {
        if self.is_superseded {
            return 0.0;
        }
        self.arrivals.rate(now)
    }

    /// For a job of this size on the quickest GPU, if the model has ever run.
    pub fn run_seconds(&self, size: u64) -> Option<f64> {
        (self.timings).estimate("", |timing| timing.run_seconds(Some(size)))
    }

    /// Whether nothing suggests that jobs will ask for it, rather than for a newer revision.
    pub fn is_out_of_date(&self) -> bool {
        self.is_superseded || self.lineage.is_none()
    }

    /// Its URI, if it may be prefetched.
    pub fn loadable(&self) -> Option<&Variant> {
        (self.prefetchable.as_ref())
            .filter(|_| self.works && self.prefetches < MAX_PREFETCHES_PER_JOB)
    }
}

/// What the model takes while it rests on a GPU: measured, or else assumed.
pub(crate) fn weight_bytes(known: Option<&Known>, workload: Workload) -> u64 {
    (known.and_then(|known| known.footprint)).map_or(workload.assumed_bytes(), |f| f.weight_bytes)
}

impl Timings {
    fn add(&mut self, observation: &Observation) {
        let position = self.0.iter().position(|(p, _)| p == observation.product);
        let (product, mut timing) = match position {
            Some(position) => self.0.remove(position),
            None => (observation.product.to_owned(), Timing::default()),
        };
        if let Some((tier, seconds)) = observation.load {
            timing.loaded(Source::of(tier), seconds);
        }
        if observation.size > 0 {
            timing.ran(observation.size, observation.run_seconds);
        }
        if self.0.len() == MAX_PRODUCTS {
            self.0.remove(0);
        }
        self.0.push((product, timing));
    }

    /// An untried product is taken to be as quick as the quickest, so that it gets tried.
    fn estimate(&self, product: &str, read: impl Fn(&Timing) -> Option<f64>) -> Option<f64> {
        let own = self.0.iter().find(|(p, _)| p == product);
        (own.and_then(|(_, timing)| read(timing)))
            .or_else(|| self.0.iter().filter_map(|(_, t)| read(t)).reduce(f64::min))
    }
}

#[cfg(test)]
mod tests {
    use warmset_core::ModelUri;

    use super::*;

    #[test]
    fn memory_is_bounded_and_the_models_in_use_are_kept() {
        let uri = |n: usize| Variant::from(format!("hf://org/m{n}").parse::<ModelUri>().unwrap());
        let mut learner = Learner::default();
        for n in 1..2 * MAX_MODELS {
            learner.arrived(&n.to_string(), &uri(n), true, Time::ZERO);
            learner.arrived("steady", &uri(0), true, Time::ZERO);
        }
        assert_eq!(learner.all().count(), learner.models);
        assert!(learner.models <= MAX_MODELS && learner.namespaces.len() <= MAX_MODELS);
        assert!(learner.known("1", &uri(1).key()).is_none());
        assert!(learner.known("steady", &uri(0).key()).is_some());
    }
}
