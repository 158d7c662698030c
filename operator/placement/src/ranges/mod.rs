//! Which of a batch's requests each of its workers gets next.
//!
//! A range is about ten seconds of its worker's work. Towards the end ranges shrink, so that all
//! workers finish together. Once everything is handed out, a worker that would be done early is given
//! the tail of the one that would be done last. Both may then answer it, which does no harm.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "an estimate becomes a count again by a cast that saturates"
)]

mod allocator;
mod batch;
mod speed;
#[cfg(test)]
mod tests;
mod workers;

pub use self::batch::{Batch, Member};
pub use self::speed::Speed;
pub use self::workers::BatchWorkers;
