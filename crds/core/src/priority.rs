//! How urgent a job is, and what follows from that.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A job preempts jobs that are at least this many levels below it. A smaller gap only orders the
/// queue.
const PREEMPTION_GAP: usize = 2;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
pub enum Priority {
    Background,
    Low,
    #[default]
    Normal,
    High,
    Critical,
}

impl Priority {
    /// Lowest first.
    pub const ALL: [Self; 5] = [
        Self::Background,
        Self::Low,
        Self::Normal,
        Self::High,
        Self::Critical,
    ];

    /// Its place in [`Self::ALL`].
    pub fn level(self) -> usize {
        self as usize
    }

    pub fn preempts(self, other: Self) -> bool {
        self.level() >= other.level() + PREEMPTION_GAP
    }

    /// The priority that is `levels` higher, up to Critical.
    #[must_use]
    pub fn raised(self, levels: u8) -> Self {
        let raised = Self::ALL.get(self.level() + usize::from(levels));
        raised.copied().unwrap_or(Self::Critical)
    }

    /// The longest that an engine may work on one request.
    pub fn request_timeout_seconds(self) -> u32 {
        match self {
            Self::Background => 300,
            Self::Low => 450,
            Self::Normal => 600,
            Self::High => 900,
            Self::Critical => 1200,
        }
    }

    /// Scales the quality that a fallback must have to be taken for its speed.
    pub fn quality_multiplier(self) -> f64 {
        match self {
            Self::Background => 0.6,
            Self::Low => 0.8,
            Self::Normal => 1.0,
            Self::High => 1.1,
            Self::Critical => 1.2,
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
