//! One choice of a request, while it is being answered.

use std::sync::{Arc, Mutex, PoisonError};

use crate::sampling::{self, Draw};
use crate::schedule::Sequence;
use crate::steering::Counts;
use crate::text::{Codec, Transcript};
use crate::{Candidate, Completion, FinishReason, Prompt, Request, TokenLogprobs};

/// Large and odd, so that no choice repeats an answer of a request with a nearby seed.
const SEED_STRIDE: u64 = 0xd134_2543_de82_ef95;

/// What the choices of one request have in common.
struct Shared {
    id: u64,
    request: Request,
    completed: Mutex<Vec<Option<Completion>>>,
}

pub(crate) struct Answer {
    shared: Arc<Shared>,
    choice: usize,
    seed: u64,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    transcript: Transcript,
    /// Only for a request that steers.
    counts: Option<Counts>,
    logprobs: Vec<TokenLogprobs>,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Token,
    StopString,
    Length,
}

impl Answer {
    /// One for each choice that the request asks for.
    pub(crate) fn all(
        id: u64,
        request: Request,
        prompt: &[u32],
        max_tokens: usize,
        codec: &Codec,
    ) -> impl Iterator<Item = Self> {
        let seed = request.seed.unwrap_or_else(rand::random);
        let shared = Arc::new(Shared {
            id,
            completed: Mutex::new(vec![None; request.choices]),
            request,
        });
        (0..shared.request.choices).map(move |choice| Self {
            shared: shared.clone(),
            choice,
            seed: seed ^ (choice as u64).wrapping_mul(SEED_STRIDE),
            transcript: match shared.request.prompt {
                Prompt::Chat(_) => Transcript::after(prompt),
                Prompt::Text(_) | Prompt::Tokens(_) => Transcript::continuing(prompt, codec),
            },
            prompt_tokens: prompt.len(),
            tokens: prompt.to_vec(),
            max_tokens,
            counts: shared.request.steering.start(prompt),
            logprobs: Vec::new(),
            end: None,
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.shared.id
    }

    pub(crate) fn wants_logits(&self) -> bool {
        self.shared.request.top_logprobs.is_some() || self.counts.is_some()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.end.is_some()
    }

    fn answer_tokens(&self) -> usize {
        self.tokens.len() - self.prompt_tokens
    }

    /// Adds the token that the device drew from `logits`, or draws another if the request steers.
    pub(crate) fn push(&mut self, drawn: u32, logits: Option<Vec<f32>>, codec: &Codec) {
        let steered = logits.as_deref().and_then(|logits| self.steer(logits));
        let (token, request) = (steered.unwrap_or(drawn), &self.shared.request);
        if let (Some(mut scores), Some(count)) = (logits, request.top_logprobs) {
            sampling::log_softmax(&mut scores);
            let candidate = |id: u32| Candidate {
                id,
                text: codec.token_text(id),
                logprob: scores[id as usize],
            };
            self.logprobs.push(TokenLogprobs {
                chosen: candidate(token),
                top: sampling::likeliest(&scores, count)
                    .into_iter()
                    .map(candidate)
                    .collect(),
            });
        }
        self.tokens.push(token);
        self.end = if !request.ignore_eos && codec.is_end(token) {
            Some(End::Token)
        } else if self
            .transcript
            .reaches_stop(&self.tokens, &request.stop, codec)
        {
            Some(End::StopString)
        } else {
            (self.answer_tokens() == self.max_tokens).then_some(End::Length)
        };
    }

    fn steer(&mut self, logits: &[f32]) -> Option<u32> {
        let (draw, request) = (self.next_draw(), &self.shared.request);
        let counts = self.counts.as_mut()?;
        let mut logits = logits.to_vec();
        (request.steering).apply(&mut logits, counts, request.temperature);
        let token = Some(draw.token(&logits)).filter(|&token| token != sampling::NO_TOKEN)?;
        counts.add(token);
        Some(token)
    }

    /// The whole request's completion, if this is the last of its choices to finish.
    pub(crate) fn complete(mut self, codec: &Codec) -> Option<Completion> {
        // An end token is left out of the text even where the tokenizer does not mark it special.
        let spoken = self.tokens.len() - usize::from(self.end == Some(End::Token));
        let completion = Completion {
            id: self.shared.id,
            text: self.transcript.finish(&self.tokens[..spoken], codec),
            finish_reason: match self.end {
                Some(End::Length) => FinishReason::Length,
                _ => FinishReason::Stop,
            },
            prompt_tokens: self.prompt_tokens,
            tokens: self.tokens.split_off(self.prompt_tokens),
            logprobs: self.logprobs,
            further: Vec::new(),
        };
        let mut completed = (self.shared.completed.lock()).unwrap_or_else(PoisonError::into_inner);
        completed[self.choice] = Some(completion);
        if completed.iter().any(Option::is_none) {
            return None;
        }
        let mut choices = completed.drain(..).flatten();
        let first = choices.next()?;
        Some(Completion {
            further: choices.collect(),
            ..first
        })
    }
}

impl Sequence for Answer {
    fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    fn next_draw(&self) -> Draw {
        let Request {
            temperature, top_p, ..
        } = self.shared.request;
        Draw::new(temperature, top_p, self.seed, self.answer_tokens())
    }
}
