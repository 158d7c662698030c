//! Continuous batching over a paged KV cache. The scheduler holds no tensors.
//!
//! Sequences run oldest first, and a new one starts only with what is left of a step. So every
//! running answer gets a token in every step, and only the youngest can be halfway through its prompt.
//!
//! A sequence starts on the [`pages`] that already hold the beginning of its prompt, and takes more
//! as it grows. When pages run out, the youngest gives its own back and is computed again later, so
//! the oldest always finishes.
//!
//! Phi-3 rotates every token of a long sequence by other frequencies than those of a short one. So a
//! sequence that becomes long while it runs is computed again from its start, as transformers does.

mod batch;
mod pages;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use batch::PageCopy;
pub(crate) use batch::{Batch, PAGE_TOKENS, Span, StepLimits};
pub(crate) use pages::CacheHome;
use pages::{Pages, common_length};

use crate::logits_processors::LogitEdits;
use crate::sampling::Draw;

/// What the scheduler needs to know of a request.
pub(crate) trait Sequence {
    /// The prompt, then the answer so far.
    fn tokens(&self) -> &[u32];
    /// How many tokens to have lists ready for, so that a step need not allocate.
    fn expected_tokens(&self) -> usize;
    /// It wants the logits of each position from this one on. To go on, it needs only the last.
    fn first_output(&self) -> usize;
    fn next_draw(&self) -> Draw;
    /// Adds what the device must do to the logits of `output` before that draw.
    fn list_logit_edits(&self, _output: usize, _edits: &mut LogitEdits) {}
}

struct Waiting<S> {
    sequence: S,
    /// Those that it is not expected to find in the cache.
    new_tokens: usize,
}

struct Running<S> {
    sequence: S,
    pages: Vec<u32>,
    cached_tokens: usize,
    /// Whether its pages are those of a long sequence.
    is_long: bool,
    /// Until it has cached the tokens that it started with.
    is_prefilling: bool,
    /// In the planned step.
    outputs: usize,
}

pub(crate) struct Scheduler<S> {
    limits: StepLimits,
    /// A sequence with more tokens than this is long.
    short_context: usize,
    pages: Pages,
    waiting: VecDeque<Waiting<S>>,
    running: Vec<Running<S>>,
}

fn pages_for(sequence: &impl Sequence) -> usize {
    sequence.tokens().len().div_ceil(PAGE_TOKENS)
}

fn is_long(sequence: &impl Sequence, short_context: usize) -> bool {
    sequence.tokens().len() > short_context
}

/// The cache holds no logits, so a position that has an output is always computed.
fn shareable(sequence: &impl Sequence) -> &[u32] {
    &sequence.tokens()[..sequence.first_output()]
}

impl<S: Sequence> Scheduler<S> {
    /// It has no pages until [`Self::use_new_cache`].
    pub(crate) fn new(limits: StepLimits, home: CacheHome, short_context: Option<usize>) -> Self {
        Self {
            limits,
            short_context: short_context.unwrap_or(usize::MAX),
            pages: Pages::new(home, 0),
            waiting: VecDeque::new(),
            running: Vec::new(),
        }
    }

    pub(crate) fn home(&self) -> CacheHome {
        self.pages.home()
    }

    /// Sequences that were running are computed again.
    pub(crate) fn use_new_cache(&mut self, limits: StepLimits, pages: usize) {
        while self.preempt_youngest() {}
        self.limits = limits;
        self.pages = Pages::new(self.pages.home(), pages);
    }

    /// For when a planned step has not been run, so that pages do not hold what they are listed for.
    pub(crate) fn distrust_cache(&mut self) {
        self.use_new_cache(self.limits, self.pages.capacity());
    }

    /// Queues a sequence, which must never outgrow the whole cache.
    pub(crate) fn push(&mut self, sequence: S) {
        let (tokens, is_long) = (shareable(&sequence), is_long(&sequence, self.short_context));
        let before = self.waiting.back().map(|other| &other.sequence);
        let in_common = before
            .filter(|&other| self::is_long(other, self.short_context) == is_long)
            .map_or(0, |other| common_length(other.tokens(), tokens));
        let (whole_pages, last) = (self.pages.prefix(is_long, tokens))
            .fold((0, None), |(count, _), page| (count + 1, Some(page)));
        let nearest = (self.pages).nearest(is_long, last, &tokens[whole_pages * PAGE_TOKENS..]);
        let cached = whole_pages * PAGE_TOKENS + nearest.map_or(0, |(_, held)| held);
        let shared_tokens = cached.max(in_common - in_common % PAGE_TOKENS);
        self.waiting.push_back(Waiting {
            new_tokens: sequence.tokens().len() - shared_tokens,
            sequence,
        });
    }

    /// Whether the next step could use another sequence.
    pub(crate) fn has_room(&self) -> bool {
        let new_tokens: usize = self.waiting.iter().map(|waiting| waiting.new_tokens).sum();
        self.running.len() + self.waiting.len() < self.limits.sequences
            && new_tokens < self.limits.tokens
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub(crate) fn discard(&mut self, unwanted: impl Fn(&S) -> bool) {
        self.waiting.retain(|waiting| !unwanted(&waiting.sequence));
        self.remove(unwanted).for_each(drop);
    }

    /// Fills `batch` with the next step, and counts its tokens as cached.
    pub(crate) fn plan(&mut self, batch: &mut Batch) {
        batch.clear();
        self.pages.settle();
        for index in (0..self.running.len()).rev() {
            let running = &self.running[index];
            if running.is_long != is_long(&running.sequence, self.short_context) {
                self.preempt(index);
            }
        }
        let mut next = 0;
        while batch.tokens.len() < self.limits.tokens
            && batch.outputs.len() < self.limits.sequences
            && (next < self.running.len() || self.admit(batch))
            && self.grow(next)
        {
            self.running[next].plan(batch, self.limits, &mut self.pages);
            next += 1;
        }
        let expected_pages: usize = self.running.iter().map(|r| r.pages.capacity()).sum();
        (batch.page_table).reserve(expected_pages.saturating_sub(batch.page_table.len()));
    }

    /// The sequences of the planned step in their order, each with how many of its outputs it has.
    pub(crate) fn planned(&mut self) -> impl Iterator<Item = (&mut S, usize)> {
        (self.running.iter_mut()).map(|running| (&mut running.sequence, running.outputs))
    }

    pub(crate) fn remove(&mut self, finished: impl Fn(&S) -> bool) -> impl Iterator<Item = S> {
        let pages = &mut self.pages;
        self.running
            .extract_if(.., move |running| finished(&running.sequence))
            .map(|running| {
                pages.release(&running.pages);
                running.sequence
            })
    }

    /// Starts the oldest waiting sequence, if that leaves a page for each running one to grow into.
    fn admit(&mut self, batch: &mut Batch) -> bool {
        let running = self.running.len();
        let fits = |Waiting { sequence, .. }: &mut Waiting<S>| {
            let is_long = is_long(sequence, self.short_context);
            let shared = self.pages.prefix(is_long, shareable(sequence));
            let held_anyway = shared.filter(|&page| self.pages.is_used(page));
            running < self.limits.sequences
                && pages_for(sequence) - held_anyway.count() + running <= self.pages.available()
        };
        let Some(Waiting { sequence, .. }) = self.waiting.pop_front_if(fits) else {
            return false;
        };
        let (tokens, is_long) = (shareable(&sequence), is_long(&sequence, self.short_context));
        let mut pages = Vec::with_capacity(sequence.expected_tokens().div_ceil(PAGE_TOKENS));
        pages.extend(self.pages.prefix(is_long, tokens));
        self.pages.share(&pages);
        let mut cached_tokens = pages.len() * PAGE_TOKENS;
        let previous = pages.last().copied();
        if let Some((from, held)) = self
            .pages
            .nearest(is_long, previous, &tokens[cached_tokens..])
            && let Some(to) = self.pages.take()
        {
            batch.page_copies.push(PageCopy { from, to });
            pages.push(to);
            cached_tokens += held;
        }
        self.running.push(Running {
            sequence,
            pages,
            cached_tokens,
            is_long,
            is_prefilling: true,
            outputs: 0,
        });
        true
    }

    /// Gives a running sequence pages for all its tokens. False if it had to yield its own.
    fn grow(&mut self, index: usize) -> bool {
        while let Some(running) = self.running.get_mut(index) {
            if running.pages.len() >= pages_for(&running.sequence) {
                return true;
            }
            if let Some(page) = self.pages.take() {
                running.pages.push(page);
            } else {
                self.preempt_youngest();
            }
        }
        false
    }

    fn preempt_youngest(&mut self) -> bool {
        let youngest = self.running.len().checked_sub(1);
        youngest.map(|index| self.preempt(index)).is_some()
    }

    /// Frees a running sequence's pages, and makes it the next to start.
    fn preempt(&mut self, index: usize) {
        let Running {
            sequence, pages, ..
        } = self.running.remove(index);
        self.pages.release(&pages);
        self.waiting.push_front(Waiting {
            new_tokens: sequence.tokens().len(),
            sequence,
        });
    }
}

impl<S: Sequence> Running<S> {
    /// Adds as many of its tokens as the step has rows and outputs for.
    fn plan(&mut self, batch: &mut Batch, limits: StepLimits, pages: &mut Pages) {
        let (tokens, first_output) = (self.sequence.tokens(), self.sequence.first_output());
        let end = (tokens.len())
            .min(self.cached_tokens + limits.tokens - batch.tokens.len())
            .min(first_output + limits.sequences - batch.outputs.len());
        let span = &tokens[self.cached_tokens..end];
        batch.push_span(span, self.cached_tokens, &self.pages, self.is_long);
        self.outputs = end.saturating_sub(first_output);
        for row in batch.tokens.len() - self.outputs..batch.tokens.len() {
            self.sequence
                .list_logit_edits(batch.outputs.len(), &mut batch.logit_edits);
            batch.push_output(row, self.sequence.next_draw());
        }
        self.cached_tokens = end;
        if self.is_prefilling {
            self.is_prefilling = end < tokens.len();
            let unfilled = if self.is_prefilling {
                end % PAGE_TOKENS
            } else {
                0
            };
            pages.list(self.is_long, &tokens[..end - unfilled], &self.pages);
        }
    }
}
