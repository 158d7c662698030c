//! Checks and tokenises requests, and compiles their schemas, on any thread.

use std::mem;
use std::sync::Arc;
use std::time::SystemTime;

use warmset_grammar::Schema;

use crate::embedding::{Embedder, Texts};
use crate::grammar::Grammars;
use crate::text::{Chat, Codec};
use crate::{EmbeddingRequest, Prompt, Request, RequestError, Sampling};

/// Each choice has its own copy of the prompt, its own answer and its own list of biases. This
/// limits their tokens, summed over a request's choices.
const MAX_TOKENS_IN_CHOICES: usize = 8_000_000;
/// The limit on a prompt's text, summed over the choices that echo it.
const MAX_ECHOED_BYTES: usize = 32 << 20;

/// The part of an engine that turns requests into tokens. It holds none of the device.
#[derive(Clone)]
pub struct Intake {
    pub(crate) codec: Arc<Codec>,
    pub(crate) grammars: Arc<Grammars>,
    /// `None` for a model that generates text.
    pub(crate) embedder: Option<Embedder>,
    pub(crate) context_length: usize,
    pub(crate) date: SystemTime,
}

/// A request that is ready for [`crate::Engine::enqueue`].
pub struct Prepared(pub(crate) Work);

pub(crate) enum Work {
    Generation(Box<Generation>),
    Embedding(Texts),
}

pub(crate) struct Generation {
    /// Its format has been taken out, and its prompt unless that is text to echo.
    pub request: Request,
    pub prompt: Vec<u32>,
    pub is_chat: bool,
    pub max_tokens: usize,
    pub schema: Option<Schema>,
}

impl Intake {
    /// Sets the date and time that chat templates print, so that all of a job's prompts have the
    /// same. The default is the moment at which the intake was made.
    #[must_use]
    pub fn with_date(self, date: SystemTime) -> Self {
        Self { date, ..self }
    }

    /// What the model recommends. It has no effect on a request until the caller applies it.
    pub fn sampling(&self) -> Sampling {
        self.codec.sampling()
    }

    pub fn prepare(&self, request: Request) -> Result<Prepared, RequestError> {
        self.prepare_with_default(request, usize::MAX)
    }

    /// [`Self::prepare`], with an end for an answer that the request sets none for. It gives way to
    /// the end of the context.
    pub fn prepare_with_default(
        &self,
        mut request: Request,
        max_tokens: usize,
    ) -> Result<Prepared, RequestError> {
        if self.embedder.is_some() {
            return Err(RequestError::DoesNotGenerate);
        }
        request.check(self.codec.vocab())?;
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let prompt = self.tokenize(&mut request)?;
        let taken = prompt.len() + request.logits_processors.logit_bias.len();
        let affordable = (MAX_TOKENS_IN_CHOICES / request.choices).saturating_sub(taken);
        let room = self.context_length.saturating_sub(prompt.len());
        let max_tokens = max_tokens.min(room).min(affordable).max(1);
        let format = mem::take(&mut request.format);
        let mut generation = Generation {
            max_tokens: request.max_tokens.unwrap_or(max_tokens),
            schema: None,
            is_chat,
            request,
            prompt,
        };
        generation.check_fit(self.context_length)?;
        generation.check_choices(&self.codec)?;
        generation.schema = self.grammars.check(format, &self.codec)?;
        Ok(Prepared(Work::Generation(Box::new(generation))))
    }

    /// Takes the prompt out of `request`, unless it is text to echo.
    fn tokenize(&self, request: &mut Request) -> Result<Vec<u32>, RequestError> {
        let variables = mem::take(&mut request.template_variables);
        let tokens = match mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())) {
            Prompt::Chat(messages) => {
                let chat = Chat {
                    messages,
                    variables,
                    date: self.date,
                };
                self.codec.encode_chat(chat, self.context_length)?
            }
            Prompt::Text(text) => {
                let tokens = self.codec.encode_text(&text, self.context_length)?;
                if request.echo {
                    request.prompt = Prompt::Text(text);
                }
                tokens
            }
            Prompt::Tokens(tokens) => tokens,
        };
        self.codec.check_prompt(&tokens)?;
        Ok(tokens)
    }

    pub fn prepare_embedding(&self, request: EmbeddingRequest) -> Result<Prepared, RequestError> {
        let embedder = self.embedder.as_ref().ok_or(RequestError::DoesNotEmbed)?;
        let texts = embedder.prepare(request, &self.codec, self.context_length)?;
        Ok(Prepared(Work::Embedding(texts)))
    }
}

impl Prepared {
    pub fn prompt_tokens(&self) -> usize {
        match &self.0 {
            Work::Generation(generation) => generation.prompt.len(),
            Work::Embedding(request) => request.inputs.iter().map(Vec::len).sum(),
        }
    }
}

impl Generation {
    /// Bounds the memory that grows with the number of choices.
    fn check_choices(&self, codec: &Codec) -> Result<(), RequestError> {
        let Self {
            request, prompt, ..
        } = self;
        let at_most = |choices: usize, reason: String| {
            if request.choices <= choices.max(1) {
                return Ok(());
            }
            Err(RequestError::Invalid {
                param: "n",
                message: format!("must be at most {} here, since {reason}", choices.max(1)),
            })
        };
        if request.choices == 1 {
            return Ok(());
        }
        let tokens = prompt.len() + self.max_tokens + request.logits_processors.logit_bias.len();
        let reason = format!(
            "the prompts, token limits and biases of all choices may total \
             {MAX_TOKENS_IN_CHOICES} tokens; split the request"
        );
        at_most(MAX_TOKENS_IN_CHOICES / tokens, reason)?;
        let echoed_bytes = match &request.prompt {
            _ if !request.echo => return Ok(()),
            Prompt::Text(text) => text.len(),
            _ => codec.decode_with_special(prompt).len(),
        };
        let mebibytes = MAX_ECHOED_BYTES >> 20;
        let reason = format!("all choices together may echo {mebibytes} MiB; split the request");
        at_most(MAX_ECHOED_BYTES / echoed_bytes.max(1), reason)
    }

    pub(crate) fn check_fit(&self, context_length: usize) -> Result<(), RequestError> {
        if self.prompt.len().saturating_add(self.max_tokens) > context_length {
            return Err(RequestError::PromptTooLong {
                prompt_tokens: self.prompt.len(),
                max_tokens: self.max_tokens,
                context_length,
            });
        }
        Ok(())
    }
}
