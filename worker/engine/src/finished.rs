//! A request that has left the engine, and has yet to be put into words.

use std::sync::Arc;

use warmset_inference::{Completion, Embeddings, FinishReason, Reply, RequestError, TokenLogprobs};

use crate::text::{Codec, Transcript, character_offsets};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Token,
    StopString,
    /// Its format lets nothing more follow.
    Whole,
    Length,
    TimeLimit,
    /// Its format could not be followed any further.
    Stuck,
}

/// What one choice has come to. Its candidates have no bytes yet.
pub(crate) struct Draft {
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    pub prompt_tokens: usize,
    pub transcript: Transcript,
    pub prompt_logprobs: Vec<TokenLogprobs>,
    pub logprobs: Vec<TokenLogprobs>,
    pub end: Option<End>,
}

/// Every choice of a request.
pub(crate) struct Drafts {
    pub id: u64,
    pub first: Draft,
    pub further: Vec<Draft>,
    pub echoes: bool,
    /// For the echo, if the prompt was text.
    pub prompt: Option<String>,
    pub codec: Arc<Codec>,
}

enum Content {
    Drafts(Box<Drafts>),
    Vectors {
        embeddings: Embeddings,
        is_timed_out: bool,
    },
}

/// Its counts are cheap. [`Self::into_reply`] is not, and may be called on any thread.
pub struct Finished(Content);

impl Finished {
    pub(crate) fn drafted(drafts: Drafts) -> Self {
        Self(Content::Drafts(Box::new(drafts)))
    }

    pub(crate) fn embedded(embeddings: Embeddings, is_timed_out: bool) -> Self {
        Self(Content::Vectors {
            embeddings,
            is_timed_out,
        })
    }

    pub fn id(&self) -> u64 {
        match &self.0 {
            Content::Drafts(drafts) => drafts.id,
            Content::Vectors { embeddings, .. } => embeddings.id,
        }
    }

    /// Whether its time limit has cut an answer short, or left some vectors empty.
    pub fn is_timed_out(&self) -> bool {
        match self.0 {
            Content::Drafts(_) => self.has_end(End::TimeLimit),
            Content::Vectors { is_timed_out, .. } => is_timed_out,
        }
    }

    /// A fault of the request that showed only on the way, and has cut an answer short.
    pub fn error(&self) -> Option<RequestError> {
        let cause = "part of the way through the answer, it became too complex to follow, or \
                     allowed no token";
        (self.has_end(End::Stuck)).then(|| RequestError::Unenforceable(cause.into()))
    }

    pub fn prompt_tokens(&self) -> usize {
        match &self.0 {
            Content::Drafts(drafts) => drafts.first.prompt_tokens,
            Content::Vectors { embeddings, .. } => embeddings.prompt_tokens,
        }
    }

    /// The tokens generated, in all of the choices.
    pub fn completion_tokens(&self) -> usize {
        self.drafts().map(Draft::answer_tokens).sum()
    }

    /// How many log-probabilities it holds.
    pub fn candidates(&self) -> usize {
        let steps = (self.drafts()).flat_map(|d| d.logprobs.iter().chain(&d.prompt_logprobs));
        steps.map(|step| 1 + step.top.len()).sum()
    }

    /// How many numbers its vectors have together.
    pub fn numbers(&self) -> usize {
        match &self.0 {
            Content::Drafts(_) => 0,
            Content::Vectors { embeddings, .. } => embeddings.vectors.iter().map(Vec::len).sum(),
        }
    }

    pub fn into_reply(self) -> Reply {
        match self.0 {
            Content::Drafts(drafts) => Reply::Completion(drafts.complete()),
            Content::Vectors { embeddings, .. } => Reply::Embeddings(embeddings),
        }
    }

    fn has_end(&self, end: End) -> bool {
        self.drafts().any(|draft| draft.end == Some(end))
    }

    fn drafts(&self) -> impl Iterator<Item = &Draft> {
        let drafts = match &self.0 {
            Content::Drafts(drafts) => Some(drafts),
            Content::Vectors { .. } => None,
        };
        (drafts.into_iter()).flat_map(|all| std::iter::once(&all.first).chain(&all.further))
    }
}

impl Drafts {
    fn complete(self) -> Completion {
        let complete = |draft: Draft| draft.complete(self.id, &self.codec);
        let prompt = &self.first.tokens[..self.first.prompt_tokens];
        Completion {
            echo: (self.echoes).then(|| Box::new(self.codec.echo(self.prompt, prompt))),
            further: self.further.into_iter().map(complete).collect(),
            ..complete(self.first)
        }
    }
}

impl Draft {
    pub(crate) fn answer(&self) -> &[u32] {
        &self.tokens[self.prompt_tokens..]
    }

    pub(crate) fn answer_tokens(&self) -> usize {
        self.answer().len()
    }

    fn complete(mut self, id: u64, codec: &Codec) -> Completion {
        for step in self.prompt_logprobs.iter_mut().chain(&mut self.logprobs) {
            for candidate in step.top.iter_mut().chain([&mut step.chosen]) {
                candidate.bytes = codec.token_bytes(candidate.id);
            }
        }
        // An end token is left out of the text even where the tokenizer does not mark it special.
        let spoken = self.tokens.len() - usize::from(self.end == Some(End::Token));
        let text = self.transcript.finish(&self.tokens[..spoken], codec);
        let shown = self.logprobs.iter().map(|step| {
            let is_hidden = codec.is_special(step.chosen.id);
            if is_hidden {
                &[][..]
            } else {
                &step.chosen.bytes[..]
            }
        });
        Completion {
            id,
            offsets: character_offsets(&text, shown),
            text,
            finish_reason: match self.end {
                Some(End::Length | End::TimeLimit | End::Stuck) => FinishReason::Length,
                _ => FinishReason::Stop,
            },
            prompt_tokens: self.prompt_tokens,
            tokens: self.tokens.split_off(self.prompt_tokens),
            echo: None,
            prompt_logprobs: self.prompt_logprobs,
            logprobs: self.logprobs,
            further: Vec::new(),
        }
    }
}
