//! Processes logits and draws tokens on the device, so that only the tokens cross the bus.

use std::sync::Arc;

use bytemuck::Pod;

use super::args;
use super::gpu::{Gpu, Kernel};
use super::memory::{Address, Memory};
use super::rows::RowBuffer;
use super::stream::{Stream, threads_for};
use crate::DeviceError;
use crate::backend::OpResult;
use crate::logits_processors::{LogitEdits, Masks};
use crate::model::config::Config;
use crate::schedule::StepLimits;

/// Changes and cuts go to the device in rounds of at most this.
const ROUND_BYTES: usize = 256 << 10;

pub(super) struct Sampler {
    mask: Kernel,
    change: Kernel,
    cut: Kernel,
    sample: Kernel,
    /// Holds a step's masks, a round of its other edits, or its tokens.
    memory: Memory,
}

impl Sampler {
    pub(super) fn bytes(config: &Config, limits: StepLimits) -> usize {
        let mask_words = config.decoder().map_or(0, |_| config.vocab.div_ceil(32));
        ROUND_BYTES.max(limits.sequences * (1 + mask_words) * size_of::<u32>())
    }

    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, DeviceError> {
        Ok(Self {
            mask: gpu.kernel("mask_logits", 0)?,
            change: gpu.kernel("change_logits", 0)?,
            cut: gpu.kernel("cut_logits", 0)?,
            sample: gpu.kernel("sample", 0)?,
            memory: Memory::new(gpu, bytes)?,
        })
    }

    pub(super) fn process_logits(
        &self,
        stream: &Stream,
        logit_edits: &LogitEdits,
        logits: &RowBuffer,
    ) -> OpResult {
        self.mask(stream, &logit_edits.masks, logits)?;
        for changes in [&logit_edits.biases, &logit_edits.penalties] {
            self.in_rounds(stream, changes, logits, |count, args| {
                stream.launch(self.change, [count.div_ceil(256), 1, 1], 256, args)
            })?;
        }
        self.in_rounds(stream, &logit_edits.cuts, logits, |count, args| {
            let threads = threads_for(logits.width, 8, 1024);
            stream.launch(self.cut, [count, 1, 1], threads, args)
        })
    }

    fn mask(&self, stream: &Stream, masks: &Masks, logits: &RowBuffer) -> OpResult {
        if masks.outputs.is_empty() {
            return Ok(());
        }
        let words_bytes = size_of_val(masks.words.as_slice());
        stream.upload(&masks.words, &self.memory, 0)?;
        stream.upload(&masks.outputs, &self.memory, words_bytes)?;
        let args = args::Mask {
            logits: logits.memory.address,
            outputs: self.memory.address + words_bytes as u64,
            words: self.memory.address,
            vocab: logits.width as u32,
            padding: 0,
        };
        let threads = threads_for(logits.width, 8, 1024);
        stream.launch(self.mask, [masks.outputs.len(), 1, 1], threads, args)
    }

    fn in_rounds<T: Pod>(
        &self,
        stream: &Stream,
        items: &[T],
        logits: &RowBuffer,
        launch: impl Fn(usize, args::EditLogits) -> OpResult,
    ) -> OpResult {
        for round in items.chunks(ROUND_BYTES / size_of::<T>()) {
            stream.upload(round, &self.memory, 0)?;
            let args = args::EditLogits {
                logits: logits.memory.address,
                items: self.memory.address,
                count: round.len() as u32,
                vocab: logits.width as u32,
            };
            launch(round.len(), args)?;
        }
        Ok(())
    }

    pub(super) fn sample(
        &self,
        stream: &Stream,
        draws: Address,
        logits: &RowBuffer,
        tokens: &mut [u32],
    ) -> OpResult {
        let args = args::Sample {
            logits: logits.memory.address,
            draws,
            tokens: self.memory.at(0, size_of_val(tokens)),
            vocab: logits.width as u32,
            padding: 0,
        };
        let threads = threads_for(logits.width, 8, 1024);
        stream.launch(self.sample, [tokens.len(), 1, 1], threads, args)?;
        stream.download(&self.memory, 0, tokens)
    }
}
