//! The size of a running model's batch, which shrinks when its device runs out of memory.

use crate::Room;
use crate::schedule::{PAGE_TOKENS, StepLimits};

/// Buffers for fewer tokens than this are too small to be worth freeing.
const LEAST_STEP_TOKENS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allowance {
    pub limits: StepLimits,
    /// One whole context.
    pub least_kv_pages: usize,
    pub most_kv_pages: usize,
}

impl Allowance {
    pub(crate) fn new(limits: StepLimits, room: Room) -> Self {
        let pages = |tokens: u64| (tokens as usize).div_ceil(PAGE_TOKENS);
        Self {
            limits,
            least_kv_pages: pages(room.context_length),
            most_kv_pages: pages(room.kv_tokens),
        }
    }

    /// Half of everything but the context, unless nothing is left to give up.
    pub(crate) fn halved(self) -> Option<Self> {
        let halved = Self {
            limits: StepLimits {
                tokens: (self.limits.tokens / 2).max(LEAST_STEP_TOKENS),
                sequences: (self.limits.sequences / 2).max(1),
            },
            most_kv_pages: (self.most_kv_pages / 2).max(self.least_kv_pages),
            ..self
        };
        (halved != self).then_some(halved)
    }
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
        let steps = std::iter::successors(Some(Allowance::new(limits, room)), |a| a.halved());
        let least = steps
            .inspect(|step| assert!(step.limits.sequences <= step.limits.tokens))
            .last()
            .unwrap();
        assert_eq!((least.limits.sequences, least.most_kv_pages), (1, 4));
    }
}
