//! One step's work, as plain numbers.

use crate::sampling::Draw;

/// Tokens in a page of the KV cache. The attention kernels are written for this size.
pub(crate) const PAGE_TOKENS: usize = 32;

/// The most that one step may hold, which sizes a model's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StepLimits {
    pub tokens: usize,
    pub sequences: usize,
}

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub first_row: usize,
    pub rows: usize,
    /// The first token's place in its sequence.
    pub first_position: usize,
    /// Where the sequence's pages start in [`Batch::page_table`].
    pub first_page: usize,
}

/// The tokens of a step, a row for each. Prompts and running answers are mixed freely.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub tokens: Vec<u32>,
    /// Each token's place in its sequence.
    pub positions: Vec<u32>,
    /// Where each token is cached: its page × [`PAGE_TOKENS`] + its place in the page.
    pub slots: Vec<u32>,
    pub spans: Vec<Span>,
    pub page_table: Vec<u32>,
    /// The rows that end a sequence, from which its next token is drawn.
    pub outputs: Vec<u32>,
    /// One for each of `outputs`.
    pub draws: Vec<Draw>,
}

impl Batch {
    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.slots.clear();
        self.spans.clear();
        self.page_table.clear();
        self.outputs.clear();
        self.draws.clear();
    }

    pub(crate) fn push_span(&mut self, tokens: &[u32], first_position: usize, pages: &[u32]) {
        self.spans.push(Span {
            first_row: self.tokens.len(),
            rows: tokens.len(),
            first_position,
            first_page: self.page_table.len(),
        });
        for position in first_position..first_position + tokens.len() {
            let page = pages[position / PAGE_TOKENS] as usize;
            self.positions.push(position as u32);
            self.slots
                .push((page * PAGE_TOKENS + position % PAGE_TOKENS) as u32);
        }
        self.tokens.extend(tokens);
        self.page_table.extend(pages);
    }

    /// Asks for the token that follows the last span.
    pub(crate) fn push_output(&mut self, draw: Draw) {
        self.outputs.push(self.tokens.len() as u32 - 1);
        self.draws.push(draw);
    }
}
