//! Whether a model may be loaded, and with how much room. It is decided from the model's headers,
//! before any weights are fetched.
//!
//! ```text
//! GPU:   weights + KV cache + workspace + CUDA context  ≤  free memory
//! host:  110% of the files + 60% of the f32 embedding + overhead  ≤  90% of memory
//! ```
//!
//! The files of a model that is quantised while it loads count as if they had been saved so.
//!
//! On the CPU, the KV cache and the workspace count in the second line, and there is no first. On a
//! GPU the weights only pass through the host, so the second line has only the overhead.

mod host_memory;
#[cfg(test)]
mod tests;

use warmset_core::{Failure, Footprint, HostFootprint, Reason, Size, Sizing};
use warmset_engine::{AdapterFootprint, Device, DeviceError, DeviceMemory, Outline, Room};

pub use self::host_memory::{HostMemory, Source};

/// The program's own code, stacks and heap, with the requests that it has in hand.
const PROCESS_BYTES: u64 = 16 << 20;

/// What a model asks of a device, for one job.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub footprint: Footprint,
    engine: warmset_engine::Footprint,
}

impl Demand {
    pub fn measure(device: &Device, model: &Outline) -> Result<Self, DeviceError> {
        let context_bytes = device.memory()?.map_or(0, |gpu| gpu.context_bytes);
        Ok(Self::new(device.footprint(model), context_bytes))
    }

    fn new(engine: warmset_engine::Footprint, context_bytes: u64) -> Self {
        let mut host = HostFootprint {
            file_bytes: engine.host_file_bytes,
            embedding_bytes: engine.host_embedding_bytes,
            overhead_bytes: 0,
        };
        // For any but a very small model, the other terms' margin has room for all of the overhead.
        host.overhead_bytes = (engine.host_tokenizer_bytes)
            .saturating_add(engine.host_buffer_bytes + PROCESS_BYTES)
            .saturating_add(engine.host_weight_bytes.max(host.file_bytes))
            .saturating_sub(host.loaded_bytes());
        let footprint = Footprint {
            weight_bytes: engine.weight_bytes,
            workspace_bytes: engine.workspace_bytes,
            kv_bytes_per_token: engine.kv_bytes_per_token,
            cuda_context_bytes: context_bytes + engine.scratch_bytes,
            max_context_length: engine.max_context_length,
            host,
            sizing: Sizing::default(),
        };
        Self { footprint, engine }
    }

    pub fn tokenizer_bytes(&self) -> u64 {
        self.engine.host_tokenizer_bytes
    }

    /// An adapter adds to the weights and the workspace, and to the host's overhead for as much of
    /// it as lies there.
    #[must_use]
    pub fn with_adapter(mut self, adapter: Option<AdapterFootprint>) -> Self {
        let (adapter, footprint) = (adapter.unwrap_or_default(), &mut self.footprint);
        footprint.weight_bytes += adapter.weight_bytes;
        footprint.workspace_bytes += adapter.workspace_bytes;
        let is_on_host = self.engine.host_weight_bytes > 0;
        footprint.host.overhead_bytes = (footprint.host.overhead_bytes)
            .saturating_add(adapter.host_buffer_bytes)
            .saturating_add(if is_on_host { adapter.weight_bytes } else { 0 });
        self
    }

    #[must_use]
    pub fn sized(self, sizing: Sizing) -> Self {
        Self {
            footprint: self.footprint.sized(sizing),
            ..self
        }
    }
}

/// Memory that the worker holds, and could give to a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    pub gpu_bytes: u64,
    pub host_bytes: u64,
}

/// The memory that there is. What other processes hold is not in it.
#[derive(Clone, Debug)]
pub struct Supply {
    /// `None` on the CPU.
    pub gpu: Option<DeviceMemory>,
    /// `None` if it cannot be found out.
    pub host: Option<HostMemory>,
    pub held: Held,
}

impl Supply {
    pub fn measure(device: &Device, held: Held) -> Result<Self, DeviceError> {
        Ok(Self {
            gpu: device.memory()?,
            host: HostMemory::measure(),
            held,
        })
    }

    /// The CUDA context is a term of every need, so what it has taken already counts as usable.
    pub fn gpu_usable_bytes(&self) -> Option<u64> {
        (self.gpu).map(|gpu| gpu.free_bytes + gpu.context_bytes + self.held.gpu_bytes)
    }

    pub fn host_allowed_bytes(&self) -> Option<u64> {
        let memory_bytes = self.host.as_ref()?.bytes;
        let memory_bytes = memory_bytes.saturating_add(self.held.host_bytes);
        Some(HostFootprint::allowed_bytes(memory_bytes))
    }
}

/// A demand set against a supply.
pub struct Verdict {
    pub footprint: Footprint,
    pub supply: Supply,
    /// As much as fits. For a model that is refused, the least that it would take.
    pub room: Room,
    is_quantized_on_load: bool,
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
        Self {
            footprint,
            supply,
            room: demand.engine.room(context_length, kv_tokens),
            is_quantized_on_load: demand.engine.is_quantized_on_load,
        }
    }

    /// The room to run in, or why there is none, with every term.
    pub fn admit(&self) -> Result<Room, Failure> {
        let most = self.footprint.max_context_length;
        if let Some(asked) = self.footprint.sizing.context_length.filter(|&n| n > most) {
            let message = format!(
                "a context length of {asked} is more than the model's own {most} tokens; lower it \
                 or leave it out"
            );
            return Err(Failure::new(Reason::InvalidRequest, message));
        }
        self.admit_to_gpu()?;
        self.admit_to_host().map(|()| self.room)
    }

    fn admit_to_gpu(&self) -> Result<(), Failure> {
        match self.supply.gpu_usable_bytes().zip(self.gpu_supply()) {
            Some((usable_bytes, supply)) if !self.footprint.fits(usable_bytes) => {
                let (terms, fix) = (self.footprint.terms(), self.smaller());
                let message = format!(
                    "the model needs {terms} of GPU memory, and {supply}; it takes a larger GPU, \
                     or {fix}"
                );
                Err(Failure::new(Reason::InsufficientGpuMemory, message))
            }
            _ => Ok(()),
        }
    }

    fn admit_to_host(&self) -> Result<(), Failure> {
        if self.host_holds(self.room.kv_tokens) {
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
        self.footprint.running_bytes(self.room.kv_tokens)
    }

    /// Likewise for host memory.
    pub fn host_need_bytes(&self) -> u64 {
        self.host_bytes(self.room.kv_tokens)
    }

    fn host_bytes(&self, kv_tokens: u64) -> u64 {
        let loaded_bytes = self.footprint.host.loaded_bytes();
        if self.supply.gpu.is_some() {
            return loaded_bytes;
        }
        (self.footprint.kv_bytes_per_token.saturating_mul(kv_tokens))
            .saturating_add(self.footprint.workspace_bytes)
            .saturating_add(loaded_bytes)
    }

    pub fn host_terms(&self) -> String {
        let (need, host) = (Size(self.host_need_bytes()), self.footprint.host);
        if self.supply.gpu.is_some() {
            return format!("{need} (overhead: the weights only pass through)");
        }
        let tokens = self.room.kv_tokens;
        let files = if self.is_quantized_on_load {
            "files once quantised"
        } else {
            "files"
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
