//! What a range needs of whatever answers its requests: the engine, or a runtime's server.

use std::time::Duration;

use warmset_batch::{Attachment, Tally};
use warmset_engine::{Engine, Finished, Prepared};
use warmset_openai::{Envelope, ModelName, Recipient, Rejection, Shape};

use super::Terms;

/// Makes a request of a line, on any thread.
pub type Translator<R> = Box<dyn Fn(Envelope) -> Result<R, Rejection> + Send + Sync>;

/// Makes an output line, given the URIs at which its files are stored.
pub type Wording = Box<dyn FnOnce(&Recipient, &ModelName, &[String]) -> String + Send>;

pub trait Answerer {
    type Request: Send + 'static;
    /// What is remembered of a request, to write its line.
    type Shape: Send;
    type Ended;

    fn translator(&self, terms: &Terms) -> Translator<Self::Request>;

    /// Whether lines may be translated beside its work, and not between its steps.
    fn has_cores_to_spare(&self) -> bool;

    /// See [`Engine::has_embedding_defaults`].
    fn has_embedding_defaults(&self) -> bool {
        false
    }

    fn has_room(&self) -> bool;

    fn is_idle(&self) -> bool;

    fn begin(
        &mut self,
        id: u64,
        request: Self::Request,
        time_limit: Option<Duration>,
    ) -> Result<Self::Shape, Rejection>;

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool);

    fn id_of(ended: &Self::Ended) -> u64;

    fn outcome(ended: Self::Ended, shape: Self::Shape, recipient: &Recipient) -> Outcome;
}

pub enum Outcome {
    Answered(Unwritten),
    Rejected(Rejection),
    TimedOut,
}

/// An answer that the committer's thread will put into words.
pub struct Unwritten {
    pub tally: Tally,
    /// What it takes until then, without its files.
    pub expected_bytes: usize,
    pub files: Vec<Attachment>,
    pub write: Wording,
}

impl Answerer for Engine {
    type Request = (Prepared, Shape);
    type Shape = Shape;
    type Ended = Finished;

    fn translator(&self, terms: &Terms) -> Translator<Self::Request> {
        let intake = self.intake().with_date(terms.date);
        let defaults = terms.parameters.clone();
        Box::new(move |envelope| crate::intake::prepare(envelope.into_call(&defaults)?, &intake))
    }

    fn has_cores_to_spare(&self) -> bool {
        self.is_on_gpu()
    }

    fn has_embedding_defaults(&self) -> bool {
        self.has_embedding_defaults()
    }

    fn has_room(&self) -> bool {
        self.has_room()
    }

    fn is_idle(&self) -> bool {
        self.is_idle()
    }

    fn begin(
        &mut self,
        id: u64,
        (request, shape): Self::Request,
        time_limit: Option<Duration>,
    ) -> Result<Shape, Rejection> {
        self.enqueue(id, request, time_limit)?;
        Ok(shape)
    }

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.abort(is_unwanted);
    }

    fn id_of(ended: &Finished) -> u64 {
        ended.id()
    }

    fn outcome(ended: Finished, shape: Shape, recipient: &Recipient) -> Outcome {
        if ended.is_timed_out() {
            return Outcome::TimedOut;
        }
        if let Some(error) = ended.error() {
            return Outcome::Rejected(error.into());
        }
        let (read, written) = (ended.prompt_tokens(), ended.completion_tokens());
        Outcome::Answered(Unwritten {
            tally: Tally::answer(read as u64, written as u64),
            // Until it is written it holds its prompt too.
            expected_bytes: crate::intake::expected_bytes(recipient, &ended)
                + read * size_of::<u32>(),
            files: Vec::new(),
            write: Box::new(move |recipient, model, _| {
                recipient.answer(shape, model, &ended.into_reply())
            }),
        })
    }
}
