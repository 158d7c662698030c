//! The last step: join the chunks, publish them as one file, and remove them.

use std::io::{self, BufRead, Read, Write};

use warmset_core::{IfExists, Pinned, Reason};
use warmset_storage::{Access, Fault, Location, StorageError};

use super::chunk::is_line_of;
use super::committed::Committed;
use super::error::{BatchError, Result};
use super::input::MAX_LINE_BYTES;
use super::outcome::Outcome;
use super::unanswered::Unanswered;
use super::{Job, Tally};

/// How a job of the cluster ends.
pub struct Ending<'a> {
    pub if_exists: IfExists,
    /// Takes the output of a job that fails.
    pub partial_output: &'a Location,
    pub max_failed_percent: u32,
    /// Why the job stopped short, if it did.
    pub stopped: Option<&'a Reason>,
}

/// What a published file holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Published {
    pub tally: Tally,
    pub first_error: Option<String>,
    pub is_partial: bool,
}

impl Published {
    fn count(&mut self, outcome: Outcome) {
        self.tally += outcome.tally;
        self.first_error = self.first_error.take().or(outcome.error);
    }
}

impl Job {
    /// Publishes under the output's name or the partial one, unless another attempt has, and then
    /// removes the working folder.
    pub fn finalize(&self, pinned: &Pinned, ending: &Ending) -> Result<Published> {
        let published = match self.find_published(ending)? {
            Some(published) => published,
            // An attempt that runs at the same time takes the name, and then the chunks.
            None => match self.publish_as_it_ends(pinned, ending) {
                Err(error @ (BatchError::OutputExists(_) | BatchError::Gap { .. })) => {
                    self.find_published(ending)?.ok_or(error)?
                }
                published => published?,
            },
        };
        match self.clean_up(pinned) {
            Err(error) if matches!(error.fault, Fault::Unavailable(_) | Fault::Cancelled) => {
                return Err(error.into());
            }
            // Trying again would not help, and the output is whole.
            Err(error) => tracing::warn!("{error}"),
            Ok(()) => {}
        }
        Ok(published)
    }

    /// Publishes over any older output, however many lines are errors. If all of them are, they go
    /// to `errors` and the output is left as it is.
    pub fn publish(&self, pinned: &Pinned, errors: &Location) -> Result<Published> {
        let passes = |tally: Tally| tally.failed < pinned.requests;
        match self.join(pinned, &self.output, IfExists::Replace, None, passes)? {
            Some(published) => Ok(published),
            None => self.publish_aside(pinned, errors, IfExists::Replace, None),
        }
    }

    pub fn clean_up(&self, pinned: &Pinned) -> Result<(), StorageError> {
        self.folder(pinned).index().remove()?;
        self.working_folder.remove_folder()
    }

    fn publish_as_it_ends(&self, pinned: &Pinned, ending: &Ending) -> Result<Published> {
        if ending.stopped.is_none() {
            self.pinned_input(pinned)?;
            // The write itself would refuse too, but only at its end, and not on every server.
            if ending.if_exists == IfExists::Fail && self.output.try_stat()?.is_some() {
                return Err(BatchError::OutputExists(self.output.to_string()));
            }
            // Most jobs pass, so the chunks are counted and written in one reading.
            let passes = |tally: Tally| {
                let requests = tally.requests(pinned.requests);
                // Error lines alone never take the place of a good file.
                requests.failed < requests.total
                    && !requests.has_too_many_failed(ending.max_failed_percent)
            };
            if let Some(whole) = self.join(pinned, &self.output, ending.if_exists, None, passes)? {
                return Ok(whole);
            }
        }
        self.publish_aside(
            pinned,
            ending.partial_output,
            IfExists::Fail,
            ending.stopped,
        )
    }

    fn publish_aside(
        &self,
        pinned: &Pinned,
        file: &Location,
        if_exists: IfExists,
        stopped: Option<&Reason>,
    ) -> Result<Published> {
        let published = self.join(pinned, file, if_exists, stopped, |_| true)?;
        Ok(Published {
            is_partial: true,
            ..published.expect("any tally will do")
        })
    }

    /// Writes one line for each request to `file`, or gives up as soon as the tally does not pass.
    /// A request with no line is a gap, unless the job has `stopped`.
    fn join(
        &self,
        pinned: &Pinned,
        file: &Location,
        if_exists: IfExists,
        stopped: Option<&Reason>,
        passes: impl Fn(Tally) -> bool,
    ) -> Result<Option<Published>> {
        let mut committed = Committed::new(self.folder(pinned), pinned.requests);
        let mut unanswered = stopped
            .map(|why| Unanswered::new(self, pinned, why))
            .transpose()?;
        // The draft of an attempt that was killed could leave no space for this one's.
        let staging = self.working_folder.join("publishing");
        staging.remove_folder()?;
        let mut writer = file.write(&staging, if_exists)?;
        let mut published = Published::default();
        for position in 0..pinned.requests {
            self.cancel.check()?;
            let outcome = match (committed.take(position)?, &mut unanswered) {
                (Some(outcome), _) => outcome,
                (None, Some(unanswered)) => unanswered.outcome(position)?,
                (None, None) => {
                    let folder = self.working_folder.to_string();
                    drop(writer);
                    staging.remove_if_empty();
                    self.working_folder.remove_if_empty();
                    let missing = committed.missing_from(position)?;
                    return Err(BatchError::Gap { folder, missing });
                }
            };
            writeln!(writer, "{}", outcome.line).map_err(|e| file.io_error(Access::Write, e))?;
            published.count(outcome);
            if !passes(published.tally) {
                return Ok(None);
            }
        }
        match writer.finish() {
            Err(error) if error.fault == Fault::Exists => {
                Err(BatchError::OutputExists(error.place))
            }
            finished => {
                staging.remove_if_empty();
                Ok(finished.map(|()| Some(published))?)
            }
        }
    }

    fn find_published(&self, ending: &Ending) -> Result<Option<Published>> {
        for (file, is_partial) in [(&self.output, false), (ending.partial_output, true)] {
            match self
                .read_if_own(file)
                .map_err(|error| file.io_error(Access::Read, error))
            {
                Ok(Some(published)) => {
                    return Ok(Some(Published {
                        is_partial,
                        ..published
                    }));
                }
                // What the job may not read is not its own, and must not keep it from ending.
                Err(error) if !matches!(error.fault, Fault::Invalid(_) | Fault::Denied(_)) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// A file appears only when it is whole, and its first line's id says whose it is. So no record
    /// of the publishing has to outlive the working folder.
    fn read_if_own(&self, file: &Location) -> io::Result<Option<Published>> {
        let Some(stat) = file.try_stat().map_err(io::Error::other)? else {
            return Ok(None);
        };
        let mut head = Vec::new();
        let longest_head = 2 * MAX_LINE_BYTES as u64;
        file.read(&stat)
            .take(longest_head)
            .read_until(b'\n', &mut head)?;
        if !is_line_of(&self.id, 0, &head) {
            return Ok(None);
        }
        let mut published = Published::default();
        for line in file.read(&stat).split(b'\n') {
            match String::from_utf8(line?).ok().and_then(Outcome::parse) {
                Some(outcome) => published.count(outcome),
                None => return Ok(None),
            }
        }
        Ok(Some(published))
    }
}
