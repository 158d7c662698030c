//! Packs waiting texts into steps, with no padding. It holds no tensors.
//!
//! A step takes the oldest text, and then each later one that still fits. So steps are nearly full
//! whatever the lengths, and no text is passed over for long.

use std::collections::VecDeque;
use std::time::Duration;

use super::Texts;
use crate::schedule::{Batch, StepLimits};
use crate::{Embeddings, Finished};

/// With this many steps' worth of texts waiting, a step has short ones to fill its last rows with.
const STEPS_AHEAD: usize = 2;

struct Open {
    /// Emptied as they are embedded.
    request: Texts,
    reply: Embeddings,
    texts_left: usize,
    tokens_left: usize,
    time_left: Duration,
}

#[derive(Default)]
pub(crate) struct Queue {
    open: VecDeque<Open>,
    /// For each span of the planned step, the places of its request and of its text.
    planned: Vec<(usize, usize)>,
    texts_left: usize,
    tokens_left: usize,
}

impl Queue {
    /// No text may be empty, or longer than a step.
    pub(crate) fn push(&mut self, id: u64, request: Texts, time_limit: Duration) {
        let texts = request.inputs.len();
        let tokens = request.inputs.iter().map(Vec::len).sum();
        self.texts_left += texts;
        self.tokens_left += tokens;
        self.open.push_back(Open {
            request,
            reply: Embeddings {
                id,
                prompt_tokens: tokens,
                vectors: vec![Vec::new(); texts],
            },
            texts_left: texts,
            tokens_left: tokens,
            time_left: time_limit,
        });
    }

    pub(crate) fn has_room(&self, limits: StepLimits) -> bool {
        self.texts_left < STEPS_AHEAD * limits.sequences
            && self.tokens_left < STEPS_AHEAD * limits.tokens
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn discard(&mut self, unwanted: impl Fn(u64) -> bool) {
        self.open.retain(|open| !unwanted(open.reply.id));
        self.recount();
    }

    /// Fills `batch` with the next step. Its texts stay until [`Self::collect`].
    pub(crate) fn plan(&mut self, batch: &mut Batch, limits: StepLimits) {
        batch.clear();
        self.planned.clear();
        for (place, open) in self.open.iter().enumerate() {
            for (index, text) in open.request.inputs.iter().enumerate() {
                let rows_left = limits.tokens - batch.tokens.len();
                if rows_left == 0 || batch.spans.len() == limits.sequences {
                    return;
                }
                if (1..=rows_left).contains(&text.len()) {
                    batch.push_text(text, open.request.unpooled[index]);
                    self.planned.push((place, index));
                }
            }
        }
    }

    /// Takes the planned step's vectors, one after another, and returns the requests that end.
    pub(crate) fn collect(&mut self, pooled: &[f32], step_time: Duration) -> Vec<Finished> {
        let mut vectors = pooled.chunks_exact(pooled.len() / self.planned.len());
        for spans in self.planned.chunk_by(|a, b| a.0 == b.0) {
            let open = &mut self.open[spans[0].0];
            open.time_left = open.time_left.saturating_sub(step_time);
            for (&(_, index), vector) in spans.iter().zip(vectors.by_ref()) {
                open.take(index, vector);
            }
        }
        let mut finished = Vec::new();
        for open in std::mem::take(&mut self.open) {
            if open.texts_left == 0 || open.time_left.is_zero() {
                finished.push(Finished::embedded(open.reply, open.texts_left > 0));
            } else {
                self.open.push_back(open);
            }
        }
        self.recount();
        finished
    }

    fn recount(&mut self) {
        self.texts_left = self.open.iter().map(|open| open.texts_left).sum();
        self.tokens_left = self.open.iter().map(|open| open.tokens_left).sum();
    }
}

impl Open {
    fn take(&mut self, index: usize, pooled: &[f32]) {
        self.texts_left -= 1;
        self.tokens_left -= std::mem::take(&mut self.request.inputs[index]).len();
        let mut vector = pooled[..self.request.dimensions].to_vec();
        if let Some(count) = self.request.normalized {
            let length = length(&pooled[..count]);
            for value in &mut vector {
                *value = (f64::from(*value) / length) as f32;
            }
        }
        self.reply.vectors[index] = vector;
    }
}

/// It is never zero, so that a vector of zeros stays as it is.
fn length(vector: &[f32]) -> f64 {
    let squares: f64 = vector.iter().map(|&value| f64::from(value).powi(2)).sum();
    squares.sqrt().max(1e-12)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reply;

    const LIMITS: StepLimits = StepLimits {
        tokens: 10,
        sequences: 3,
    };

    /// Each text's tokens are its length.
    fn queue(requests: &[&[usize]], time_limit: Duration) -> Queue {
        let mut queue = Queue::default();
        for (id, lengths) in (0..).zip(requests) {
            let request = Texts {
                inputs: lengths.iter().map(|&n| vec![n as u32; n]).collect(),
                unpooled: vec![0; lengths.len()],
                dimensions: 1,
                normalized: None,
            };
            queue.push(id, request, time_limit);
        }
        queue
    }

    /// Plays a model whose vector for a text starts with its first token.
    fn step(queue: &mut Queue) -> (Vec<usize>, Vec<Finished>) {
        let mut batch = Batch::default();
        queue.plan(&mut batch, LIMITS);
        let firsts = batch.spans.iter().map(|span| batch.tokens[span.first_row]);
        let pooled: Vec<_> = firsts.flat_map(|token| [token as f32, -1.0]).collect();
        let rows = batch.spans.iter().map(|span| span.rows).collect();
        (rows, queue.collect(&pooled, Duration::from_secs(1)))
    }

    #[test]
    fn short_texts_fill_the_gaps_and_each_vector_finds_its_place() {
        let mut queue = queue(&[&[7, 6, 10, 2], &[4], &[1, 1, 1, 1, 1]], Duration::MAX);
        assert!(!queue.has_room(LIMITS));
        let (steps, finished): (Vec<_>, Vec<_>) = (0..5).map(|_| step(&mut queue)).unzip();
        assert_eq!(steps, [&[7, 2, 1][..], &[6, 4], &[10], &[1, 1, 1], &[1]]);
        assert!(queue.is_idle() && queue.has_room(LIMITS));

        let replies = finished.into_iter().flatten().map(Finished::into_reply);
        let replies: Vec<_> = replies.filter_map(Reply::into_embeddings).collect();
        let ids: Vec<_> = replies.iter().map(|reply| reply.id).collect();
        assert_eq!((ids, replies[1].prompt_tokens), (vec![1, 0, 2], 25));
        assert_eq!(replies[1].vectors, [[7.0], [6.0], [10.0], [2.0]]);
    }

    #[test]
    fn only_a_requests_own_steps_count_against_its_time() {
        let mut queue = queue(&[&[9, 9, 9], &[9, 9]], Duration::from_secs(2));
        let finished = (0..4).flat_map(|_| step(&mut queue).1);
        let ends: Vec<_> = finished.map(|f| (f.id(), f.is_timed_out())).collect();
        assert_eq!(ends, [(0, true), (1, false)]);
    }
}
