//! Which GPUs count as present, when a look at them may fail for a moment.

use std::collections::BTreeMap;

use crate::nvml::Card;

/// A slot with no GPU is Unhealthy, and its job is taken away. So one bad look is not enough.
const LOOKS_TO_LOSE: u32 = 3;

/// One look at the node.
#[derive(Default)]
pub struct Look {
    /// The readable GPUs, by slot.
    pub cards: BTreeMap<u32, Card>,
    /// The NVML indices of those that the driver says are lost.
    pub lost: Vec<u32>,
    /// What is wrong with the others.
    pub problems: Vec<String>,
}

#[derive(Default)]
pub struct Sightings {
    /// Each slot's card as it was last read, and how many looks have missed it since.
    cards: BTreeMap<u32, (Card, u32)>,
    looks: u32,
}

impl Sightings {
    /// The GPUs that count as present after `look`. `None` while it is too early to say: a plugin
    /// that has just restarted has no last good reading, and its node may be running jobs.
    pub fn record(&mut self, look: &Look) -> Option<BTreeMap<u32, Card>> {
        self.cards.retain(|_, (card, misses)| {
            *misses += 1;
            *misses < LOOKS_TO_LOSE && !look.lost.contains(&card.index)
        });
        let seen = (look.cards.iter()).map(|(&slot, card)| (slot, (card.clone(), 0)));
        self.cards.extend(seen);

        let is_certain = look.problems.len() == look.lost.len();
        self.looks = if is_certain {
            LOOKS_TO_LOSE
        } else {
            self.looks.saturating_add(1)
        };
        let present = (self.cards.iter()).map(|(&slot, (card, _))| (slot, card.clone()));
        (self.looks >= LOOKS_TO_LOSE).then(|| present.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::card;

    fn good() -> Look {
        Look {
            cards: BTreeMap::from([(0, card("GPU-a"))]),
            ..Look::default()
        }
    }

    fn failed() -> Look {
        Look {
            problems: vec!["timed out".to_owned()],
            ..Look::default()
        }
    }

    fn counts<const N: usize>(looks: [Look; N]) -> [Option<usize>; N] {
        let mut sightings = Sightings::default();
        looks.map(|look| sightings.record(&look).map(|cards| cards.len()))
    }

    #[test]
    fn a_gpu_is_kept_until_three_looks_in_a_row_miss_it() {
        let looks = [good, failed, failed, good, failed, failed, failed, good];
        assert_eq!(
            counts(looks.map(|look| look())),
            [1, 1, 1, 1, 1, 1, 0, 1].map(Some)
        );
    }

    #[test]
    fn a_gpu_that_the_driver_calls_lost_goes_at_once() {
        let lost = Look {
            lost: vec![0],
            ..failed()
        };
        assert_eq!(counts([good(), lost]), [Some(1), Some(0)]);
    }

    #[test]
    fn a_failed_first_look_is_no_verdict() {
        assert_eq!(counts([failed(), good()]), [None, Some(1)]);
        assert_eq!(
            counts([failed(), failed(), failed()]),
            [None, None, Some(0)]
        );
    }
}
