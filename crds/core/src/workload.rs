//! The kinds of work that a job can ask for.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Workload {
    #[default]
    LlmInference,
    Embedding,
    ImageGeneration,
    VideoGeneration,
}

impl Workload {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The memory that a model is assumed to need until a worker has measured it. It is used to
    /// rank GPUs, and never rules one out.
    pub fn assumed_bytes(self) -> u64 {
        match self {
            Self::LlmInference => 8 << 30,
            Self::Embedding => 2 << 30,
            Self::ImageGeneration => 6 << 30,
            Self::VideoGeneration => 12 << 30,
        }
    }

    /// The lowest quality at which a fallback is chosen for its speed. It is also the default of
    /// `minQuality`.
    pub fn quality_floor(self) -> f64 {
        match self {
            Self::LlmInference | Self::Embedding => 0.4,
            Self::ImageGeneration => 0.3,
            Self::VideoGeneration => 0.25,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
