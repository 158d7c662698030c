//! Applies a request's logits processors: biases, penalties and cuts.
//!
//! A step lists them as plain numbers, and its device makes them: `kernels/steer.cuh` does on a GPU
//! what [`LogitEdits::apply`] does. A request that asks for none pays nothing.

use bytemuck::{Pod, Zeroable};

use crate::{LogitsProcessors, sampling};

/// How often each token is in an answer, in order of token. One that is only in the prompt counts zero.
pub(crate) struct Counts(Vec<(u32, u32)>);

impl Counts {
    /// The counts at the end of `prompt`, or `None` if `processors` change nothing.
    pub(crate) fn new(
        processors: &LogitsProcessors,
        prompt: &[u32],
        expected_tokens: usize,
    ) -> Option<Self> {
        (*processors != LogitsProcessors::default()).then(|| {
            let seen = prompt.iter().filter(|_| penalizes_repetition(processors));
            let mut counts: Vec<_> = seen.map(|&token| (token, 0)).collect();
            counts.sort_unstable();
            counts.dedup();
            counts.shrink_to_fit();
            counts.reserve_exact(expected_tokens);
            Self(counts)
        })
    }

    pub(crate) fn add(&mut self, token: u32) {
        match self.0.binary_search_by_key(&token, |&(token, _)| token) {
            Ok(known) => self.0[known].1 += 1,
            Err(place) => self.0.insert(place, (token, 1)),
        }
    }
}

/// A logit is divided by `penalty`, or multiplied if it is negative, and then gets `addend`.
/// Kernels read this layout.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Change {
    output: u32,
    token: u32,
    penalty: f32,
    addend: f32,
}

/// Drops the tokens of one output that rank, or lie, too far below its likeliest. Kernels read this
/// layout.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cut {
    output: u32,
    top_k: u32,
    below_highest: f32,
}

/// For some outputs, the only tokens that may be drawn. The others' logits become minus infinity.
#[derive(Debug, Default)]
pub(crate) struct Masks {
    pub outputs: Vec<u32>,
    /// For each of `outputs`, ⌈vocab / 32⌉ words. Bit `t % 32` of word `t / 32` allows token `t`.
    pub words: Vec<u32>,
}

impl Masks {
    pub(crate) fn push(&mut self, output: usize, words: &[u32]) {
        self.outputs.push(output as u32);
        self.words.extend(words);
    }

    fn apply(&self, output: u32, logits: &mut [f32]) {
        let Ok(index) = self.outputs.binary_search(&output) else {
            return;
        };
        let words = &self.words[index * logits.len().div_ceil(32)..];
        for (logits, &word) in logits.chunks_mut(32).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    for (bit, logit) in logits.iter_mut().enumerate() {
                        let is_allowed = word >> bit & 1 == 1;
                        *logit = if is_allowed {
                            *logit
                        } else {
                            f32::NEG_INFINITY
                        };
                    }
                }
            }
        }
    }
}

/// What to do to a step's logits, list by list. Each is in order of output, and names a logit once.
#[derive(Debug, Default)]
pub(crate) struct LogitEdits {
    pub masks: Masks,
    pub biases: Vec<Change>,
    pub penalties: Vec<Change>,
    pub cuts: Vec<Cut>,
}

impl LogitEdits {
    /// Adds the edits that `processors` ask for. `output` must follow those that are listed already.
    pub(crate) fn push(
        &mut self,
        output: usize,
        processors: &LogitsProcessors,
        counts: &Counts,
        temperature: f32,
    ) {
        let output = output as u32;
        let change = |token, penalty, addend| Change {
            output,
            token,
            penalty,
            addend,
        };
        let biases = processors.logit_bias.iter();
        self.biases
            .extend(biases.map(|(&token, &bias)| change(token, 1.0, bias)));
        let (frequency, presence) = (processors.frequency_penalty, processors.presence_penalty);
        if penalizes_repetition(processors) || frequency != 0.0 || presence != 0.0 {
            self.penalties
                .extend(counts.0.iter().map(|&(token, count)| {
                    let deduction = count as f32 * frequency + count.min(1) as f32 * presence;
                    change(token, processors.repetition_penalty, -deduction)
                }));
        }
        if processors.min_p > 0.0 || processors.top_k > 0 {
            self.cuts.push(Cut {
                output,
                top_k: u32::try_from(processors.top_k).unwrap_or(0),
                below_highest: if processors.min_p > 0.0 {
                    -temperature * processors.min_p.ln()
                } else {
                    f32::INFINITY
                },
            });
        }
    }

    pub(crate) fn clear(&mut self) {
        self.masks.outputs.clear();
        self.masks.words.clear();
        self.biases.clear();
        self.penalties.clear();
        self.cuts.clear();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.masks.outputs.is_empty()
            && self.biases.is_empty()
            && self.penalties.is_empty()
            && self.cuts.is_empty()
    }

    /// Processes the logits of one output.
    pub(crate) fn apply(&self, output: usize, logits: &mut [f32]) {
        let output = output as u32;
        self.masks.apply(output, logits);
        for changes in [&self.biases, &self.penalties] {
            let rest = &changes[changes.partition_point(|change| change.output < output)..];
            for change in rest.iter().take_while(|change| change.output == output) {
                let logit = &mut logits[change.token as usize];
                if *logit > 0.0 {
                    *logit /= change.penalty;
                } else {
                    *logit *= change.penalty;
                }
                *logit += change.addend;
            }
        }
        let Some(cut) = self.cuts.iter().find(|cut| cut.output == output) else {
            return;
        };
        let mut floor = sampling::max(logits) - cut.below_highest;
        if (1..logits.len()).contains(&(cut.top_k as usize)) {
            floor = floor.max(logit_of_rank(logits, cut.top_k));
        }
        for logit in logits.iter_mut().filter(|logit| **logit < floor) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

/// Ranks count from 1. It is found a byte of its bits at a time, which needs no copy to sort.
fn logit_of_rank(logits: &[f32], mut rank: u32) -> f32 {
    const SIGN: u32 = 1 << 31;
    // Flipped so, the bits of a float sort as the float does.
    let ordered = |logit: &f32| logit.to_bits() ^ if logit.is_sign_negative() { !0 } else { SIGN };
    let (mut found, mut known_bits) = (0, 0);
    for shift in [24, 16, 8, 0] {
        let mut counts = [0; 256];
        for bits in logits
            .iter()
            .map(ordered)
            .filter(|bits| bits & known_bits == found)
        {
            counts[usize::from((bits >> shift) as u8)] += 1;
        }
        let mut byte = 255;
        while byte > 0 && counts[byte] < rank {
            rank -= counts[byte];
            byte -= 1;
        }
        found |= (byte as u32) << shift;
        known_bits |= 0xff << shift;
    }
    f32::from_bits(found ^ if found & SIGN == 0 { !0 } else { SIGN })
}

fn penalizes_repetition(processors: &LogitsProcessors) -> bool {
    (processors.repetition_penalty - 1.0).abs() > 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUT: f32 = f32::NEG_INFINITY;

    /// After the prompt `[1, 0, 1]` and the answer `[1, 2, 2]`, at temperature 2.
    fn processed(change: impl FnOnce(&mut LogitsProcessors)) -> Vec<f32> {
        let mut logits_processors = LogitsProcessors::default();
        change(&mut logits_processors);
        let mut counts = Counts::new(&logits_processors, &[1, 0, 1], 0).unwrap();
        for token in [1, 2, 2] {
            counts.add(token);
        }
        let mut logits = vec![4.0, -1.0, 2.0, 1.0];
        let mut logit_edits = LogitEdits::default();
        for output in [0, 2, 3] {
            logit_edits.push(output, &logits_processors, &counts, 2.0);
        }
        logit_edits.apply(1, &mut logits);
        logit_edits.apply(2, &mut logits);
        logits
    }

    #[test]
    fn openais_penalties_count_the_answer_and_not_the_prompt() {
        assert_eq!(
            processed(|s| s.frequency_penalty = 0.5),
            [4.0, -1.5, 1.0, 1.0]
        );
        assert_eq!(
            processed(|s| s.presence_penalty = 0.5),
            [4.0, -1.5, 1.5, 1.0]
        );
    }

    #[test]
    fn the_repetition_penalty_counts_each_token_of_both_once() {
        let logits = processed(|s| s.repetition_penalty = 2.0);
        assert_eq!(logits, [2.0, -2.0, 1.0, 1.0]);
    }

    #[test]
    fn each_rank_is_where_a_sort_puts_it() {
        let logit = |i: i32| ((i % 500 * 7919 % 1000 - 400) as f32).powi(3) / 7e4;
        let mut logits: Vec<f32> = (0..600).map(logit).collect();
        logits.extend([OUT, -0.0, 1.0, 1.0_f32.next_up()]);
        let ranks = (1..=logits.len() as u32).map(|rank| logit_of_rank(&logits, rank));
        let found: Vec<f32> = ranks.collect();
        logits.sort_by(|a, b| b.total_cmp(a));
        assert_eq!(found, logits);
    }

    #[test]
    fn cuts_follow_the_bias_and_the_temperature() {
        let biased_top_two =
            |s: &mut LogitsProcessors| (s.logit_bias, s.top_k) = ([(3, 2.0)].into(), 2);
        assert_eq!(processed(biased_top_two), [4.0, OUT, OUT, 3.0]);
        assert_eq!(processed(|s| s.top_k = 99), [4.0, -1.0, 2.0, 1.0]);
        // The third token has e^-1 of the first's probability.
        assert_eq!(processed(|s| s.min_p = 0.36), [4.0, OUT, 2.0, OUT]);
        assert_eq!(processed(|s| s.min_p = 0.37), [4.0, OUT, OUT, OUT]);
    }
}
