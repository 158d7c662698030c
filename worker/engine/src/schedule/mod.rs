//! Continuous batching over a paged KV cache. The scheduler holds no tensors.
//!
//! Sequences run oldest first, and take pages as they grow. When pages run out, the youngest gives
//! its own back and is computed again later, so the oldest always finishes.

mod batch;

use std::collections::VecDeque;

pub(crate) use batch::{Batch, PAGE_TOKENS, Span, StepLimits};

use crate::sampling::Draw;

/// What the scheduler needs to know of a request.
pub(crate) trait Sequence {
    /// The prompt, then the answer so far.
    fn tokens(&self) -> &[u32];
    fn next_draw(&self) -> Draw;
}

struct Running<S> {
    sequence: S,
    pages: Vec<u32>,
    cached_tokens: usize,
}

pub(crate) struct Scheduler<S> {
    limits: StepLimits,
    /// A stack, so that the cache's far end is touched only when it is needed.
    free_pages: Vec<u32>,
    waiting: VecDeque<S>,
    running: Vec<Running<S>>,
}

fn pages_for(sequence: &impl Sequence) -> usize {
    sequence.tokens().len().div_ceil(PAGE_TOKENS)
}

impl<S: Sequence> Scheduler<S> {
    pub(crate) fn new(limits: StepLimits, pages: usize) -> Self {
        let mut scheduler = Self {
            limits,
            free_pages: Vec::new(),
            waiting: VecDeque::new(),
            running: Vec::new(),
        };
        scheduler.use_new_cache(limits, pages);
        scheduler
    }

    /// Sequences that were running are computed again.
    pub(crate) fn use_new_cache(&mut self, limits: StepLimits, pages: usize) {
        self.limits = limits;
        self.free_pages = (0..pages as u32).rev().collect();
        for running in self.running.drain(..).rev() {
            self.waiting.push_front(running.sequence);
        }
    }

    /// Queues a sequence, which must never outgrow the whole cache.
    pub(crate) fn push(&mut self, sequence: S) {
        self.waiting.push_back(sequence);
    }

    /// Whether the next step could use another sequence.
    pub(crate) fn has_room(&self) -> bool {
        let waiting_tokens: usize = self.waiting.iter().map(|s| s.tokens().len()).sum();
        self.running.len() + self.waiting.len() < self.limits.sequences
            && waiting_tokens < self.limits.tokens
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub(crate) fn discard(&mut self, unwanted: impl Fn(&S) -> bool) {
        self.waiting.retain(|sequence| !unwanted(sequence));
        self.remove(unwanted).for_each(drop);
    }

    /// Fills `batch` with the next step, and counts its tokens as cached.
    pub(crate) fn plan(&mut self, batch: &mut Batch) {
        batch.clear();
        let mut next = 0;
        while batch.tokens.len() < self.limits.tokens
            && (next < self.running.len() || self.admit())
            && self.grow(next)
        {
            let running = &mut self.running[next];
            let uncached = &running.sequence.tokens()[running.cached_tokens..];
            let taken = uncached.len().min(self.limits.tokens - batch.tokens.len());
            batch.push_span(&uncached[..taken], running.cached_tokens, &running.pages);
            if taken == uncached.len() {
                batch.push_output(running.sequence.next_draw());
            }
            running.cached_tokens += taken;
            next += 1;
        }
    }

    /// The sequences that the planned step draws a token for, in the order of its outputs.
    pub(crate) fn awaiting_token(&mut self) -> impl Iterator<Item = &mut S> {
        self.running
            .iter_mut()
            .filter(|running| running.cached_tokens == running.sequence.tokens().len())
            .map(|running| &mut running.sequence)
    }

    pub(crate) fn remove(&mut self, finished: impl Fn(&S) -> bool) -> impl Iterator<Item = S> {
        let free_pages = &mut self.free_pages;
        self.running
            .extract_if(.., move |running| finished(&running.sequence))
            .map(|running| {
                free_pages.extend(running.pages);
                running.sequence
            })
    }

    /// Starts the oldest waiting sequence, if that leaves a page for each running one to grow into.
    fn admit(&mut self) -> bool {
        let running = self.running.len();
        let fits = |sequence: &mut S| {
            running < self.limits.sequences
                && pages_for(sequence) + running <= self.free_pages.len()
        };
        let Some(sequence) = self.waiting.pop_front_if(fits) else {
            return false;
        };
        self.running.push(Running {
            sequence,
            pages: Vec::new(),
            cached_tokens: 0,
        });
        true
    }

    /// Gives a running sequence pages for all its tokens. False if it had to yield its own.
    fn grow(&mut self, index: usize) -> bool {
        while let Some(running) = self.running.get_mut(index) {
            if running.pages.len() >= pages_for(&running.sequence) {
                return true;
            }
            if let Some(page) = self.free_pages.pop() {
                running.pages.push(page);
            } else if let Some(youngest) = self.running.pop() {
                self.free_pages.extend(youngest.pages);
                self.waiting.push_front(youngest.sequence);
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Each token names its sequence and position, so a misplaced one shows.
    struct Counter {
        tokens: Vec<u32>,
        final_length: usize,
    }

    impl Counter {
        fn new(id: u32, prompt: u32, answer: u32) -> Self {
            Self {
                tokens: (id * 1000..id * 1000 + prompt).collect(),
                final_length: (prompt + answer) as usize,
            }
        }
    }

    impl Sequence for Counter {
        fn tokens(&self) -> &[u32] {
            &self.tokens
        }

        fn next_draw(&self) -> Draw {
            Draw::new(0.0, 1.0, 0, 0)
        }
    }

    /// Plays the model: checks that each span finds its whole history in the cache.
    fn step(scheduler: &mut Scheduler<Counter>, cache: &mut [u32]) -> (Batch, usize) {
        let mut batch = Batch::default();
        scheduler.plan(&mut batch);
        for (&slot, &token) in batch.slots.iter().zip(&batch.tokens) {
            cache[slot as usize] = token;
        }
        for span in &batch.spans {
            let first_token = batch.tokens[span.first_row] as usize - span.first_position;
            for position in 0..span.first_position + span.rows {
                let page = batch.page_table[span.first_page + position / PAGE_TOKENS] as usize;
                let cached = cache[page * PAGE_TOKENS + position % PAGE_TOKENS];
                assert_eq!(cached as usize, first_token + position);
            }
        }
        assert_eq!(scheduler.awaiting_token().count(), batch.outputs.len());
        for (counter, &row) in scheduler.awaiting_token().zip(&batch.outputs) {
            assert_eq!(counter.tokens.last(), Some(&batch.tokens[row as usize]));
            counter.tokens.push(batch.tokens[row as usize] + 1);
        }
        let finished = scheduler
            .remove(|c| c.tokens.len() == c.final_length)
            .count();
        (batch, finished)
    }

    #[test]
    fn a_long_prompt_is_cut_into_steps_beside_a_running_answer() {
        let limits = StepLimits {
            tokens: 16,
            sequences: 4,
        };
        let (mut scheduler, mut cache) = (Scheduler::new(limits, 8), [0; 8 * PAGE_TOKENS]);
        scheduler.push(Counter::new(1, 4, 10));
        scheduler.push(Counter::new(2, 30, 10));
        let mut rows = || -> Vec<usize> {
            let (batch, _) = step(&mut scheduler, &mut cache);
            batch.spans.iter().map(|span| span.rows).collect()
        };
        assert_eq!(
            [rows(), rows(), rows(), rows()],
            [[4, 12], [1, 15], [1, 3], [1, 1]]
        );
    }

    #[test]
    fn every_sequence_finishes_with_its_own_history_however_tight_the_cache() {
        let mut recomputed_runs = 0;
        for seed in 0..200 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let pages = rng.random_range(1..12);
            let limits = StepLimits {
                tokens: rng.random_range(8..100),
                sequences: rng.random_range(1..8),
            };
            let (mut scheduler, mut cache) =
                (Scheduler::new(limits, pages), vec![0; pages * PAGE_TOKENS]);
            let mut needed = 0;
            for id in 0..12 {
                let total = rng.random_range(2..=cache.len() as u32);
                let prompt = rng.random_range(1..total);
                scheduler.push(Counter::new(id, prompt, total - prompt));
                needed += total as usize - 1;
            }
            let (mut computed, mut finished) = (0, 0);
            while !scheduler.is_idle() {
                let (batch, done) = step(&mut scheduler, &mut cache);
                assert!(
                    (1..=limits.tokens).contains(&batch.tokens.len()),
                    "seed {seed}"
                );
                assert!(batch.spans.len() <= limits.sequences, "seed {seed}");
                computed += batch.tokens.len();
                finished += done;
            }
            assert_eq!(
                (finished, scheduler.free_pages.len()),
                (12, pages),
                "seed {seed}"
            );
            recomputed_runs += usize::from(computed > needed);
        }
        assert!(recomputed_runs > 20, "the cache was rarely tight");
    }
}
