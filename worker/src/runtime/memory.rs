//! Whether a model fits a server's device, and how much of that the server may take.
//!
//! NVML names processes by the host's ids, which a pod cannot match with its own. So what a server holds
//! is by how much the GPU's free memory has fallen since it was started.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use warmset_core::{Failure, Footprint, HostFootprint, Reason, Size};
use warmset_wire::Device;

use super::Budget;
use crate::admission::{HostMemory, Source};

pub enum Meter {
    Cpu,
    Gpu { nvml: Box<Nvml>, uuid: String },
}

#[derive(Clone, Copy)]
pub struct Reading {
    pub free_bytes: u64,
    /// A CPU slot has none.
    total_bytes: Option<u64>,
}

impl Meter {
    pub fn open(device: &Device) -> Result<Self, Failure> {
        let Device::Gpu { uuid } = device else {
            return Ok(Self::Cpu);
        };
        let nvml = Nvml::init().map_err(|error| {
            let fix = "check the chart's devices.injection and devices.runtimeClassName";
            let message = format!("cannot use {uuid}: NVML does not start ({error}); {fix}");
            Failure::new(Reason::WorkerNotStarted, message)
        })?;
        let (nvml, uuid) = (nvml.into(), uuid.clone());
        Ok(Self::Gpu { nvml, uuid })
    }

    pub fn read(&self) -> Result<Reading, Failure> {
        let Self::Gpu { nvml, uuid } = self else {
            let unknown =
                || Failure::new(Reason::HostOutOfMemory, "the host's memory cannot be read");
            return Ok(Reading {
                free_bytes: HostMemory::measure().ok_or_else(unknown)?.bytes,
                total_bytes: None,
            });
        };
        read_gpu(nvml, uuid).map_err(|error| {
            Failure::new(
                Reason::DeviceError,
                format!("cannot read the memory of {uuid}: {error}"),
            )
        })
    }
}

/// The most of a model that a server in this pod may keep in host memory.
pub fn max_offload_bytes() -> u64 {
    let pod_bytes = HostMemory::measure().map_or(0, |memory| match memory.source {
        Source::Cgroup { limit_bytes } => limit_bytes,
        Source::Available | Source::Total => memory.bytes,
    });
    Footprint::max_offload_bytes(pod_bytes)
}

fn read_gpu(nvml: &Nvml, uuid: &str) -> Result<Reading, NvmlError> {
    let devices = (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok());
    let mut own =
        devices.filter(|device| device.uuid().is_ok_and(|it| it.eq_ignore_ascii_case(uuid)));
    let memory = own.next().ok_or(NvmlError::NotFound)?.memory_info()?;
    Ok(Reading {
        free_bytes: memory.free,
        total_bytes: Some(memory.total),
    })
}

impl Reading {
    #[must_use]
    pub fn after_freeing(self, bytes: u64) -> Self {
        let free_bytes = self.free_bytes.saturating_add(bytes);
        Self { free_bytes, ..self }
    }

    /// A model whose need is not known is let in. One that is too large may leave up to
    /// `max_offload_bytes` in host memory.
    pub fn admit(
        self,
        need: Option<&Footprint>,
        max_offload_bytes: Option<u64>,
    ) -> Result<Option<Budget>, Failure> {
        let free = Size(self.free_bytes);
        let Some(total_bytes) = self.total_bytes else {
            let weights = Size(need.map_or(0, |need| need.weight_bytes));
            if weights.0 <= HostFootprint::allowed_bytes(free.0) {
                return Ok(None);
            }
            let message = format!(
                "its weights take {weights}, and 90% of {free} of host memory is allowed: use a \
                 smaller model, or raise the runtime's memory"
            );
            return Err(Failure::new(Reason::HostOutOfMemory, message));
        };
        let usual_bytes = Footprint::gpu_budget_bytes(free.0);
        let (bytes, offload_bytes) = match need {
            None => (usual_bytes, 0),
            Some(need) if need.fits(free.0) => {
                let stated = need.sizing.gpu_memory_bytes;
                (stated.unwrap_or(usual_bytes.max(need.least_bytes())), 0)
            }
            Some(need) => {
                let offload_bytes = need.offload_bytes(free.0);
                let why_not = match max_offload_bytes {
                    Some(most) if offload_bytes <= most => None,
                    Some(most) => Some(format!(
                        "; it would offload {}, and its pod has room for {}: raise the runtime's memory",
                        Size(offload_bytes),
                        Size(most)
                    )),
                    None => Some(String::new()),
                };
                if let Some(why_not) = why_not {
                    let terms = need.terms();
                    let message =
                        format!("it needs {terms}, and the GPU has {free} for it{why_not}");
                    return Err(Failure::new(Reason::InsufficientGpuMemory, message));
                }
                (usual_bytes, offload_bytes)
            }
        };
        Ok(Some(Budget {
            bytes,
            total_bytes,
            offload_bytes,
        }))
    }
}
