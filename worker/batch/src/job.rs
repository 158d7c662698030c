//! The files of one batch. Each step adds its methods to [`Job`] in a file of its own.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use warmset_core::{Pinned, Quantization, Revisions};
use warmset_openai::Recipient;
use warmset_storage::{Access, CancelToken, Fault, Location, Stat};

use super::digest::{input_version, short_digest};
use super::error::{BatchError, Result};
use super::folder::Folder;
use super::input::Lines;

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
        // Two attempts that pinned different versions never meet each other's files.
        let digest = short_digest(format!("{weights} {input_version}"));
        Folder {
            root: self.working_folder.join(&format!("v1-{digest}")),
            job_id: Arc::clone(&self.id),
        }
    }

    #[must_use]
    pub fn with_token(&self, cancel: &CancelToken) -> Self {
        Self {
            input: self.input.with_token(cancel),
            output: self.output.with_token(cancel),
            working_folder: self.working_folder.with_token(cancel),
            cancel: cancel.clone(),
            ..self.clone()
        }
    }

    /// Whether an attempt has left an index, for any version of the model and the input.
    pub fn has_begun(&self) -> Result<bool> {
        let files = self.working_folder.list_deeply()?;
        Ok(files.iter().any(|file| file.name.ends_with("/index")))
    }

    /// The input, if it is still the one that was pinned.
    pub fn pinned_input(&self, pinned: &Pinned) -> Result<Stat> {
        match self.input.stat() {
            Ok(stat) if input_version(&stat) == pinned.input_version => Ok(stat),
            Err(error) if error.fault != Fault::NotFound => Err(error.into()),
            _ => Err(BatchError::InputChanged(self.input.to_string())),
        }
    }

    pub fn find_input(&self) -> Result<Stat> {
        (self.input.try_stat()?).ok_or_else(|| BatchError::InputNotFound(self.input.to_string()))
    }

    pub(crate) fn lines(&self, input: &Stat) -> Result<Lines> {
        Lines::new(self.input.read(input)).map_err(|error| self.input_error(error))
    }

    pub(crate) fn input_error(&self, error: io::Error) -> BatchError {
        match (error.downcast()).map_err(|error| self.input.io_error(Access::Read, error)) {
            Ok(refusal) => BatchError::InvalidInput(self.input.to_string(), refusal),
            Err(error) if error.fault == Fault::Changed => BatchError::InputChanged(error.place),
            Err(error) => error.into(),
        }
    }

    pub fn recipient(
        &self,
        position: u64,
        line_number: Option<u64>,
        custom_id: Option<String>,
    ) -> Recipient {
        Recipient {
            batch: Arc::clone(&self.id),
            position,
            line_number,
            custom_id,
        }
    }
}
