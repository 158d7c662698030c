//! The job that both sides run, and what is measured of it.

use std::time::Duration;

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// From the moment before a job is created.
pub struct Timing {
    pub first_token: Duration,
    pub end: Duration,
}
