//! The plain types that an inference engine and its callers share: requests, replies, errors, and
//! the files that a model is saved in.
//!
//! They are apart from the engine so that code which only parses requests or fetches models does not
//! link it. The engine is slow to compile and depends on this crate, so this crate depends on no other
//! part of Warmset. The engine's tests cover it.

mod error;
pub mod files;
mod logits_processors;
mod reply;
mod request;
mod sampling;

pub use error::{DeviceError, LoadError, RequestError, excerpt};
pub use logits_processors::LogitsProcessors;
pub use reply::{Candidate, Completion, Echo, Embeddings, FinishReason, Reply, TokenLogprobs};
pub use request::{
    EmbeddingRequest, Format, MAX_CHOICES, MAX_TOP_LOGPROBS, Message, Prompt, Request, Truncate,
};
pub use sampling::Sampling;
