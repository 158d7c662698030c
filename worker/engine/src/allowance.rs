//! The size of a running model's batch, which shrinks when its device runs out of memory.

use crate::schedule::{PAGE_TOKENS, StepLimits};

/// Buffers for fewer tokens than this are too small to be worth freeing.
const LEAST_STEP_TOKENS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allowance {
    pub limits: StepLimits,
    least_step_tokens: usize,
    /// One whole context.
    pub least_kv_pages: usize,
    pub most_kv_pages: usize,
}

impl Allowance {
    /// An encoder `takes_whole_texts`, so its steps must always hold a context.
    pub(crate) fn new(limits: StepLimits, room: Room, takes_whole_texts: bool) -> Self {
        let context_length = room.context_length as usize;
        let longest_span = if takes_whole_texts { context_length } else { 1 };
        let pages = |tokens: u64| (tokens as usize).div_ceil(PAGE_TOKENS);
        Self {
            limits,
            least_step_tokens: (longest_span.next_power_of_two().max(LEAST_STEP_TOKENS))
                .min(limits.tokens),
            least_kv_pages: pages(room.context_length),
            most_kv_pages: pages(room.kv_tokens),
        }
    }

    /// Half of everything but the context, unless nothing is left to give up.
    pub(crate) fn halved(self) -> Option<Self> {
        let halved = Self {
            limits: StepLimits {
                tokens: (self.limits.tokens / 2).max(self.least_step_tokens),
                sequences: (self.limits.sequences / 2).max(1),
            },
            // An encoder wakes with no pages, and a rise would count as something given up.
            most_kv_pages: (self.most_kv_pages / 2)
                .max(self.least_kv_pages)
                .min(self.most_kv_pages),
            ..self
        };
        (halved != self).then_some(halved)
    }
}

/// How much of its device a running model may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Room {
    /// The most tokens in a prompt and its answer.
    pub context_length: u64,
    /// The size of the KV cache, which all running requests share.
    pub kv_tokens: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halving_ends_at_one_sequence_with_its_whole_context() {
        let limits = StepLimits {
            tokens: 2048,
            sequences: 256,
        };
        let room = Room {
            context_length: 100,
            kv_tokens: 100_000,
        };
        let least = |takes_whole_texts| {
            let whole = Allowance::new(limits, room, takes_whole_texts);
            std::iter::successors(Some(whole), |step| step.halved())
                .inspect(|step| assert!(step.limits.sequences <= step.limits.tokens))
                .last()
                .unwrap()
        };
        let (decoder, encoder) = (least(false), least(true));
        assert_eq!((decoder.limits.sequences, decoder.most_kv_pages), (1, 4));
        assert_eq!((decoder.limits.tokens, encoder.limits.tokens), (32, 128));

        let woken = Allowance {
            most_kv_pages: 0,
            ..encoder
        };
        assert_eq!(woken.halved(), None);
    }
}
