//! Answers the requests of a batch, whose files [`warmset_batch`] reads and writes.

pub mod command;
#[cfg(test)]
#[path = "../../batch/src/fixtures.rs"]
mod fixtures;
mod run;
pub mod sources;

#[cfg(test)]
use warmset_batch::Job;

pub use self::run::{Answerer, Outcome, Progress, Run, Terms, Translator, Unwritten, reserve_ids};
