//! The memory that a model needs.

use warmset_core::{Footprint, HostFootprint, Sizing};
use warmset_engine::{AdapterFootprint, Device, DeviceError, Outline};

/// The program's own code, stacks and heap, with the requests that it has in hand.
pub(super) const PROCESS_BYTES: u64 = 16 << 20;

/// What a model asks of a device, for one job.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub footprint: Footprint,
    pub(super) backend: BackendDemand,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum BackendDemand {
    Builtin(warmset_engine::Footprint),
    /// A server that may offload keeps in host memory what its GPU cannot hold.
    External {
        may_offload: bool,
        /// The footprint is what each of them needs.
        gpus: u64,
        host: Option<ServerMemory>,
    },
}

/// The host memory that a runtime's server needs, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ServerMemory {
    pub own: u64,
    /// This and the KV cache are 0 on a GPU.
    pub weights: u64,
    pub kv_cache: u64,
}

impl Demand {
    pub fn builtin(device: &Device, model: &Outline) -> Result<Self, DeviceError> {
        let context_bytes = device.memory()?.map_or(0, |gpu| gpu.context_bytes);
        Ok(Self::new(device.footprint(model), context_bytes))
    }

    /// A server whose footprint is not known yet is always admitted.
    pub fn external(footprint: Option<Footprint>, may_offload: bool) -> Self {
        Self {
            footprint: footprint.unwrap_or_default(),
            backend: BackendDemand::External {
                may_offload,
                gpus: 1,
                host: None,
            },
        }
    }

    #[must_use]
    pub fn with_host_memory(mut self, memory: Option<ServerMemory>) -> Self {
        if let BackendDemand::External { host, .. } = &mut self.backend {
            *host = memory;
        }
        self
    }

    /// What a server asks of each of `count` GPUs.
    #[must_use]
    pub fn split_across(mut self, count: usize) -> Self {
        if let BackendDemand::External { gpus, .. } = &mut self.backend {
            (*gpus, self.footprint) = (count as u64, self.footprint.per_gpu(count));
        }
        self
    }

    pub(super) fn new(engine: warmset_engine::Footprint, context_bytes: u64) -> Self {
        let mut host = HostFootprint {
            file_bytes: engine.host_file_bytes,
            embedding_bytes: engine.host_embedding_bytes,
            overhead_bytes: 0,
        };
        // For any but a very small model, the margin in the other terms covers all of the overhead.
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
            heads: None,
            host,
            sizing: Sizing::default(),
        };
        let backend = BackendDemand::Builtin(engine);
        Self { footprint, backend }
    }

    pub fn tokenizer_bytes(&self) -> u64 {
        self.engine()
            .map_or(0, |engine| engine.host_tokenizer_bytes)
    }

    pub(super) fn engine(&self) -> Option<&warmset_engine::Footprint> {
        match &self.backend {
            BackendDemand::Builtin(engine) => Some(engine),
            BackendDemand::External { .. } => None,
        }
    }

    /// An adapter adds to the weights and the workspace. The part of it that is in host memory also
    /// adds to the host's overhead.
    #[must_use]
    pub fn with_adapter(mut self, adapter: Option<AdapterFootprint>) -> Self {
        let is_on_host = self.engine().is_some_and(|it| it.host_weight_bytes > 0);
        let (adapter, footprint) = (adapter.unwrap_or_default(), &mut self.footprint);
        footprint.weight_bytes += adapter.weight_bytes;
        footprint.workspace_bytes += adapter.workspace_bytes;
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
