//! A model in the worker's memory.

use std::time::Instant;

use warmset_core::{Alpha, Tier, Variant};
use warmset_engine::{AdapterFootprint, Engine};
use warmset_hub::{CacheLock, Commit};

use crate::admission::{Demand, Held};
use crate::models::Commits;

pub struct Resident {
    pub engine: Engine,
    pub variant: Variant,
    pub commits: Commits,
    /// When its URIs were last seen to stand for `commits`.
    pub resolved_at: Option<Instant>,
    /// When it was loaded, or last found under its key. Of two with one key, the later is current.
    pub named_at: Instant,
    /// As its latest task sized it, without an adapter.
    pub demand: Demand,
    pub claims: Vec<CacheLock>,
    pub adapter: Option<ResidentAdapter>,
}

pub struct ResidentAdapter {
    pub repository: String,
    pub commit: Commit,
    pub footprint: AdapterFootprint,
    pub claim: Option<CacheLock>,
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
        let blend = |of: &Variant| -> Option<(String, Alpha)> {
            (of.blend.as_ref()).map(|blend| (blend.uri.repository(), blend.alpha))
        };
        self.commits == *commits
            && self.variant.uri.repository() == variant.uri.repository()
            && self.variant.lineage() == variant.lineage()
            && blend(&self.variant) == blend(variant)
    }

    /// Its need, with its adapter's.
    pub fn full_demand(&self) -> Demand {
        let adapter = self.adapter.as_ref();
        (self.demand).with_adapter(adapter.map(|adapter| adapter.footprint))
    }

    /// The terms of its need that it has met already.
    pub fn own_memory(&self) -> Held {
        let footprint = self.full_demand().footprint;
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

    /// Makes its files the most recently used in the cache.
    pub fn renew_claims(&self) {
        let of_adapter = self.adapter.iter().flat_map(|adapter| &adapter.claim);
        self.claims
            .iter()
            .chain(of_adapter)
            .for_each(CacheLock::renew);
    }
}
