//! Device memory, and the pinned host memory that feeds it.

use std::sync::Arc;

use cudarc::driver::result as driver;

use super::error::During;
use super::gpu::{Gpu, Handle};
use crate::DeviceError;

/// An address on the device.
pub(super) type Address = u64;

pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    pub(super) address: Address,
    pub(super) bytes: usize,
}

impl Memory {
    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, DeviceError> {
        gpu.bind()?;
        // SAFETY: only kernels read this memory, and any bits are valid to them.
        let address = unsafe { driver::malloc_sync(bytes) }.or_else(|error| {
            let (wanted, free) = (bytes.div_ceil(1 << 20), gpu.free_bytes().unwrap_or(0) >> 20);
            Err(error).during(&format!("allocating {wanted} MiB with {free} MiB free"))
        })?;
        Ok(Self {
            gpu: Arc::clone(gpu),
            address,
            bytes,
        })
    }

    /// The address of `bytes` bytes at `offset`, which must lie inside.
    pub(super) fn at(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset + bytes <= self.bytes);
        self.address + offset as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = self.gpu.bind();
        // SAFETY: allocated in `new`. The driver waits for work that still uses it.
        let _ = unsafe { driver::free_sync(self.address) };
    }
}

/// Host memory that the GPU reads at the bus's full speed.
pub(super) struct Pinned {
    gpu: Arc<Gpu>,
    start: Handle<u8>,
    bytes: usize,
}

impl Pinned {
    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, DeviceError> {
        gpu.bind()?;
        // SAFETY: the block is zeroed before anything reads it.
        let start =
            unsafe { driver::malloc_host(bytes, 0).inspect(|start| start.write_bytes(0, bytes)) };
        Ok(Self {
            start: Handle(start.during("pinning host memory")?.cast()),
            gpu: Arc::clone(gpu),
            bytes,
        })
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns this many initialised bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start.0, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.gpu.bind();
        // SAFETY: allocated in `new`, and every copy from it was waited for.
        let _ = unsafe { driver::free_host(self.start.0.cast()) };
    }
}
