//! Which of a batch's requests each GPU gets next. Plain arithmetic: no objects, and no clock.
//!
//! A range is about ten seconds of its GPU's work. Towards the end ranges shrink, so that all
//! GPUs finish together. Once everything is handed out, a GPU that would be done early is given the
//! tail of the one that would be done last. Both may then answer it, which does no harm.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "counts become floats only to make estimates, and the cast back saturates"
)]

mod allocator;
mod speed;
#[cfg(test)]
mod tests;

pub use allocator::{Member, RangeAllocator};
pub use speed::Speed;

/// A GPU holds two ranges at most, so another job waits about twice this for its turn.
const RANGE_SECONDS: f64 = 10.0;
/// The range of a GPU whose speed is not known yet.
const PROBE_REQUESTS: u64 = 32;
