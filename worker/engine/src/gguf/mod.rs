//! GGUF, llama.cpp's format: one file with a model's settings, tokenizer and weights.
//!
//! ```text
//! magic, version, counts │ keys and values │ tensors' names, sizes, types and offsets │ data
//! └───────────────────────────────── the header ─────────────────────────────────────┘
//! ```

mod config;
mod description;
mod header;
mod metadata;
mod parts;
mod sampling;
mod splitting;
#[cfg(test)]
mod tests;
mod tokenizer;
mod types;
mod value;

pub(crate) use self::description::Description;
pub use self::header::GgufHeader;
pub(crate) use self::tokenizer::Embedded;
