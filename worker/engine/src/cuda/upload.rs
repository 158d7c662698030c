//! Copies weights from their files to a GPU, on several threads: one reads the page cache at a
//! fraction of what the bus carries.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::gpu::Gpu;
use super::memory::{Memory, Pinned};
use super::stream::Stream;
use crate::model::weights::Tensor;
use crate::{DeviceError, LoadError};

const PIECE_BYTES: usize = 4 << 20;
const MAX_THREADS: usize = 8;

pub(super) struct Uploader {
    gpu: Arc<Gpu>,
    lanes: Vec<(Pinned, Stream)>,
}

impl Uploader {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self, DeviceError> {
        let threads = crate::default_threads().get().min(MAX_THREADS);
        let lanes = (0..threads).map(|_| Ok((Pinned::new(gpu, PIECE_BYTES)?, Stream::new(gpu)?)));
        Ok(Self {
            lanes: lanes.collect::<Result<_, DeviceError>>()?,
            gpu: Arc::clone(gpu),
        })
    }

    /// Puts `parts` end to end in `memory`.
    pub(super) fn upload(&mut self, parts: &[Tensor], memory: &Memory) -> Result<(), LoadError> {
        let (mut pieces, mut part_start) = (Vec::new(), 0);
        for part in parts {
            let offsets = (0..part.bytes()).step_by(PIECE_BYTES);
            pieces.extend(offsets.map(|offset| (part, offset, part_start + offset)));
            part_start += part.bytes();
        }
        let next = AtomicUsize::new(0);
        let drain = |(staging, stream): &mut (Pinned, Stream)| -> Result<(), LoadError> {
            self.gpu.bind()?;
            while let Some(&(part, from, to)) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
                let piece = &mut staging.bytes_mut()[..PIECE_BYTES.min(part.bytes() - from)];
                part.read(from, piece)?;
                stream.upload(piece, memory, to)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let lanes = self.lanes.iter_mut().take(pieces.len());
            let threads: Vec<_> = lanes.map(|lane| scope.spawn(|| drain(lane))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
