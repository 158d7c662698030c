//! A batch as kernels read it: every list in one buffer, sent with one copy.

use std::sync::Arc;

use bytemuck::Pod;

use super::args::QueryTile;
use super::gpu::Gpu;
use super::memory::{Address, Memory};
use super::stream::Stream;
use crate::DeviceError;
use crate::backend::OpResult;
use crate::model::config::Heads;
use crate::sampling::Draw;
use crate::schedule::{Batch, PAGE_TOKENS, StepLimits};

pub(super) const TILE_QUERIES: usize = 16;

/// Where each list is on the device, and how long. Steps with equal layouts make equal launches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub tokens: Address,
    pub positions: Address,
    pub slots: Address,
    pub outputs: Address,
    pub draws: Address,
    pub tiles: Address,
    pub page_table: Address,
    pub tile_count: usize,
    /// The longest sequence's pages, rounded up to a power of two so that it seldom changes.
    pub page_bound: usize,
}

pub(super) struct StepData {
    pub(super) memory: Memory,
    pub(super) layout: Layout,
    host: Vec<u8>,
    group: usize,
}

impl StepData {
    pub(super) fn new(
        gpu: &Arc<Gpu>,
        limits: StepLimits,
        heads: Heads,
        max_pages: usize,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            memory: Memory::new(gpu, Self::bytes(limits, heads, max_pages))?,
            layout: Layout::default(),
            host: Vec::new(),
            group: heads.group(),
        })
    }

    pub(super) fn bytes(limits: StepLimits, heads: Heads, max_pages: usize) -> usize {
        let tiles = (limits.tokens * heads.group()).div_ceil(TILE_QUERIES) + limits.sequences;
        size_of::<u32>() * (3 * limits.tokens + limits.sequences + max_pages)
            + size_of::<Draw>() * limits.sequences
            + size_of::<QueryTile>() * tiles
    }

    pub(super) fn send(&mut self, stream: &Stream, batch: &Batch) -> OpResult {
        let mut tiles = Vec::new();
        for span in &batch.spans {
            let queries = span.rows * self.group;
            // Late tokens see the most keys, so they start first.
            tiles.extend(
                (0..queries)
                    .step_by(TILE_QUERIES)
                    .rev()
                    .map(|first| QueryTile {
                        first_row: span.first_row as u32,
                        first_position: span.first_position as u32,
                        first_page: span.first_page as u32,
                        first_query: first as u32,
                        queries: TILE_QUERIES.min(queries - first) as u32,
                    }),
            );
        }
        let last_position = batch
            .positions
            .iter()
            .max()
            .map_or(0, |&last| last as usize);
        self.host.clear();
        self.layout = Layout {
            tokens: self.append(&batch.tokens),
            positions: self.append(&batch.positions),
            slots: self.append(&batch.slots),
            outputs: self.append(&batch.outputs),
            draws: self.append(&batch.draws),
            tiles: self.append(&tiles),
            // Last, so that a new page moves nothing.
            page_table: self.append(&batch.page_table),
            tile_count: tiles.len(),
            page_bound: (last_position / PAGE_TOKENS + 1).next_power_of_two(),
        };
        stream.upload(&self.host, &self.memory, 0)
    }

    fn append<T: Pod>(&mut self, list: &[T]) -> Address {
        let address = self.memory.at(self.host.len(), size_of_val(list));
        self.host.extend(bytemuck::cast_slice(list));
        address
    }
}
