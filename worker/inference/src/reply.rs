//! What a request gets back.

/// What a request has come to. It is of the request's own kind.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    Completion(Completion),
    Embeddings(Embeddings),
}

impl Reply {
    pub fn into_completion(self) -> Option<Completion> {
        match self {
            Self::Completion(completion) => Some(completion),
            Self::Embeddings(_) => None,
        }
    }

    pub fn into_embeddings(self) -> Option<Embeddings> {
        match self {
            Self::Completion(_) => None,
            Self::Embeddings(embeddings) => Some(embeddings),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Completion {
    pub id: u64,
    pub text: String,
    pub finish_reason: FinishReason,
    pub prompt_tokens: usize,
    /// Every token generated, with the end-of-text token or the stop string's.
    pub tokens: Vec<u32>,
    /// What [`crate::Request::echo`] asked for. Only the first choice has it.
    pub echo: Option<Box<Echo>>,
    /// What [`crate::Request::score_from`] asked for. Only the first choice has them.
    pub prompt_logprobs: Vec<TokenLogprobs>,
    /// One for each of `tokens`, if the request asked.
    pub logprobs: Vec<TokenLogprobs>,
    /// For each of `logprobs`, how many characters of `text` come before its token.
    pub offsets: Vec<usize>,
    /// The answers after this one, if the request asked for several.
    pub further: Vec<Self>,
}

impl Completion {
    /// This answer, and then the further ones.
    pub fn choices(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.further)
    }

    /// The tokens generated, in all of the choices.
    pub fn completion_tokens(&self) -> usize {
        self.choices().map(|choice| choice.tokens.len()).sum()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// The model ended its answer, completed its format or wrote a stop string.
    Stop,
    /// The answer reached `max_tokens`, the end of the context or its time limit.
    Length,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Candidate,
    /// Likeliest first.
    pub top: Vec<Candidate>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub id: u32,
    /// Its text in UTF-8. It may begin or end inside a character.
    pub bytes: Box<[u8]>,
    /// From the model's own distribution, before logits processors, temperature and top-p.
    pub logprob: f32,
}

/// A request's prompt, as [`crate::Request::echo`] asks for it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Echo {
    /// As it was given, if it was given as text.
    pub text: String,
    /// The bytes of the token that follows nothing, and so has no log-probability.
    pub first_token: Box<[u8]>,
    /// For each token, how many characters of the text come before it.
    pub offsets: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Embeddings {
    pub id: u64,
    /// Of all the inputs, once truncated.
    pub prompt_tokens: usize,
    /// One for each input, in order.
    pub vectors: Vec<Vec<f32>>,
}
