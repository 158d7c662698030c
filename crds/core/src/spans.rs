//! A set of requests, as ranges.

use std::collections::BTreeMap;

use crate::Range;

/// The end of each range by its first. No two overlap or touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spans(BTreeMap<u64, u64>);

impl Spans {
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range> {
        self.0.iter().map(|(&first, &end)| Range { first, end })
    }

    pub fn requests(&self) -> u64 {
        self.ranges().map(Range::len).sum()
    }

    /// Returns how many of the range's requests are new to the set.
    pub fn insert(&mut self, range: Range) -> u64 {
        if range.is_empty() {
            return 0;
        }
        let (mut joined, mut absorbed) = (range, 0);
        while let Some(next) = self.last_touching(range) {
            self.0.remove(&next.first);
            absorbed += next.len();
            joined.first = joined.first.min(next.first);
            joined.end = joined.end.max(next.end);
        }
        self.0.insert(joined.first, joined.end);
        joined.len() - absorbed
    }

    pub fn covers(&self, range: Range) -> bool {
        let around = |span: Range| span.first <= range.first && range.end <= span.end;
        range.is_empty() || self.last_touching(range).is_some_and(around)
    }

    /// The parts of `range` that are not in the set, in order.
    pub fn gaps(&self, range: Range) -> Vec<Range> {
        let (mut gaps, mut end) = (Vec::new(), range.end);
        let overlapping = self.0.range(..range.end).rev();
        for (&span_first, &span_end) in overlapping.take_while(|&(_, &end)| end > range.first) {
            let first = span_end;
            gaps.push(Range { first, end });
            end = span_first;
        }
        let first = range.first;
        gaps.push(Range { first, end });
        gaps.retain(|gap| !gap.is_empty());
        gaps.reverse();
        gaps
    }

    fn last_touching(&self, range: Range) -> Option<Range> {
        let (&first, &end) = self.0.range(..=range.end).next_back()?;
        (end >= range.first).then_some(Range { first, end })
    }
}

impl FromIterator<Range> for Spans {
    fn from_iter<I: IntoIterator<Item = Range>>(ranges: I) -> Self {
        let mut spans = Self::default();
        for range in ranges {
            spans.insert(range);
        }
        spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_agree_with_a_plain_set() {
        let ranges = || (0..8).flat_map(|first| (first..=8).map(move |end| Range { first, end }));
        // Each bit says whether the set has that request.
        for bits in 0..=u8::MAX {
            let has = |request: &u64| bits >> request & 1 == 1;
            let singles = (0..8).filter(has).map(|first| (first, first + 1));
            let before: Spans = singles.map(|(first, end)| Range { first, end }).collect();
            for range in ranges() {
                let (mut spans, requests) = (before.clone(), range.first..range.end);
                let missing: Vec<_> = requests.clone().filter(|n| !has(n)).collect();
                let gaps = spans.gaps(range).into_iter().flat_map(|r| r.first..r.end);
                assert_eq!(gaps.collect::<Vec<_>>(), missing);
                assert_eq!(spans.covers(range), missing.is_empty());
                assert_eq!(spans.insert(range), missing.len() as u64);
                let plain: Vec<_> = (0..8).map(|n| has(&n) || requests.contains(&n)).collect();
                let runs = plain.split(|&held| !held).filter(|run| !run.is_empty());
                assert_eq!(spans.ranges().len(), runs.count());
            }
        }
    }
}
