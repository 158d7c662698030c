//! A GPU's context and kernels, shared by the models loaded on it.

use std::ffi::CString;
use std::fmt::Write;

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction_attribute};
use cudarc::driver::{result as driver, sys};

use super::error::During;
use crate::{DeviceError, DeviceMemory};

/// Made from `kernels/` by `cargo xtask kernels`. The driver compiles them for the GPU at hand.
const PLAIN_PTX: &str = concat!(include_str!("../../kernels/ptx/plain.ptx"), "\0");
const TENSOR_PTX: &str = concat!(include_str!("../../kernels/ptx/tensor.ptx"), "\0");
const PLAIN_CAPABILITY: usize = 6;
const TENSOR_CAPABILITY: usize = 8;

/// Most of a context is stacks for the threads that each multiprocessor can hold.
const CONTEXT_BYTES_PER_MULTIPROCESSOR: u64 = 4 << 20;

/// A driver handle. The driver lets any thread use one, once the context is current there.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: see above; the pointer is never followed on this side.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub function: Handle<sys::CUfunc_st>,
    pub shared_bytes: u32,
}

pub(crate) struct Gpu {
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
    modules: Vec<Handle<sys::CUmod_st>>,
    name: String,
    context_bytes: u64,
    pub(super) multiprocessors: usize,
    pub(super) has_tensor_kernels: bool,
}

fn device_count() -> Result<usize, DeviceError> {
    // cudarc panics at the first call if the library is missing.
    // SAFETY: loading the driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(DeviceError::NoDriver(
            "no NVIDIA driver was found (libcuda.so.1); install it, or in a container use the \
             NVIDIA runtime"
                .into(),
        ));
    }
    driver::init().during("starting CUDA")?;
    let count = driver::device::get_count().during("counting GPUs")?;
    Ok(usize::try_from(count).unwrap_or(0))
}

fn device(ordinal: usize) -> Result<sys::CUdevice, DeviceError> {
    driver::device::get(i32::try_from(ordinal).unwrap_or(i32::MAX)).during("finding the GPU")
}

pub(crate) fn uuids() -> Result<Vec<String>, DeviceError> {
    let uuid = |ordinal| {
        let uuid = driver::device::get_uuid(device(ordinal)?).during("reading a GPU's UUID")?;
        let mut text = String::from("GPU");
        for (at, byte) in uuid.bytes.into_iter().enumerate() {
            let dash = if matches!(at, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            let _ = write!(text, "{dash}{byte:02x}");
        }
        Ok(text)
    };
    (0..device_count()?).map(uuid).collect()
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self, DeviceError> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(DeviceError::NoDriver(format!(
                "there is no GPU {ordinal}: CUDA shows {count}, numbered from 0"
            )));
        }
        let device = device(ordinal)?;
        let attribute = |attribute| {
            // SAFETY: the device came from the driver.
            let value = unsafe { driver::device::get_attribute(device, attribute) };
            value
                .during("describing the GPU")
                .map(|value| usize::try_from(value).unwrap_or(0))
        };
        let name = driver::device::get_name(device).during("describing the GPU")?;
        let capability = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if capability < PLAIN_CAPABILITY {
            return Err(DeviceError::Failed(format!(
                "{name} is too old; choose a GPU of compute capability {PLAIN_CAPABILITY}.0 or later"
            )));
        }
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        // SAFETY: the device came from the driver. `Drop` releases the context.
        let context = unsafe { driver::primary_ctx::retain(device) }.during("opening a context")?;
        let mut gpu = Self {
            device,
            context: Handle(context),
            modules: Vec::new(),
            name,
            context_bytes: 0,
            multiprocessors,
            has_tensor_kernels: capability >= TENSOR_CAPABILITY,
        };
        gpu.bind()?;
        for ptx in std::iter::once(PLAIN_PTX).chain(gpu.has_tensor_kernels.then_some(TENSOR_PTX)) {
            // SAFETY: the image is PTX text that ends in a NUL.
            let module = unsafe { driver::module::load_data(ptx.as_ptr().cast()) };
            gpu.modules
                .push(Handle(module.during("loading the kernels")?));
        }
        // CUDA does not say which part of the memory in use is this process's.
        let memory = gpu.memory()?;
        gpu.context_bytes = (memory.total_bytes.saturating_sub(memory.free_bytes))
            .min(CONTEXT_BYTES_PER_MULTIPROCESSOR * multiprocessors as u64);
        Ok(gpu)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Makes the context current on this thread.
    pub(super) fn bind(&self) -> Result<(), DeviceError> {
        // SAFETY: the context lives as long as `self`.
        unsafe { driver::ctx::set_current(self.context.0) }.during("entering the context")
    }

    pub(crate) fn memory(&self) -> Result<DeviceMemory, DeviceError> {
        self.bind()?;
        let (free, total) = driver::mem_get_info().during("measuring free memory")?;
        Ok(DeviceMemory {
            free_bytes: free as u64,
            total_bytes: total as u64,
            context_bytes: self.context_bytes,
        })
    }

    /// Finds a kernel, and allows it `shared_bytes` of dynamic shared memory.
    pub(super) fn kernel(&self, name: &str, shared_bytes: u32) -> Result<Kernel, DeviceError> {
        self.bind()?;
        let missing = || DeviceError::Failed(format!("there is no kernel named {name}"));
        let symbol = CString::new(name).map_err(|_| missing())?;
        for module in &self.modules {
            // SAFETY: the module is loaded.
            let function = match unsafe { driver::module::get_function(module.0, symbol.clone()) } {
                Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_FOUND => continue,
                found => found.during("loading a kernel")?,
            };
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function came from the driver.
            unsafe {
                driver::function::set_function_attribute(
                    function,
                    limit,
                    shared_bytes.cast_signed(),
                )
            }
            .during("granting shared memory")?;
            return Ok(Kernel {
                function: Handle(function),
                shared_bytes,
            });
        }
        Err(missing())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // These fail only on a poisoned context, which has nothing left to free.
        let _ = self.bind();
        for module in &self.modules {
            // SAFETY: whatever holds one of its kernels holds this `Gpu` too.
            let _ = unsafe { driver::module::unload(module.0) };
        }
        // SAFETY: matches the retain in `open`.
        let _ = unsafe { driver::primary_ctx::release(self.device) };
    }
}
