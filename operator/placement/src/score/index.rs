//! An index of a large fleet, so that a decision prices a few GPUs and not thousands.
//!
//! GPUs of one product run a job equally fast. So the best is near the front of one of that
//! product's buckets, each of which is sorted by the part of the price that is the GPU's own.

use std::collections::BTreeSet;

use foldhash::HashMap;
use warmset_core::{ModelKey, Tier};

use super::forecast::{Forecast, Load};
use crate::filter::Filter;
use crate::fleet::Fleet;
use crate::learner::Known;
use crate::snapshot::{Identity, Job, Tenant, Worker};

/// How many GPUs that the job may use are taken from the front of each bucket.
const DEPTH: usize = 4;
/// Ranks a GPU whose worker has several after all the other idle ones.
const WIDE_WORKER_SECONDS: f64 = 1e9;
/// Ranks a GPU of an empty node after the other empty ones.
const EMPTY_NODE_SECONDS: f64 = 1e-6;

/// A bucket that names a PVC has only the GPUs whose workers mount it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Bucket<'a> {
    /// It holds this model. Sorted by when it is free.
    Warm(usize, Option<&'a str>),
    /// It is idle, and has this model in host memory or on disk.
    Near(usize),
    /// It is idle, and holds a revision of this lineage that no job is expected to ask for.
    Outdated(Identity<'a>, &'a ModelKey),
    /// It is idle, with a worker of this identity. Sorted by the worth of its least wanted copy.
    Own(Identity<'a>, Option<&'a str>),
    /// It is idle. Sorted by what replacing its worker would cost.
    Idle,
    /// Sorted by when it is free.
    Busy,
}

pub struct CandidateIndex<'a> {
    products: Vec<&'a str>,
    /// Each GPU's rank and index, by product and bucket.
    ranked: HashMap<(usize, Bucket<'a>), BTreeSet<(u64, usize)>>,
    /// Where each GPU is listed.
    places: Vec<Vec<(usize, Bucket<'a>, u64)>>,
}

impl<'a> CandidateIndex<'a> {
    pub fn new(forecast: &Forecast<'a>) -> Self {
        let mut index = Self {
            products: Vec::new(),
            ranked: HashMap::default(),
            places: vec![Vec::new(); forecast.gpus.len()],
        };
        for gpu in 0..forecast.gpus.len() {
            index.update(forecast, gpu);
        }
        index
    }

    pub fn update(&mut self, forecast: &Forecast<'a>, gpu: usize) {
        for (product, bucket, rank) in self.places[gpu].drain(..) {
            (self.ranked.entry((product, bucket)).or_default()).remove(&(rank, gpu));
        }
        let state = &forecast.gpus[gpu];
        if !state.in_service || (!state.idle && state.free_in_seconds == 0.0) {
            return;
        }
        let known = self.products.iter().position(|&p| p == state.gpu.product);
        let product = known.unwrap_or_else(|| {
            self.products.push(state.gpu.product);
            self.products.len() - 1
        });
        let mut insert = |bucket, seconds: f64| {
            // The bits of floats that are not negative sort as their values do.
            let rank = seconds.abs().to_bits();
            (self.ranked.entry((product, bucket)).or_default()).insert((rank, gpu));
            self.places[gpu].push((product, bucket, rank));
        };
        let mounts = state.tenant.iter().flat_map(|own| &own.profile.pvcs);
        let pvcs = mounts.map(|mount| Some(mount.name.as_str())).chain([None]);
        for pvc in pvcs.clone() {
            for &(model, _) in &state.held {
                insert(Bucket::Warm(model, pvc), state.free_in_seconds);
            }
        }
        if !state.idle {
            return insert(Bucket::Busy, state.free_in_seconds);
        }
        let worths = state
            .held
            .iter()
            .map(|&(model, _)| forecast.worth(gpu, model));
        let stop = match state.gpu.worker {
            Worker::None if state.is_on_empty_node => EMPTY_NODE_SECONDS,
            Worker::None => 0.0,
            _ if !state.gpu.members.is_empty() => WIDE_WORKER_SECONDS,
            _ => forecast.learner.start_seconds(),
        };
        insert(Bucket::Idle, stop + worths.sum::<f64>());
        let loss = forecast.least_loss(gpu);
        if let Some(tenant) = state.tenant {
            pvcs.for_each(|pvc| insert(Bucket::Own(tenant.identity(), pvc), loss));
            for old in state.gpu.resident.iter().filter(|r| r.tier == Tier::Gpu) {
                let known = forecast.learner.known(tenant.namespace, &old.model);
                if known.is_none_or(Known::is_out_of_date) {
                    insert(Bucket::Outdated(tenant.identity(), old.lineage), 0.0);
                }
            }
        }
        for resident in state.gpu.resident.iter().filter(|r| r.tier != Tier::Gpu) {
            let own = state
                .tenant
                .filter(|own| resident.namespace.is_none_or(|n| n == own.namespace));
            if let Some(tenant) = own.or(resident.namespace.map(Tenant::plain))
                && let Some(model) = forecast.known_id(tenant, &resident.model)
            {
                insert(Bucket::Near(model), loss);
            }
        }
    }

    /// It includes an idle GPU if the job may use any.
    pub fn shortlist(
        &self,
        forecast: &Forecast<'a>,
        fleet: &Fleet,
        job: &Job<'a>,
        load: Load<'a>,
        suits: &dyn Fn(usize) -> bool,
    ) -> Vec<usize> {
        let (filter, identity) = (Filter::of(job), job.tenant().identity());
        let pvc = job.profile.pvcs.first().map(|mount| mount.name.as_str());
        let may_use = |&index: &usize| {
            let slot = &fleet.slots[index];
            (slot.is_idle() || (slot.tasks > 0 && !slot.is_reserved))
                && slot.has_room_for(job)
                && suits(index)
                && filter.allows(slot.gpu, &fleet.snapshot.nodes[slot.gpu.node])
        };
        let mut gpus = Vec::new();
        for product in 0..self.products.len() {
            for (bucket, must_serve) in [
                (Bucket::Warm(load.model, pvc), true),
                (Bucket::Near(load.model), false),
                (Bucket::Outdated(identity, job.lineage), true),
                (Bucket::Own(identity, pvc), true),
                (Bucket::Idle, false),
                (Bucket::Busy, false),
            ] {
                let listed = self.ranked.get(&(product, bucket)).into_iter().flatten();
                let usable = (listed.map(|&(_, gpu)| gpu)).filter(|gpu| {
                    (!must_serve || forecast.gpus[*gpu].serves(load)) && may_use(gpu)
                });
                gpus.extend(usable.take(DEPTH + job.failed_on.len()));
            }
        }
        gpus.sort_unstable();
        gpus.dedup();
        gpus
    }
}
