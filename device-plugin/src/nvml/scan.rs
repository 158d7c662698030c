//! Reads the list of GPUs.

use anyhow::anyhow;
use nvml_wrapper::enum_wrappers::device::{
    EccCounter, MemoryError, P2pCapabilitiesIndex, P2pStatus,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::CudaComputeCapability;
use nvml_wrapper::{Device, Nvml};
use serde::Serialize;

const NVML_DEVICE_MIG_ENABLE: u32 = 1;

/// A GPU as NVML describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// Its place in NVML's list, which may change at a reboot.
    pub index: u32,
    /// The N of its device node, `/dev/nvidiaN`. `None` where it has none, as under WSL.
    pub minor: Option<u32>,
    pub uuid: String,
    pub product: String,
    pub memory_total_bytes: u64,
    pub memory_free_bytes: u64,
    /// Whether it uses the host's memory, as GB10 does.
    pub unified_memory: bool,
    /// Major and minor, as in `9.0`.
    pub compute_capability: String,
    pub multiprocessors: Option<u32>,
    /// Since the GPU was last reset. `None` if it has no ECC, or has it off.
    pub uncorrected_ecc_errors: Option<u64>,
    /// The UUIDs of the GPUs that it reaches over `NVLink`, directly or through an `NVSwitch`.
    pub nvlink_peers: Vec<String>,
}

/// A GPU that works, but that Warmset cannot use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub index: u32,
    pub uuid: String,
    pub product: String,
    pub reason: &'static str,
}

const IN_MIG_MODE: &str =
    "it is in MIG mode, and Warmset uses only whole GPUs. To use it, disable MIG on it";
const NO_PERMISSION: &str = "the driver refuses to show its memory, as it does in MIG mode, and \
                             Warmset uses only whole GPUs. To use it, disable MIG on it";

enum Reading {
    Usable(Card),
    Skipped(Skipped),
}

/// One reading of every GPU. A GPU that cannot be read does not hide the others.
#[derive(Default)]
pub struct Scan {
    pub cards: Vec<Card>,
    pub skipped: Vec<Skipped>,
    /// Why each of the others cannot be read.
    pub problems: Vec<String>,
    /// The NVML indices of those that have fallen off the bus.
    pub lost: Vec<u32>,
}

impl Scan {
    /// Whether the driver knows of any GPU at all, even a lost one.
    pub fn reached_a_gpu(&self) -> bool {
        !(self.cards.is_empty() && self.skipped.is_empty() && self.lost.is_empty())
    }
}

fn explain(error: NvmlError) -> anyhow::Error {
    match error {
        NvmlError::LibloadingError(cause) => anyhow!(
            "no NVIDIA driver was found ({:#}). Install the driver; in a pod, also use the chart's \
             preset for your platform, or set devices.runtimeClassName to the NVIDIA container \
             runtime's class. On a node with no GPU, set devices.source=cpu",
            anyhow::Error::new(cause)
        ),
        other => anyhow!(
            "the NVIDIA driver cannot be used: {other}. Check that nvidia-smi works on the node"
        ),
    }
}

/// Loading NVML can take seconds, so keep it while it works.
pub fn open() -> anyhow::Result<Nvml> {
    Nvml::init().map_err(explain)
}

pub fn scan(nvml: &Nvml) -> anyhow::Result<Scan> {
    let mut scan = Scan::default();
    for index in 0..nvml.device_count().map_err(explain)? {
        match read_card(nvml, index) {
            Ok(Reading::Usable(card)) => scan.cards.push(card),
            Ok(Reading::Skipped(gpu)) => scan.skipped.push(gpu),
            Err(cause) => {
                let problem = format!("the GPU at NVML index {index} cannot be read: {cause}");
                scan.problems.push(problem);
                let is_lost = matches!(cause.downcast_ref(), Some(NvmlError::GpuLost));
                scan.lost.extend(is_lost.then_some(index));
            }
        }
    }
    find_nvlink_peers(nvml, &mut scan.cards);
    Ok(scan)
}

/// Links only guide placement, so a pair about which the driver cannot say counts as not linked.
fn find_nvlink_peers(nvml: &Nvml, cards: &mut [Card]) {
    let devices: Vec<_> = (cards.iter().map(|it| nvml.device_by_index(it.index).ok())).collect();
    for (a, b) in (0..cards.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
        if let (Some(one), Some(other)) = (&devices[a], &devices[b])
            && let Ok(P2pStatus::Ok) = one.p2p_status(other, P2pCapabilitiesIndex::NvLink)
        {
            for (card, peer) in [(a, b), (b, a)] {
                let uuid = cards[peer].uuid.clone();
                cards[card].nvlink_peers.push(uuid);
            }
        }
    }
}

fn read_card(nvml: &Nvml, index: u32) -> anyhow::Result<Reading> {
    let device = nvml.device_by_index(index)?;
    let (uuid, product) = (device.uuid()?, device.name()?);
    let skip = |reason| {
        Ok(Reading::Skipped(Skipped {
            index,
            uuid: uuid.clone(),
            product: product.clone(),
            reason,
        }))
    };
    match device.mig_mode() {
        Ok(mode) if mode.current == NVML_DEVICE_MIG_ENABLE => return skip(IN_MIG_MODE),
        Ok(_) | Err(NvmlError::NotSupported | NvmlError::NoPermission) => {}
        Err(error) => return Err(error.into()),
    }
    let (free, total, unified_memory) = match device.memory_info() {
        Ok(memory) => (memory.free, memory.total, false),
        Err(NvmlError::NotSupported) => {
            let (free, total) = warmset_cuda::unified_memory()?;
            (free as u64, total as u64, true)
        }
        Err(NvmlError::NoPermission) => return skip(NO_PERMISSION),
        Err(error) => return Err(error.into()),
    };
    let capability = device.cuda_compute_capability()?;
    let cores = (device.num_cores().ok()).zip(cores_per_multiprocessor(&capability));
    Ok(Reading::Usable(Card {
        index,
        minor: device.minor_number().ok(),
        uuid,
        product,
        memory_total_bytes: total,
        memory_free_bytes: free,
        unified_memory,
        compute_capability: format!("{}.{}", capability.major, capability.minor),
        multiprocessors: cores.map(|(all, each)| all / each),
        uncorrected_ecc_errors: uncorrected_ecc_errors(&device),
        nvlink_peers: Vec::new(),
    }))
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
