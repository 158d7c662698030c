//! A model in the worker's memory.

use std::time::Instant;

use warmset_core::{Tier, Variant};
use warmset_engine::{AdapterFootprint, Engine};
use warmset_hub::{CacheLock, Commit};

use crate::admission::{Demand, Held};
use crate::backend::resolver::Commits;

pub struct Resident {
    pub engine: Engine,
    pub variant: Variant,
    pub commits: Commits,
    /// When its URI was last resolved to it. Of two models with one key, the later one is current.
    pub named_at: Instant,
    /// As its latest task sized it, without an adapter.
    pub demand: Demand,
    pub cache_locks: Vec<CacheLock>,
    pub adapter: Option<ResidentAdapter>,
}

pub struct ResidentAdapter {
    pub repository: String,
    pub commit: Commit,
    pub footprint: AdapterFootprint,
    pub cache_lock: Option<CacheLock>,
}

impl Resident {
    pub fn tier(&self) -> Tier {
        match self.engine.parked_bytes() {
            0 => Tier::Gpu,
            _ => Tier::Host,
        }
    }

    /// Whether it has these weights, whatever their revisions were called.
    pub fn is(&self, variant: &Variant, commits: &Commits) -> bool {
        let blend = |of: &Variant| of.blend.as_ref().map(|it| (it.uri.repository(), it.alpha));
        self.commits == *commits
            && self.variant.uri.repository() == variant.uri.repository()
            && self.variant.lineage() == variant.lineage()
            && blend(&self.variant) == blend(variant)
    }

    pub fn demand_with_adapter(&self) -> Demand {
        (self.demand).with_adapter(self.adapter.as_ref().map(|adapter| adapter.footprint))
    }

    /// The part of its demand that it holds already.
    pub fn held(&self) -> Held {
        let footprint = self.demand_with_adapter().footprint;
        Held {
            gpu_bytes: match self.tier() {
                Tier::Gpu => footprint.weight_bytes,
                _ => 0,
            },
            host_bytes: footprint.host.loaded_bytes(),
        }
    }

    pub fn remove_adapter(&mut self) {
        if self.adapter.take().is_some() {
            self.engine.remove_adapter();
        }
    }

    /// Makes its files the most recently used in the disk cache.
    pub fn touch_files(&self) {
        let of_adapter = self.adapter.iter().flat_map(|adapter| &adapter.cache_lock);
        (self.cache_locks.iter().chain(of_adapter)).for_each(CacheLock::renew);
    }
}
