//! Where a model runs.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::cpu::{Cpu, InstructionSet};
use crate::cuda::{Cuda, DeviceMemory, FastPath, Gpu, PathOff};
use crate::model::Costs;
use crate::{AdapterFootprint, AdapterOutline, DeviceError, Footprint, Outline};

/// A processor or a GPU. It outlives the models loaded on it, and is cheap to clone.
#[derive(Clone)]
pub struct Device(pub(crate) Kind);

#[derive(Clone)]
pub(crate) enum Kind {
    Cpu(InstructionSet, NonZeroUsize),
    Cuda(Arc<Gpu>),
}

impl Device {
    /// This machine's processor, with the widest vector instructions that it has.
    pub fn cpu(threads: NonZeroUsize) -> Self {
        Self(Kind::Cpu(InstructionSet::widest(), threads))
    }

    /// Opens a CUDA context on a GPU, and loads the kernels.
    pub fn cuda(ordinal: usize) -> Result<Self, DeviceError> {
        Gpu::open(ordinal).map(|gpu| Self(Kind::Cuda(Arc::new(gpu))))
    }

    /// The UUID (`GPU-…`, as NVML writes it) of each GPU that CUDA shows, by ordinal.
    pub fn cuda_uuids() -> Result<Vec<String>, DeviceError> {
        crate::cuda::uuids()
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.0, Kind::Cuda(_))
    }

    /// What a model would need here.
    pub fn footprint(&self, model: &Outline) -> Footprint {
        model.footprint(&self.costs(model))
    }

    /// What an adapter would need here, on top of its model.
    pub fn adapter_footprint(&self, model: &Outline, adapter: &AdapterOutline) -> AdapterFootprint {
        adapter.footprint(&self.costs(model))
    }

    fn costs(&self, model: &Outline) -> Costs {
        match &self.0 {
            &Kind::Cpu(instructions, _) => Cpu::costs(instructions, &model.config),
            Kind::Cuda(gpu) => Cuda::costs(gpu, &model.config, &model.formats()),
        }
    }

    /// Why a GPU does without one of its fast paths. Loading a model puts the others to a test.
    pub fn why_off(&self, path: FastPath) -> Option<&PathOff> {
        match &self.0 {
            Kind::Cpu(..) => None,
            Kind::Cuda(gpu) => gpu.paths.why_off(path),
        }
    }

    /// A GPU's own memory, now. The CPU has none apart from the host's.
    pub fn memory(&self) -> Result<Option<DeviceMemory>, DeviceError> {
        match &self.0 {
            Kind::Cpu(..) => Ok(None),
            Kind::Cuda(gpu) => gpu.memory().map(Some),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Cpu(instructions, threads) => {
                let plural = if threads.get() == 1 { "" } else { "s" };
                write!(f, "CPU ({}, {threads} thread{plural})", instructions.name())
            }
            Kind::Cuda(gpu) => f.write_str(gpu.name()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
