//! One request while it is being answered.

use crate::sampling::{self, Draw};
use crate::schedule::Sequence;
use crate::text::{Codec, Transcript};
use crate::{Candidate, Completion, FinishReason, Prompt, Request, TokenLogprobs};

pub(crate) struct Answer {
    id: u64,
    request: Request,
    seed: u64,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    transcript: Transcript,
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
    pub(crate) fn new(
        id: u64,
        request: Request,
        prompt: Vec<u32>,
        max_tokens: usize,
        codec: &Codec,
    ) -> Self {
        let transcript = match request.prompt {
            Prompt::Chat(_) => Transcript::after(&prompt),
            Prompt::Text(_) | Prompt::Tokens(_) => Transcript::continuing(&prompt, codec),
        };
        Self {
            id,
            seed: request.seed.unwrap_or_else(rand::random),
            request,
            transcript,
            prompt_tokens: prompt.len(),
            tokens: prompt,
            max_tokens,
            logprobs: Vec::new(),
            end: None,
        }
    }

    pub(crate) fn wants_logits(&self) -> bool {
        self.request.top_logprobs.is_some()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.end.is_some()
    }

    fn answer_tokens(&self) -> usize {
        self.tokens.len() - self.prompt_tokens
    }

    pub(crate) fn push(&mut self, token: u32, logits: Option<Vec<f32>>, codec: &Codec) {
        if let (Some(mut scores), Some(count)) = (logits, self.request.top_logprobs) {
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
        self.end = if !self.request.ignore_eos && codec.is_end(token) {
            Some(End::Token)
        } else if self
            .transcript
            .reaches_stop(&self.tokens, &self.request.stop, codec)
        {
            Some(End::StopString)
        } else {
            (self.answer_tokens() == self.max_tokens).then_some(End::Length)
        };
    }

    pub(crate) fn complete(mut self, codec: &Codec) -> Completion {
        // An end token is left out of the text even where the tokenizer does not mark it special.
        let spoken = self.tokens.len() - usize::from(self.end == Some(End::Token));
        Completion {
            id: self.id,
            text: self.transcript.finish(&self.tokens[..spoken], codec),
            finish_reason: match self.end {
                Some(End::Length) => FinishReason::Length,
                _ => FinishReason::Stop,
            },
            prompt_tokens: self.prompt_tokens,
            tokens: self.tokens.split_off(self.prompt_tokens),
            logprobs: self.logprobs,
        }
    }
}

impl Sequence for Answer {
    fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    fn next_draw(&self) -> Draw {
        let Request {
            temperature, top_p, ..
        } = self.request;
        Draw::new(temperature, top_p, self.seed, self.answer_tokens())
    }
}
