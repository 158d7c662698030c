//! Draws the next token from a row of logits. `kernels/sample.cuh` does the same on a GPU.
//!
//! A draw is the token whose scaled logit plus Gumbel noise is highest, which follows the softmax
//! exactly. The noise is a hash of the seed, the step and the token, so it is the same on every
//! device and in every batch, and rounding changes a seeded answer only at a near tie.
//!
//! Top-p needs no sort. If the winner lies outside the nucleus, so does every less likely token,
//! and the race is run again among the likelier ones.

/// What a draw gives when no logit is a number.
pub(crate) const NO_TOKEN: u32 = u32::MAX;

/// Below this a temperature counts as zero, which keeps scaled logits finite.
const MIN_TEMPERATURE: f32 = 1e-5;

/// How to draw one token. Kernels read this layout.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Draw {
    /// Zero for the likeliest token.
    inverse_temperature: f32,
    top_p: f32,
    key: [u32; 2],
}

impl Draw {
    pub(crate) fn new(temperature: f32, top_p: f32, seed: u64, step: usize) -> Self {
        let greedy = temperature < MIN_TEMPERATURE || top_p <= 0.0;
        let key = mix(mix(seed).wrapping_add(step as u64));
        Self {
            inverse_temperature: if greedy { 0.0 } else { temperature.recip() },
            top_p,
            key: [key as u32, (key >> 32) as u32],
        }
    }

    pub(crate) fn token(&self, logits: &[f32]) -> u32 {
        let max = max(logits);
        if !max.is_finite() {
            return NO_TOKEN;
        }
        if self.inverse_temperature == 0.0 {
            let likeliest = logits.iter().position(|&logit| logit >= max);
            return likeliest.map_or(NO_TOKEN, |token| token as u32);
        }
        let mass_above = |floor: f32| -> f32 {
            let likelier = logits.iter().filter(|&&logit| logit > floor);
            likelier
                .map(|logit| ((logit - max) * self.inverse_temperature).exp())
                .sum()
        };
        let mut winner = self.race(logits, max, f32::NEG_INFINITY);
        if self.top_p < 1.0 {
            let nucleus = self.top_p * mass_above(f32::NEG_INFINITY);
            while logits[winner] < max && mass_above(logits[winner]) >= nucleus {
                winner = self.race(logits, max, logits[winner]);
            }
        }
        winner as u32
    }

    /// The winner among the tokens whose logit is above `floor`.
    fn race(&self, logits: &[f32], max: f32, floor: f32) -> usize {
        let key = u64::from(self.key[0]) | u64::from(self.key[1]) << 32;
        let (mut winner, mut best) = (0, f32::NEG_INFINITY);
        for (token, &logit) in logits.iter().enumerate() {
            let scaled = (logit - max) * self.inverse_temperature;
            let bits = (mix(key.wrapping_add(token as u64)) >> 32) as u32;
            // A bound on the noise spares nearly every token two logarithms.
            let most_noise = (bits.leading_zeros() + 2) as f32 * std::f32::consts::LN_2;
            if logit > floor && scaled + most_noise > best {
                let score = scaled + gumbel(bits);
                if score > best {
                    (winner, best) = (token, score);
                }
            }
        }
        winner
    }
}

/// One step of the `SplitMix64` generator.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

fn gumbel(bits: u32) -> f32 {
    // Just under 2^-32, so that `uniform` never rounds up to 1.
    let uniform = (bits as f32 + 0.5) * 2.328_306e-10;
    -(-(-uniform).ln_1p()).ln()
}

/// The largest value that is a number. Separate lanes let the compiler use vectors.
pub(crate) fn max(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    for chunk in values.chunks(lanes.len()) {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = if value > *lane { value } else { *lane };
        }
    }
    lanes.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// Turns logits into log-probabilities.
pub(crate) fn log_softmax(logits: &mut [f32]) {
    let max = max(logits);
    let sum: f64 = logits.iter().map(|l| f64::from((l - max).exp())).sum();
    let log_sum = max + sum.ln() as f32;
    for logit in logits {
        *logit -= log_sum;
    }
}

/// The `count` highest-scored tokens, highest first.
pub(crate) fn likeliest(scores: &[f32], count: usize) -> Vec<u32> {
    let mut top: Vec<u32> = Vec::with_capacity(count + 1);
    for (token, &score) in scores.iter().enumerate() {
        let outranks = |&other: &u32| scores[other as usize] >= score;
        if top.len() < count || !top.last().is_none_or(outranks) {
            top.insert(top.partition_point(outranks), token as u32);
            top.truncate(count);
        }
    }
    top
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODDS: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    fn assert_shares(temperature: f32, top_p: f32, expected: [f32; 4]) {
        const DRAWS: usize = 40_000;
        let logits = ODDS.map(f32::ln);
        let mut shares = [0.0; 4];
        for step in 0..DRAWS {
            let token = Draw::new(temperature, top_p, 7, step).token(&logits);
            shares[token as usize] += 1.0 / DRAWS as f32;
        }
        for (share, wanted) in shares.into_iter().zip(expected) {
            let slack = if wanted > 0.0 { 0.01 } else { 0.0 };
            assert!(
                (share - wanted).abs() <= slack,
                "{shares:?} vs {expected:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_softmax() {
        assert_shares(1.0, 1.0, ODDS);
    }

    #[test]
    fn half_the_temperature_squares_the_odds() {
        assert_shares(0.5, 1.0, ODDS.map(|p| p * p / 0.365));
    }

    #[test]
    fn top_p_keeps_the_fewest_tokens_that_reach_it() {
        assert_shares(1.0, 0.7, [0.0, 0.625, 0.0, 0.375]);
        assert_shares(1.0, 0.9, [0.158, 0.526, 0.0, 0.316]);
    }

    #[test]
    fn a_vanishing_temperature_or_top_p_takes_the_likeliest() {
        for (temperature, top_p) in [(0.0, 1.0), (1e-30, 1.0), (2.0, 0.0), (2.0, 1e-44)] {
            assert_shares(temperature, top_p, [0.0, 1.0, 0.0, 0.0]);
        }
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        for temperature in [0.0, 1.0] {
            let draw = Draw::new(temperature, 0.5, 1, 0);
            assert_eq!(draw.token(&[f32::NAN; 3]), NO_TOKEN);
        }
    }

    #[test]
    fn likeliest_sorts_and_cuts() {
        assert_eq!(likeliest(&ODDS, 3), [1, 3, 0]);
        assert_eq!(likeliest(&ODDS, 9), [1, 3, 0, 2]);
        assert!(likeliest(&ODDS, 0).is_empty());
    }
}
