//! Reads the list of GPUs.

use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::CudaComputeCapability;
use nvml_wrapper::{Device, Nvml};
use serde::Serialize;

/// A GPU as NVML describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// Its place in NVML's list, which may change at a reboot.
    pub index: u32,
    pub uuid: String,
    pub product: String,
    pub memory_total_bytes: u64,
    pub memory_free_bytes: u64,
    /// Major and minor, as in `9.0`.
    pub compute_capability: String,
    pub multiprocessors: Option<u32>,
    /// Since the GPU was last reset. `None` if it has no ECC, or has it off.
    pub uncorrected_ecc_errors: Option<u64>,
}

/// One reading of every GPU. A GPU that cannot be read does not hide the others.
#[derive(Debug, Default)]
pub struct Scan {
    pub cards: Vec<Card>,
    pub unreadable: Vec<Unreadable>,
}

#[derive(Debug, thiserror::Error)]
#[error("the GPU at NVML index {index} cannot be read: {cause}")]
pub struct Unreadable {
    index: u32,
    cause: NvmlError,
}

impl Unreadable {
    /// Its index, if the driver says that the GPU has fallen off the bus.
    pub fn lost_index(&self) -> Option<u32> {
        matches!(self.cause, NvmlError::GpuLost).then_some(self.index)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error(
        "no NVIDIA driver was found ({0}). Install the driver; in a pod, also set the chart's \
         devices.runtimeClassName to the NVIDIA container runtime's class. On a node with no GPU, \
         set devices.source=cpu"
    )]
    NoLibrary(String),
    #[error("the NVIDIA driver cannot be used: {0}. Check that nvidia-smi works on the node")]
    Unusable(NvmlError),
}

impl From<NvmlError> for DriverError {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::LibloadingError(cause) => {
                Self::NoLibrary(format!("{:#}", anyhow::Error::new(cause)))
            }
            other => Self::Unusable(other),
        }
    }
}

/// Loading NVML can take seconds, so keep it while it works.
pub fn open() -> Result<Nvml, DriverError> {
    Ok(Nvml::init()?)
}

pub fn scan(nvml: &Nvml) -> Result<Scan, DriverError> {
    let mut scan = Scan::default();
    for index in 0..nvml.device_count()? {
        match read_card(nvml, index) {
            Ok(card) => scan.cards.push(card),
            Err(cause) => scan.unreadable.push(Unreadable { index, cause }),
        }
    }
    Ok(scan)
}

fn read_card(nvml: &Nvml, index: u32) -> Result<Card, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let memory = device.memory_info()?;
    let capability = device.cuda_compute_capability()?;
    let cores = (device.num_cores().ok()).zip(cores_per_multiprocessor(&capability));
    Ok(Card {
        index,
        uuid: device.uuid()?,
        product: device.name()?,
        memory_total_bytes: memory.total,
        memory_free_bytes: memory.free,
        compute_capability: format!("{}.{}", capability.major, capability.minor),
        multiprocessors: cores.map(|(all, each)| all / each),
        uncorrected_ecc_errors: uncorrected_ecc_errors(&device),
    })
}

/// NVML counts the multiprocessors of a MIG instance, but only the cores of a whole GPU.
fn cores_per_multiprocessor(capability: &CudaComputeCapability) -> Option<u32> {
    match (capability.major, capability.minor) {
        (6 | 8, 0) | (7, _) => Some(64),
        (6 | 8..=12, _) => Some(128),
        _ => None,
    }
}

pub fn uncorrected_ecc_errors(device: &Device) -> Option<u64> {
    (device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)).ok()
}
