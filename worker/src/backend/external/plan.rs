//! Sizes a server for one model on a worker's devices: its memory, its context and its concurrency.

use warmset_core::{Failure, Footprint, Placeholder, Reason, Runtime, Serving};

use super::quantization;
use crate::admission::{Budget, Demand, ServerMemory};
use crate::backend::architecture::{Architecture, KvCache};
use crate::task::ModelSpec;

const GIB: u64 = 1 << 30;
/// Besides its window, a sliding layer holds the tokens of the steps that are in progress.
const IN_FLIGHT_TOKENS: u64 = 16_384;
/// On a CPU slot, a context that the job does not state is cut to fit a KV cache of this size.
const CPU_KV_CACHE_BYTES: u64 = 2 * GIB;
/// Servers compute in 32 bits on a CPU, which doubles the weights and the KV cache.
const CPU_GROWTH: u64 = 2;
/// The length that a request is assumed to have, when requests are counted against a CPU's KV cache.
const TYPICAL_TOKENS: u64 = 1024;
/// The estimates are rough, so they never lower the concurrency below this.
const MIN_CONCURRENCY: u64 = 8;

/// What a plan is made from.
pub struct Planner<'a> {
    pub spec: &'a ModelSpec,
    pub serving: &'a Serving,
    pub architecture: Architecture,
    pub file_bytes: u64,
    pub devices: usize,
    /// The free memory of the tightest GPU, with no server running. CPU slots have none.
    pub usable_bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Plan {
    /// Of the whole model. It is `None` if it will be known only once the server has run.
    pub footprint: Option<Footprint>,
    pub demand: Demand,
    pub architecture: Architecture,
    /// `None` leaves it to the server.
    pub context_length: Option<u64>,
    /// What a job that states no context length gets on these devices.
    pub default_context_length: Option<u64>,
    pub weight_bytes: u64,
    /// For each CPU slot. A GPU has none.
    pub cpu_kv_cache_bytes: Option<u64>,
    concurrency: usize,
    devices: usize,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan, Failure> {
        self.check_heads()?;
        let default_context_length = self.default_context_length();
        let context_length = self.spec.sizing.context_length.or(default_context_length);
        let footprint = self.footprint(context_length);
        let cpu_kv_cache_bytes = self.cpu_kv_cache_bytes(context_length);

        let mut admitted = footprint.unwrap_or_default();
        admitted.sizing.context_length = context_length;
        let may_offload = self.serving.offloads && self.runtime().can_offload();
        let mut demand = Demand::external(Some(admitted), may_offload)
            .with_host_memory(self.host_memory(cpu_kv_cache_bytes));
        if self.usable_bytes.is_some() {
            demand = demand.split_across(self.devices);
        }
        let mut concurrency = self.runtime().concurrency();
        if let Some((bytes, cache)) = cpu_kv_cache_bytes.zip(self.architecture.kv_cache) {
            let request_bytes = self.cpu_token_bytes(cache).saturating_mul(TYPICAL_TOKENS);
            concurrency = concurrency.min(requests_within(bytes, request_bytes));
        }
        Ok(Plan {
            footprint,
            demand,
            architecture: self.architecture,
            context_length,
            default_context_length,
            weight_bytes: self.weight_bytes(),
            cpu_kv_cache_bytes,
            concurrency,
            devices: self.devices,
        })
    }

    fn runtime(&self) -> &Runtime {
        &self.serving.spec
    }

    fn check_heads(&self) -> Result<(), Failure> {
        let gpus = u32::try_from(self.devices).unwrap_or(u32::MAX);
        let Some(heads) = self.architecture.heads.filter(|it| !it.split_across(gpus)) else {
            return Ok(());
        };
        let counts = self.with_heads().gpu_counts().map(|it| it.to_string());
        let message = format!(
            "{} has {} attention heads and {} KV heads, which cannot be split across {gpus} GPUs: \
             set spec.gpusPerWorker to one of {}, or leave it out",
            self.spec.variant.uri,
            heads.query,
            heads.key_value,
            counts.collect::<Vec<_>>().join(", "),
        );
        Err(Failure::new(Reason::InvalidRequest, message))
    }

    fn with_heads(&self) -> Footprint {
        Footprint {
            heads: self.architecture.heads,
            ..Footprint::default()
        }
    }

    fn weight_bytes(&self) -> u64 {
        let asked = self.spec.variant.quantization.as_ref();
        quantization::loaded_bytes(self.file_bytes, &self.architecture, asked)
    }

    /// The weights and the runtime's overhead, if its rule derives them from the files.
    fn without_cache(&self) -> Option<Footprint> {
        let rule = self.runtime().footprint.clone().unwrap_or_default();
        let [weight_bytes, workspace_bytes] = rule.terms(self.weight_bytes())?;
        Some(Footprint {
            weight_bytes,
            workspace_bytes,
            ..self.with_heads()
        })
    }

    /// The model's cache, if the worker sizes it. It does for a runtime that can be given more GPUs
    /// to hold a context, unless the job's `gpuMemory` says that the estimate is too high.
    fn sized_cache(&self) -> Option<(Footprint, KvCache)> {
        let takes = |placeholder| self.runtime().takes(placeholder);
        let (mut base, cache) = self.without_cache().zip(self.architecture.kv_cache)?;
        // The overhead includes a CUDA context, which a server does not count in its share of a GPU.
        base.cuda_context_bytes = base.workspace_bytes / 4;
        base.workspace_bytes -= base.cuda_context_bytes;
        base.max_context_length = cache.max_context_length;
        base.kv_bytes_per_token = cache.full_bytes + cache.sliding_bytes;
        let is_overruled = (self.spec.sizing.gpu_memory_bytes).is_some_and(|it| !base.fits(it));
        (takes(Placeholder::ContextLength) && takes(Placeholder::Gpus) && !is_overruled)
            .then_some((base, cache))
    }

    pub fn footprint(&self, context_length: Option<u64>) -> Option<Footprint> {
        let sizing = self.spec.sizing;
        let Some(((base, cache), tokens)) = self.sized_cache().zip(context_length) else {
            let stated = sizing.gpu_memory_bytes.map(|_| self.with_heads());
            return Some(self.without_cache().or(stated)?.sized(sizing));
        };
        // Sliding layers stop growing, so their cost for each token depends on the context.
        let held_tokens = tokens.min(cache.window + IN_FLIGHT_TOKENS);
        let sliding_bytes = cache.sliding_bytes.saturating_mul(held_tokens);
        Some(Footprint {
            kv_bytes_per_token: cache.full_bytes + sliding_bytes.div_ceil(tokens.max(1)),
            // A server may be set up to extend a model's context, so it judges a longer one.
            max_context_length: cache.max_context_length.max(tokens),
            ..base.sized(sizing)
        })
    }

    /// On a GPU, one request may fill half of the memory that is left for the KV cache. The rest is
    /// for other requests, and for a server whose overhead is higher than its runtime says.
    fn default_context_length(&self) -> Option<u64> {
        let (base, cache) = self.sized_cache()?;
        let Some(usable_bytes) = self.usable_bytes else {
            let tokens = CPU_KV_CACHE_BYTES / self.cpu_token_bytes(cache);
            return Some(base.context_length_within(tokens));
        };
        let share = base.per_gpu(self.devices);
        let bytes = match self.spec.sizing.gpu_memory_bytes {
            Some(stated) => stated / self.devices as u64,
            None if self.serving.offloads => {
                usable_bytes.saturating_add(share.offload_bytes(usable_bytes))
            }
            None => usable_bytes,
        };
        let cache_bytes = bytes.saturating_sub(share.running_bytes(0)) / 2;
        let mut tokens = cache_bytes / share.kv_term_bytes(1);
        let held_tokens = cache.window + IN_FLIGHT_TOKENS;
        if tokens > held_tokens {
            let left_bytes = cache_bytes - share.kv_term_bytes(held_tokens);
            tokens = held_tokens + left_bytes / self.token_bytes(cache.full_bytes);
        }
        Some(base.context_length_within(tokens))
    }

    /// What one token takes on each device, if it takes `bytes` in the whole model.
    fn token_bytes(&self, bytes: u64) -> u64 {
        let whole = Footprint {
            kv_bytes_per_token: bytes.max(1),
            ..self.with_heads()
        };
        whole.per_gpu(self.devices).kv_term_bytes(1)
    }

    fn cpu_token_bytes(&self, cache: KvCache) -> u64 {
        self.token_bytes(cache.full_bytes + cache.sliding_bytes) * CPU_GROWTH
    }

    fn cpu_kv_cache_bytes(&self, context_length: Option<u64>) -> Option<u64> {
        if self.usable_bytes.is_some() || !self.runtime().takes(Placeholder::CpuKvCacheGib) {
            return None;
        }
        let known = self.architecture.kv_cache.zip(context_length);
        let bytes = known.map_or(0, |(cache, tokens)| {
            self.cpu_token_bytes(cache).saturating_mul(tokens)
        });
        Some(bytes.div_ceil(GIB).max(1).saturating_mul(GIB))
    }

    fn host_memory(&self, cpu_kv_cache_bytes: Option<u64>) -> Option<ServerMemory> {
        let rule = self.runtime().host_memory?;
        // The files count too, because vLLM takes their page cache for memory that is in use.
        let cpu_weight_bytes = self.file_bytes.saturating_mul(CPU_GROWTH + 1);
        let kv_cache_bytes = cpu_kv_cache_bytes.unwrap_or(0);
        Some(ServerMemory {
            own: rule.bytes(self.file_bytes, self.devices),
            weights: self.usable_bytes.map_or(cpu_weight_bytes, |_| 0),
            kv_cache: kv_cache_bytes.saturating_mul(self.devices as u64),
        })
    }
}

impl Plan {
    /// Each request of a hybrid model has a state of its own, and vLLM does not start unless its
    /// cache holds one for every request that it may be sent.
    pub fn concurrency(&self, budget: Option<Budget>) -> usize {
        let state_bytes = self.architecture.state_bytes / self.devices as u64;
        let is_sized = self.default_context_length.is_some();
        let Some(budget) = budget.filter(|_| is_sized && state_bytes > 0) else {
            return self.concurrency;
        };
        let bytes = budget.bytes.saturating_add(budget.offload_bytes);
        let cache_bytes = bytes.saturating_sub(self.demand.footprint.running_bytes(0));
        (self.concurrency).min(requests_within(cache_bytes, state_bytes))
    }
}

fn requests_within(bytes: u64, request_bytes: u64) -> usize {
    usize::try_from((bytes / request_bytes).max(MIN_CONCURRENCY)).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests;
