//! The memory of a worker's GPUs, as NVML reports it.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use warmset_core::{Failure, Reason};
use warmset_engine::DeviceMemory;
use warmset_wire::Device;

pub struct Gpus {
    /// `None` on CPU slots.
    nvml: Option<Nvml>,
    devices: Vec<Device>,
}

impl Gpus {
    pub fn open(devices: &[Device]) -> Result<Self, Failure> {
        let gpu = devices.iter().find(|device| **device != Device::Cpu);
        let nvml = gpu.map(|gpu| {
            Nvml::init().map_err(|error| {
                let message = format!(
                    "cannot use {gpu}: NVML does not start ({error}); check the chart's \
                     devices.injection and devices.runtimeClassName"
                );
                Failure::new(Reason::WorkerNotStarted, message)
            })
        });
        Ok(Self {
            nvml: nvml.transpose()?,
            devices: devices.to_vec(),
        })
    }

    pub fn is_cpu(&self) -> bool {
        self.nvml.is_none()
    }

    /// One entry for each GPU, in order. CPU slots have none.
    pub fn memory(&self) -> Result<Vec<DeviceMemory>, Failure> {
        let Some(nvml) = &self.nvml else {
            return Ok(Vec::new());
        };
        let read = |device: &Device| {
            memory_of(nvml, &device.to_string()).map_err(|error| {
                let message = format!("cannot read the memory of {device}: {error}");
                Failure::new(Reason::DeviceError, message)
            })
        };
        self.devices.iter().map(read).collect()
    }
}

fn memory_of(nvml: &Nvml, uuid: &str) -> anyhow::Result<DeviceMemory> {
    let mut gpus = (0..nvml.device_count()?).filter_map(|it| nvml.device_by_index(it).ok());
    let own = gpus.find(|gpu| gpu.uuid().is_ok_and(|it| it.eq_ignore_ascii_case(uuid)));
    let memory = match own.ok_or(NvmlError::NotFound)?.memory_info() {
        Err(NvmlError::NotSupported) => return Ok(DeviceMemory::unified(0)?),
        memory => memory?,
    };
    Ok(DeviceMemory {
        free_bytes: memory.free,
        total_bytes: memory.total,
        context_bytes: 0,
        is_unified: false,
    })
}

/// A server takes the same fraction of each GPU. So the fullest GPU decides the fraction, and the
/// smallest decides how much memory that is.
pub fn tightest(gpus: &[DeviceMemory]) -> Option<DeviceMemory> {
    let smallest = *gpus.iter().min_by_key(|gpu| gpu.total_bytes)?;
    let scaled = gpus.iter().map(|gpu| {
        let product = u128::from(gpu.free_bytes) * u128::from(smallest.total_bytes);
        u64::try_from(product / u128::from(gpu.total_bytes.max(1))).unwrap_or(u64::MAX)
    });
    Some(DeviceMemory {
        free_bytes: scaled.min()?,
        ..smallest
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fullest_gpu_decides_the_share_of_the_smallest() {
        let gpus = [(36, 40), (40, 80)].map(|(free_bytes, total_bytes)| DeviceMemory {
            free_bytes,
            total_bytes,
            context_bytes: 0,
            is_unified: false,
        });
        let tightest = tightest(&gpus).unwrap();
        assert_eq!((tightest.free_bytes, tightest.total_bytes), (20, 40));
    }
}
