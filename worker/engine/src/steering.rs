//! Changes to the model's logits that a request asks for: biases, penalties and cuts.
//!
//! They are made on the host, on a copy of the row, so a request that asks for none pays nothing.

use std::collections::BTreeMap;

use crate::{RequestError, sampling};

/// The steps are taken in the order of these fields. The default changes nothing.
#[derive(Debug, Clone, PartialEq)]
pub struct Steering {
    /// Added to these tokens' logits. From -100 to 100.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Divides the positive logit, and multiplies the negative, of each token that is in the prompt
    /// or the answer. From 0.01 to 2.
    pub repetition_penalty: f32,
    /// Taken off a token's logit for each time that it is in the answer. From -2 to 2.
    pub frequency_penalty: f32,
    /// Taken off the logit of each token that is in the answer. From -2 to 2.
    pub presence_penalty: f32,
    /// Drops tokens with less than this share of the likeliest one's probability. From 0 to 1.
    pub min_p: f32,
    /// Keeps only this many tokens, and those that tie with the last. Zero keeps all.
    pub top_k: usize,
}

impl Default for Steering {
    fn default() -> Self {
        Self {
            logit_bias: BTreeMap::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            min_p: 0.0,
            top_k: 0,
        }
    }
}

/// How often each token is in an answer. One that is only in the prompt counts zero.
pub(crate) struct Counts(BTreeMap<u32, u32>);

impl Counts {
    pub(crate) fn add(&mut self, token: u32) {
        *self.0.entry(token).or_default() += 1;
    }
}

impl Steering {
    pub(crate) fn check(&self, vocab: usize) -> Result<(), RequestError> {
        let invalid = |param, message| Err(RequestError::Invalid { param, message });
        let biases = (self.logit_bias.values()).map(|&bias| ("logit_bias", bias, -100.0, 100.0));
        let others = [
            ("repetition_penalty", self.repetition_penalty, 0.01, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("min_p", self.min_p, 0.0, 1.0),
        ];
        for (param, value, least, most) in biases.chain(others) {
            if !(least..=most).contains(&value) {
                return invalid(param, format!("must be from {least} to {most}"));
            }
        }
        match self.logit_bias.keys().next_back() {
            Some(&token) if token as usize >= vocab => invalid(
                "logit_bias",
                format!("has token {token}, but the model has {vocab}; use its tokenizer's ids"),
            ),
            _ => Ok(()),
        }
    }

    /// What to keep count of after `prompt`, unless there is nothing to steer.
    pub(crate) fn start(&self, prompt: &[u32]) -> Option<Counts> {
        (*self != Self::default()).then(|| {
            let counts_prompt = (self.repetition_penalty - 1.0).abs() > 0.0;
            let seen = if counts_prompt { prompt } else { &[] };
            Counts(seen.iter().map(|&token| (token, 0)).collect())
        })
    }

    pub(crate) fn apply(&self, logits: &mut [f32], counts: &Counts, temperature: f32) {
        for (&token, bias) in &self.logit_bias {
            logits[token as usize] += bias;
        }
        for (&token, &count) in &counts.0 {
            let logit = &mut logits[token as usize];
            if *logit > 0.0 {
                *logit /= self.repetition_penalty;
            } else {
                *logit *= self.repetition_penalty;
            }
            if count > 0 {
                *logit -= count as f32 * self.frequency_penalty + self.presence_penalty;
            }
        }
        let mut floor = f32::NEG_INFINITY;
        if self.min_p > 0.0 {
            floor = sampling::max(logits) + temperature * self.min_p.ln();
        }
        if (1..logits.len()).contains(&self.top_k) {
            let mut ranked = logits.to_vec();
            let (_, last_kept, _) =
                ranked.select_nth_unstable_by(self.top_k - 1, |a, b| b.total_cmp(a));
            floor = floor.max(*last_kept);
        }
        for logit in logits.iter_mut().filter(|logit| **logit < floor) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUT: f32 = f32::NEG_INFINITY;

    /// After the prompt `[0, 1]` and the answer `[1, 2, 2]`, at temperature 2.
    fn steered(change: impl FnOnce(&mut Steering)) -> Vec<f32> {
        let mut steering = Steering::default();
        change(&mut steering);
        let mut counts = steering.start(&[0, 1]).unwrap();
        for token in [1, 2, 2] {
            counts.add(token);
        }
        let mut logits = vec![4.0, -1.0, 2.0, 1.0];
        steering.apply(&mut logits, &counts, 2.0);
        logits
    }

    #[test]
    fn openais_penalties_count_the_answer_and_not_the_prompt() {
        assert_eq!(
            steered(|s| s.frequency_penalty = 0.5),
            [4.0, -1.5, 1.0, 1.0]
        );
        assert_eq!(steered(|s| s.presence_penalty = 0.5), [4.0, -1.5, 1.5, 1.0]);
    }

    #[test]
    fn the_repetition_penalty_counts_each_token_of_both_once() {
        let logits = steered(|s| s.repetition_penalty = 2.0);
        assert_eq!(logits, [2.0, -2.0, 1.0, 1.0]);
    }

    #[test]
    fn cuts_follow_the_bias_and_the_temperature() {
        let biased_top_two = |s: &mut Steering| (s.logit_bias, s.top_k) = ([(3, 2.0)].into(), 2);
        assert_eq!(steered(biased_top_two), [4.0, OUT, OUT, 3.0]);
        assert_eq!(steered(|s| s.top_k = 99), [4.0, -1.0, 2.0, 1.0]);
        // The third token has e^-1 of the first's probability.
        assert_eq!(steered(|s| s.min_p = 0.36), [4.0, OUT, 2.0, OUT]);
        assert_eq!(steered(|s| s.min_p = 0.37), [4.0, OUT, OUT, OUT]);
    }
}
