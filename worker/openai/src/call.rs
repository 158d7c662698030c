//! What an input line asks of an engine.

use warmset_inference::{EmbeddingRequest, Request, Sampling};

use super::body::Endpoint;
use super::embeddings::Encoding;
use super::rejection::Result;
use super::reply::Form;
use super::{Shape, logprobs};

/// OpenAI's default for `/v1/completions`. A chat runs to the end of the context.
pub const DEFAULT_COMPLETION_TOKENS: usize = 16;

pub enum Call {
    Generate(Box<Generation>),
    Embed(EmbeddingRequest, Encoding),
}

/// A request for text, before the model's own sampling defaults have been applied to it.
pub struct Generation {
    pub(crate) endpoint: Endpoint,
    pub(crate) request: Request,
    /// The settings of the line and of its job.
    pub(crate) sampling: Sampling,
}

impl Generation {
    /// Completes the request with the `model`'s defaults, and passes it to `tokenize` with the token
    /// limit to use if it has none. `tokenize` returns the engine's form of the request, and the
    /// number of tokens in its prompt.
    pub fn prepare<P>(
        self,
        model: Sampling,
        tokenize: impl FnOnce(Request, usize) -> Result<(P, usize)>,
    ) -> Result<(P, Shape)> {
        let (endpoint, mut request) = (self.endpoint, self.request);
        self.sampling.apply(model, &mut request)?;
        if endpoint == Endpoint::Completions {
            let usual = model.shorten(DEFAULT_COMPLETION_TOKENS);
            request.max_tokens.get_or_insert(usual);
        }
        let shape = Shape::Choices(Form {
            endpoint,
            has_logprobs: request.top_logprobs.is_some(),
        });
        // An answer with no token limit ends at the context's end, or at the limit on
        // log-probabilities.
        let affordable = logprobs::affordable_tokens(&request).unwrap_or(usize::MAX);
        let echoed_beside = request.max_tokens.filter(|_| request.echo);
        let (prepared, prompt_tokens) = tokenize(request, model.shorten(affordable))?;
        if echoed_beside.is_some_and(|answer| prompt_tokens + answer > affordable) {
            return Err(logprobs::too_many_echoed(affordable));
        }
        Ok((prepared, shape))
    }
}
