//! A file of OpenAI batch requests, answered so that no interruption loses more than seconds.
//!
//! ```text
//!            prepare            run, for any ranges on any workers        finalize
//! input ──────────────▶ index ────────────────────────────────▶ chunks ────────────▶ output
//! ```
//!
//! Between the steps everything is in the job's working [`folder`], beside the output. Each step may
//! be stopped at any point, repeated, or run twice at once. `serve` runs them as tasks, and the
//! [`command`] runs one after another.

#![expect(clippy::doc_markdown, reason = "OpenAI is a name")]

mod attachment;
mod chunk;
mod committed;
mod error;
mod finalize;
#[cfg(test)]
mod fixtures;
mod folder;
#[cfg(test)]
mod fuzz;
mod index;
mod indexing;
mod input;
mod outcome;
mod output;
mod prepare;
mod repeats;
mod unanswered;

use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};
use warmset_core::{Pinned, Quantization, Revisions};
use warmset_openai::{Envelope, Recipient};
use warmset_storage::{CancelToken, Fault, Location, Stat};

pub use self::attachment::Attachment;
pub use self::chunk::block_of;
pub use self::committed::Committed;
pub use self::error::BatchError;
pub use self::finalize::{Ending, Published};
pub use self::folder::Folder;
pub use self::index::{Indexed, Requests};
pub use self::indexing::{Digest, digest_of, stored_digest};
pub use self::input::{InputError, Line, Lines};
pub use self::outcome::Tally;
pub use self::output::Source;

/// The files of one batch.
#[derive(Clone)]
pub struct Job {
    /// Goes into the ids of its output lines.
    pub id: Arc<str>,
    pub input: Location,
    pub output: Location,
    pub working_folder: Location,
    /// A folder on this machine for temporary files.
    pub scratch: PathBuf,
    /// Answers are kept apart from those of the same revision in another format.
    pub quantization: Option<Quantization>,
    pub cancel: CancelToken,
}

impl Job {
    pub fn folder(&self, pinned: &Pinned) -> Folder {
        self.folder_for(&pinned.revisions(), &pinned.input_version)
    }

    pub fn folder_for(&self, revisions: &Revisions, input_version: &str) -> Folder {
        let mut weights = revisions.model.clone();
        let quantization = (self.quantization.as_ref()).map(|name| name.as_str().to_uppercase());
        for (mark, part) in [
            (':', &quantization),
            ('*', &revisions.blend),
            ('+', &revisions.adapter),
        ] {
            weights.extend(part.iter().map(|part| format!("{mark}{part}")));
        }
        Folder::new(self, &weights, input_version)
    }

    #[must_use]
    pub fn with_token(&self, cancel: &CancelToken) -> Self {
        Self {
            id: Arc::clone(&self.id),
            input: self.input.with_token(cancel),
            output: self.output.with_token(cancel),
            working_folder: self.working_folder.with_token(cancel),
            scratch: self.scratch.clone(),
            quantization: self.quantization.clone(),
            cancel: cancel.clone(),
        }
    }

    /// Whether an attempt has left an index, for any version of the model and the input.
    pub fn has_begun(&self) -> Result<bool, BatchError> {
        let files = self.working_folder.list_deeply()?;
        Ok(files.iter().any(|file| file.name.ends_with("/index")))
    }

    /// The input, if it is still the one that was pinned.
    pub fn pinned_input(&self, pinned: &Pinned) -> Result<Stat, BatchError> {
        match self.input.stat() {
            Ok(stat) if input_version(&stat) == pinned.input_version => Ok(stat),
            Err(error) if error.fault != Fault::NotFound => Err(error.into()),
            _ => Err(BatchError::InputChanged(self.input.to_string())),
        }
    }
}

/// Whether `line` starts as the output line of that job's request at `position` does.
fn is_line_of(job_id: &Arc<str>, position: u64, line: &[u8]) -> bool {
    let recipient = Recipient {
        batch: Arc::clone(job_id),
        position,
        line_number: None,
        custom_id: Envelope::salvage_custom_id(line),
    };
    line.starts_with(format!("{{\"id\":\"{}\"", recipient.line_id()).as_bytes())
}

pub fn input_version(stat: &Stat) -> String {
    short_digest(format!("{} {}", stat.size_bytes, stat.version))
}

/// 16 hex digits, for names that need only differ from a few others.
pub fn short_digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}
