//! One step's work, as plain numbers.

use crate::logits_processors::LogitEdits;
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

/// A page that starts as a copy of another, whose first tokens are the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PageCopy {
    pub from: u32,
    pub to: u32,
}

/// The tokens of a step, a row for each. Prompts and running answers are mixed freely.
///
/// Spans may share whole pages, even those that this step fills. So a layer must store every key and
/// value before it attends to any.
///
/// An encoder's step has only whole texts, each with pages of its own that last for that step. It
/// has no outputs: each span gives one vector.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub tokens: Vec<u32>,
    /// Each token's place in its sequence.
    pub positions: Vec<u32>,
    /// For each token, 1 if its sequence is rotated by the long frequencies, and 0 if not.
    pub is_long: Vec<u32>,
    /// Where each token is cached: its page × [`PAGE_TOKENS`] + its place in the page.
    pub slots: Vec<u32>,
    pub spans: Vec<Span>,
    /// For each of an encoder's texts, the first row that is pooled and the number of such rows.
    pub pooled: Vec<[u32; 2]>,
    pub page_table: Vec<u32>,
    /// To be made in this order, before anything is stored. Only a cache on the host gets any.
    pub page_copies: Vec<PageCopy>,
    /// The rows that a token is drawn from: a sequence's last, and those of a prompt being scored.
    pub outputs: Vec<u32>,
    /// One for each of `outputs`.
    pub draws: Vec<Draw>,
    pub logit_edits: LogitEdits,
}

impl Batch {
    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.is_long.clear();
        self.slots.clear();
        self.spans.clear();
        self.pooled.clear();
        self.page_table.clear();
        self.page_copies.clear();
        self.outputs.clear();
        self.draws.clear();
        self.logit_edits.clear();
    }

    pub(crate) fn push_span(
        &mut self,
        tokens: &[u32],
        first_position: usize,
        pages: &[u32],
        is_long: bool,
    ) {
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
        self.is_long.resize(self.tokens.len(), is_long.into());
        self.page_table.extend(pages);
    }

    /// Adds a whole text for an encoder, on the pages after those of the text before. Its first
    /// `unpooled` tokens are left out of its vector.
    pub(crate) fn push_text(&mut self, tokens: &[u32], unpooled: usize) {
        let pooled = [self.tokens.len() + unpooled, tokens.len() - unpooled];
        self.pooled.push(pooled.map(|number| number as u32));
        let first_page = self.page_table.len();
        self.spans.push(Span {
            first_row: self.tokens.len(),
            rows: tokens.len(),
            first_position: 0,
            first_page,
        });
        let (length, first_slot) = (tokens.len() as u32, (first_page * PAGE_TOKENS) as u32);
        self.positions.extend(0..length);
        self.slots.extend(first_slot..first_slot + length);
        self.tokens.extend(tokens);
        self.is_long.resize(self.tokens.len(), 0);
        let end_page = first_page + tokens.len().div_ceil(PAGE_TOKENS);
        self.page_table.extend(first_page as u32..end_page as u32);
    }

    /// Asks for the token that follows a row.
    pub(crate) fn push_output(&mut self, row: usize, draw: Draw) {
        self.outputs.push(row as u32);
        self.draws.push(draw);
    }
}
