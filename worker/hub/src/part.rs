//! The roles that a set of model files can have in a job.

use std::fmt;

use warmset_inference::LoadError;

use super::error::ModelError;

/// What a job names a set of files for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Model,
    Blend,
    Adapter,
    /// A model for a runtime's server, which may be of any kind.
    Whole,
}

impl Part {
    /// What a message calls it.
    pub fn role(self) -> &'static str {
        match self {
            Self::Model | Self::Whole => "the model",
            Self::Adapter => "the adapter",
            Self::Blend => "the model to blend in",
        }
    }

    /// Makes an error say that it is about this part, which the user calls `name`.
    pub fn blame(self, name: &impl fmt::Display, cause: ModelError) -> ModelError {
        match (self, cause) {
            (Self::Model | Self::Whole, cause)
            | (_, cause @ ModelError::Load(LoadError::Device(_))) => cause,
            (Self::Blend, cause) => ModelError::OfBlend(name.to_string(), cause.into()),
            (Self::Adapter, cause) => ModelError::OfAdapter(name.to_string(), cause.into()),
        }
    }
}
