//! Compares a demand with a supply.

use warmset_core::{Failure, Footprint, Reason, Report, Size};
use warmset_engine::Room;

use super::demand::{BackendDemand, Demand, ServerMemory};
use super::supply::Supply;
use crate::task::{ModelSpec, TaskError};

pub struct Verdict {
    pub footprint: Footprint,
    pub supply: Supply,
    /// The built-in engine's context and KV cache: as much as fits or, for a model that is refused,
    /// the least that it would take. A server sizes its own, so there both are 0.
    pub capacity: Room,
    backend: BackendDemand,
}

/// What an external runtime's server may take of each of its GPUs.
#[derive(Clone, Copy)]
pub struct Budget {
    pub bytes: u64,
    pub total_bytes: u64,
    /// The part of the model that must stay in host memory.
    pub offload_bytes: u64,
}

impl Verdict {
    pub fn new(demand: &Demand, supply: Supply) -> Self {
        let footprint = demand.footprint;
        let (bytes, other_bytes, token_bytes) = match supply.gpu_usable_bytes() {
            Some(usable_bytes) => (
                usable_bytes,
                footprint.running_bytes(0),
                footprint.kv_term_bytes(1),
            ),
            None => (
                supply.host_allowed_bytes().unwrap_or(0),
                (footprint.host.loaded_bytes()).saturating_add(footprint.workspace_bytes),
                footprint.kv_bytes_per_token,
            ),
        };
        let kv_tokens = bytes.saturating_sub(other_bytes) / token_bytes.max(1);
        let context_length = footprint.context_length_within(kv_tokens);
        let capacity = demand.engine().map(|it| it.room(context_length, kv_tokens));
        Self {
            footprint,
            supply,
            capacity: capacity.unwrap_or(Room {
                context_length: 0,
                kv_tokens: 0,
            }),
            backend: demand.backend,
        }
    }

    /// A refusal shows every term of the sum that does not fit.
    pub fn admit(&self) -> Result<Room, Failure> {
        let most = self.footprint.max_context_length;
        if let Some(asked) = self.footprint.sizing.context_length.filter(|&n| n > most)
            && !self.is_external()
        {
            let message = format!(
                "a context length of {asked} is more than the model's own {most} tokens; lower it \
                 or leave it out"
            );
            return Err(Failure::new(Reason::InvalidRequest, message));
        }
        self.admit_to_gpu()?;
        self.admit_to_host().map(|()| self.capacity)
    }

    /// [`Self::admit`] in a cluster, where the refusal also tells the operator what to try next.
    pub fn admit_task(&self, model: &ModelSpec, report: &mut Report) -> Result<Room, TaskError> {
        self.admit().map_err(|refusal| {
            let (mut reason, mut message) = (refusal.reason, refusal.message);
            if reason == Reason::InsufficientGpuMemory {
                report.usable_bytes = self.supply.gpu_usable_bytes();
            } else if reason == Reason::HostOutOfMemory {
                message += " (a job sets the limit with spec.resources.memory)";
                report.needed_memory_bytes = self.supply.limit_for(self.host_need_bytes());
                // Another CPU slot has held this job's context, so the job can go on there.
                if !self.is_external()
                    && model.revisions.is_some()
                    && model.sizing.context_length.is_some()
                {
                    reason = Reason::InsufficientGpuMemory;
                }
            }
            let with = model.adapter.as_ref().map_or("", |_| " with its adapter");
            let uri = &model.variant.uri;
            TaskError::new(reason, format!("cannot load {uri}{with}: {message}"))
        })
    }

    /// For a server that has been admitted. It returns `None` on the CPU.
    pub fn budget(&self) -> Option<Budget> {
        let (need, usable_bytes) = (&self.footprint, self.supply.gpu_usable_bytes()?);
        let offload_bytes = need.offload_bytes(usable_bytes);
        let wanted_bytes = (self.wanted_gpu_bytes().saturating_sub(offload_bytes))
            .min(usable_bytes.saturating_sub(need.cuda_context_bytes));
        let bytes = (need.sizing.gpu_memory_bytes.filter(|_| offload_bytes == 0))
            .unwrap_or(wanted_bytes.max(Footprint::gpu_budget_bytes(usable_bytes)));
        Some(Budget {
            bytes,
            total_bytes: self.supply.gpu?.total_bytes,
            offload_bytes,
        })
    }

    /// A server's overhead is only an estimate, so it gets half as much KV cache again as it needs.
    fn wanted_gpu_bytes(&self) -> u64 {
        let need = &self.footprint;
        let tokens = need.least_context_length();
        let computed = need.running_bytes(tokens.saturating_add(tokens / 2));
        need.sizing.gpu_memory_bytes.unwrap_or(computed)
    }

    /// Whether a server has all that it wants, so that no other needs to be stopped for it.
    pub fn is_ample_for_server(&self) -> bool {
        let wanted_bytes =
            (self.wanted_gpu_bytes()).saturating_add(self.footprint.cuda_context_bytes);
        (self.supply.gpu_usable_bytes()).is_none_or(|bytes| wanted_bytes <= bytes)
            && self.host_holds(0)
    }

    fn gpus(&self) -> u64 {
        match self.backend {
            BackendDemand::External { gpus, .. } => gpus,
            BackendDemand::Builtin(_) => 1,
        }
    }

    /// What all of a server's GPUs together leave in host memory.
    fn offload_bytes(&self) -> u64 {
        let each =
            (self.supply.gpu_usable_bytes()).map_or(0, |it| self.footprint.offload_bytes(it));
        each.saturating_mul(self.gpus())
    }

    fn server_memory(&self) -> Option<ServerMemory> {
        let BackendDemand::External {
            host: Some(mut memory),
            ..
        } = self.backend
        else {
            return None;
        };
        memory.weights = memory.weights.saturating_add(self.offload_bytes());
        Some(memory)
    }

    fn is_external(&self) -> bool {
        matches!(self.backend, BackendDemand::External { .. })
    }

    fn admit_to_gpu(&self) -> Result<(), Failure> {
        let Some((usable_bytes, supply)) = self.supply.gpu_usable_bytes().zip(self.gpu_supply())
        else {
            return Ok(());
        };
        let fix = match self.backend {
            _ if self.footprint.fits(usable_bytes) => return Ok(()),
            BackendDemand::External {
                may_offload: true, ..
            } if !self.supply.is_unified() => {
                let offload = Size(self.offload_bytes());
                let most = Size(self.supply.max_offload_bytes());
                if offload.0 <= most.0 {
                    return Ok(());
                }
                format!(
                    "it would offload {offload}, and its pod allows {most}: raise spec.resources.memory"
                )
            }
            _ => format!("it takes a larger GPU, or {}", self.smaller()),
        };
        let terms = self.footprint.terms();
        let each = match self.gpus() {
            1 => String::new(),
            gpus => format!(" on each of its {gpus} GPUs"),
        };
        let message = format!("the model needs {terms} of GPU memory{each}, and {supply}; {fix}");
        Err(Failure::new(Reason::InsufficientGpuMemory, message))
    }

    fn admit_to_host(&self) -> Result<(), Failure> {
        if self.host_holds(self.capacity.kv_tokens) {
            return Ok(());
        }
        let message = format!(
            "the model needs {} of host memory, and {}; it takes more memory or a higher limit, \
             or {}",
            self.host_terms(),
            self.host_supply(),
            self.smaller(),
        );
        Err(Failure::new(Reason::HostOutOfMemory, message))
    }

    fn smaller(&self) -> &'static str {
        match self.footprint.sizing.gpu_memory_bytes {
            Some(_) if self.supply.gpu.is_some() => "a smaller stated GPU memory",
            _ => "a smaller model or context length",
        }
    }

    /// Whether the GPU holds all of the context that the job wants.
    pub fn gpu_is_ample(&self) -> bool {
        (self.supply.gpu_usable_bytes()).is_none_or(|bytes| self.footprint.full_bytes() <= bytes)
    }

    /// Likewise for the host.
    pub fn host_is_ample(&self) -> bool {
        self.host_holds(self.footprint.full_context_length())
    }

    fn host_holds(&self, kv_tokens: u64) -> bool {
        (self.supply.host_allowed_bytes()).is_some_and(|bytes| self.host_bytes(kv_tokens) <= bytes)
    }

    /// The computed need for GPU memory with the KV cache full.
    pub fn gpu_need_bytes(&self) -> u64 {
        self.footprint.running_bytes(self.capacity.kv_tokens)
    }

    /// Likewise for host memory.
    pub fn host_need_bytes(&self) -> u64 {
        self.host_bytes(self.capacity.kv_tokens)
    }

    fn host_bytes(&self, kv_tokens: u64) -> u64 {
        let loaded_bytes = self.footprint.host.loaded_bytes();
        if let Some(memory) = self.server_memory() {
            return (memory.own.saturating_add(memory.weights)).saturating_add(memory.kv_cache);
        } else if self.supply.gpu.is_some() {
            return loaded_bytes;
        } else if self.is_external() {
            return self.footprint.weight_bytes;
        }
        (self.footprint.kv_bytes_per_token.saturating_mul(kv_tokens))
            .saturating_add(self.footprint.workspace_bytes)
            .saturating_add(loaded_bytes)
    }

    pub fn host_terms(&self) -> String {
        let (need, host) = (Size(self.host_need_bytes()), self.footprint.host);
        if let Some(memory) = self.server_memory() {
            let [own, weights, cache] = [memory.own, memory.weights, memory.kv_cache].map(Size);
            return format!(
                "{need} (the runtime's hostMemory {own} + weights {weights} + KV cache {cache})"
            );
        } else if self.supply.gpu.is_some() {
            return format!("{need} (overhead: the weights only pass through)");
        }
        let tokens = self.capacity.kv_tokens;
        let files = match self.backend {
            BackendDemand::External { .. } => return format!("{need} (its weights)"),
            BackendDemand::Builtin(engine) if engine.is_quantized_on_load => "files once quantised",
            BackendDemand::Builtin(_) => "files",
        };
        format!(
            "{need} ({} for 110% of its {files} + {} for 60% of its embedding in f32 + KV cache \
             {} for {tokens} tokens + workspace {} + overhead {})",
            Size(host.file_term_bytes()),
            Size(host.embedding_term_bytes()),
            Size(self.footprint.kv_bytes_per_token.saturating_mul(tokens)),
            Size(self.footprint.workspace_bytes),
            Size(host.overhead_bytes),
        )
    }

    pub fn host_supply(&self) -> String {
        let Some((host, allowed_bytes)) =
            (self.supply.host.as_ref()).zip(self.supply.host_allowed_bytes())
        else {
            return "how much there is cannot be read from /proc/meminfo or a cgroup".to_owned();
        };
        let held = match self.supply.held.host_bytes {
            0 => String::new(),
            bytes => format!(", and of {} that the worker's models hold", Size(bytes)),
        };
        let (allowed, memory) = (Size(allowed_bytes), Size(host.bytes));
        format!("may take {allowed} (90% of {memory} {}{held})", host.source)
    }

    pub fn gpu_supply(&self) -> Option<String> {
        let (gpu, usable_bytes) = self.supply.gpu.zip(self.supply.gpu_usable_bytes())?;
        Some(format!(
            "may take {} (the GPU's {} less {} that other processes and the driver hold)",
            Size(usable_bytes),
            Size(gpu.total_bytes),
            Size(gpu.total_bytes.saturating_sub(usable_bytes)),
        ))
    }
}
