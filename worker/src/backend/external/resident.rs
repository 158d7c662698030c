//! One server that a worker keeps between tasks, awake or asleep.

use warmset_core::{Footprint, LoadedModel, ModelUri, ResidentModel, Serving, Tier};
use warmset_hub::{CacheLock, Commit};

use super::plan::Plan;
use super::supervisor::Supervisor;
use crate::backend::resolver::Commits;
use crate::task::ModelSpec;

/// Free memory varies a little, so a context within this fraction of the default is as good.
const CONTEXT_TOLERANCE: u64 = 16;

/// The most that a CUDA context and its libraries take.
const MAX_CONTEXT_BYTES: u64 = 1536 << 20;

pub struct Resident {
    pub supervisor: Supervisor,
    pub spec: ModelSpec,
    pub commits: Commits,
    pub adapter_commit: Option<Commit>,
    pub plan: Plan,
    /// The built-in engine cannot run its model.
    pub needs_runtime: bool,
    /// The host memory that it was admitted with.
    pub host_need_bytes: u64,
    /// The most that it has been seen to hold while awake, on each GPU or in a CPU's memory.
    pub awake_bytes: Vec<u64>,
    /// Whether it has the host buffers for sleeping. It keeps them when it wakes, and uses them again.
    pub has_slept: bool,
    /// They keep its files and its compile cache on the node.
    pub cache_locks: Vec<CacheLock>,
}

impl Resident {
    /// Whether `spec` would start the same server, if its model's files are the same. A job's first
    /// task states no context length, and its later ones state the length that the first reported.
    pub fn suits(&self, spec: &ModelSpec) -> bool {
        let is_same_command = |(own, other): (&Serving, &Serving)| {
            (&own.spec, &own.parsers) == (&other.spec, &other.parsers)
                && own.components.chosen().eq(other.components.chosen())
        };
        let own = self.plan.context_length;
        let has_context = match (
            spec.sizing.context_length,
            own.zip(self.plan.default_context_length),
        ) {
            (None, Some((own, default))) => own.abs_diff(default) <= default / CONTEXT_TOLERANCE,
            (asked, _) => asked == own,
        };
        let servings = self.spec.runtime.as_deref().zip(spec.runtime.as_deref());
        servings.is_some_and(is_same_command)
            && spec.variant.key() == self.spec.variant.key()
            && spec.sizing.gpu_memory_bytes == self.spec.sizing.gpu_memory_bytes
            && spec.adapter.as_ref().map(ModelUri::repository)
                == self.spec.adapter.as_ref().map(ModelUri::repository)
            && has_context
    }

    pub fn loaded_model(&self) -> LoadedModel {
        let context_length = self.plan.context_length.unwrap_or(0);
        let revisions = self.commits.revisions(self.adapter_commit.as_ref());
        LoadedModel::new(revisions, context_length)
    }

    /// The estimate, or else what the server holds. What it takes of a CPU's memory says nothing
    /// about what it would take of a GPU.
    pub fn footprint(&self, spec: &ModelSpec) -> Option<Footprint> {
        let measured = self.supervisor.launch.budget.map(|_| Footprint {
            weight_bytes: self.awake_bytes.iter().sum(),
            heads: self.plan.architecture.heads,
            ..Footprint::default()
        });
        Some(self.plan.footprint.or(measured)?.sized(spec.sizing))
    }

    /// Each change is a write to the API server, so small ones are ignored.
    pub fn note_bytes(&mut self, held: Vec<u64>) {
        let most: u64 = self.awake_bytes.iter().sum();
        if self.awake_bytes.is_empty() || held.iter().sum::<u64>() > most + most / 20 {
            self.awake_bytes = held;
        }
    }

    /// Whether it has released the memory on every GPU, if it holds `held`. A sleeping server keeps
    /// its CUDA context and its graphs. They are far less than a quarter, unless it has no KV cache.
    pub fn has_released(&self, held: &[u64]) -> bool {
        // Weights may take half as much on a GPU as in their files.
        let least_freed_bytes = self.plan.weight_bytes / held.len().max(1) as u64 / 4;
        let has_no_cache = self.plan.architecture.kv_cache.is_none();
        (held.iter().zip(&self.awake_bytes)).all(|(&now, &awake)| {
            let keeps_only_context = now <= MAX_CONTEXT_BYTES && now + least_freed_bytes < awake;
            now < awake / 4 || (has_no_cache && keeps_only_context)
        })
    }

    /// What sleeping adds to its host memory. `PyTorch` rounds each pinned buffer up to a power of two.
    pub fn sleep_bytes(&self) -> u64 {
        self.plan.weight_bytes.saturating_mul(2)
    }

    pub fn describe(&self, tier: Tier) -> ResidentModel {
        let bytes = match tier {
            Tier::Gpu => self.awake_bytes.iter().sum(),
            Tier::Host | Tier::Disk => self.plan.weight_bytes,
        };
        ResidentModel {
            needs_runtime: self.needs_runtime,
            ..self.commits.describe(&self.spec.variant, tier, bytes)
        }
    }
}
