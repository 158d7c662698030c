//! Language-model inference on CUDA and CPU.
//!
//! The engine reads a model from a local folder or GGUF file, and knows nothing of where it came from.
//!
//! ```text
//!          Request ─▶ text ─▶ schedule ─▶ Batch ─▶ decoder ─▶ Backend: cpu | cuda
//!                                ▲          ▲ masks               │
//!                                │       grammar                  │
//!       Completion ◀─ text ◀─────┴──────────┴─ a token each ◀─────┤
//!                                                                 │
//! EmbeddingRequest ─▶ text ─▶ embedding ─▶ Batch ─▶ encoder ─▶ ───┤
//!       Embeddings ◀──────────────┴─────────── a vector each ◀────┘
//! ```
//!
//! A caller submits requests while [`Engine::has_room`], and calls [`Engine::step`] until
//! [`Engine::is_idle`]. Requests join and leave the running batch at any step.
//!
//! The text at either end needs no device. To keep it off the engine's thread, prepare requests with
//! an [`Intake`], and take the reply of each [`Finished`] of [`Engine::step_freeing`] elsewhere.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_precision_loss,
    reason = "every dimension is checked against a limit far below 2^24 when a model is read"
)]

mod allowance;
mod answer;
mod backend;
mod cpu;
mod cuda;
mod device;
mod embedding;
mod engine;
mod finished;
mod format;
mod gguf;
mod grammar;
mod intake;
mod logits_processors;
mod model;
mod sampling;
mod schedule;
mod text;
mod threads;

pub use allowance::Room;
pub use cuda::{DeviceMemory, FastPath, PathOff};
pub use device::Device;
pub use engine::Engine;
pub use finished::Finished;
pub use gguf::GgufHeader;
pub use intake::{Intake, Prepared};
pub use model::{
    AdapterFootprint, AdapterOutline, Blend, Footprint, Header, Outline, Quantization, Source,
    Update, adapter_rank, check_adapter, check_config, recommended_sampling,
};
pub use threads::default_threads;
// The engine's methods take and return these.
pub use warmset_inference::{
    Candidate, Completion, DeviceError, Echo, EmbeddingRequest, Embeddings, FinishReason, Format,
    LoadError, LogitsProcessors, Message, Prompt, Reply, Request, RequestError, Sampling,
    TokenLogprobs, Truncate,
};
