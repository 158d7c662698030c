//! The second step: answer a range of requests.
//!
//! ```text
//! index, input, chunks ─▶ feeder ─▶ Run ◀─▶ engine
//!                     (own thread)   └─▶ committer ─▶ chunks
//!                                       (own thread)
//! ```
//!
//! The engine's thread never waits for storage. A [`Run`] does not step the engine either, so that
//! its caller can keep the requests of two ranges in one batch.

mod committer;
mod feeder;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use warmset_core::{Parameters, Pinned, Range};
use warmset_engine::{Completion, Engine, Request, RequestError};

use self::committer::Committer;
pub use self::committer::Progress;
use self::feeder::{Feeder, Item};
use super::index::Indexed;
use super::{BatchError, Job, Tally};
use crate::openai::{ModelName, Recipient, Rejection, Shape, affordable_tokens};

/// Requests of different ranges may be in the engine together.
static NEXT_ENGINE_ID: AtomicU64 = AtomicU64::new(0);

/// Lines that are skipped or refused never fill the engine, so a turn of feeding also ends here.
const MAX_ITEMS_IN_A_TURN: usize = 4096;

pub struct Run {
    job_id: Arc<str>,
    model: ModelName,
    parameters: Parameters,
    unfed: Range,
    /// By the engine's id.
    running: HashMap<u64, (Recipient, Shape)>,
    feeder: Feeder,
    committer: Committer,
}

impl Run {
    /// Call it on the engine's thread.
    pub fn start(
        job: &Job,
        pinned: &Pinned,
        range: Range,
        model: ModelName,
        parameters: Parameters,
    ) -> Self {
        Self {
            job_id: Arc::clone(&job.id),
            model,
            parameters,
            unfed: range,
            running: HashMap::new(),
            feeder: Feeder::start(job, pinned, range),
            committer: Committer::start(job, pinned, range),
        }
    }

    /// Gives the engine what it has room for, of the requests that have been read.
    pub fn feed(&mut self, engine: &mut Engine) -> Result<(), BatchError> {
        for _ in 0..MAX_ITEMS_IN_A_TURN {
            if self.is_fed() || !engine.has_room() || self.committer.is_full() {
                return Ok(());
            }
            let position = self.unfed.first;
            match self.feeder.next()? {
                None => return Ok(()),
                Some(Item::Committed(tally)) => self.committer.skip(position, tally),
                Some(Item::Request(request)) => self.admit(engine, position, &request),
            }
            self.unfed.first += 1;
        }
        thread::current().unpark();
        Ok(())
    }

    /// Whether the engine has been given every request, and could take the next range's.
    pub fn is_fed(&self) -> bool {
        self.unfed.is_empty()
    }

    /// Whether the engine's request `id` is one of this range's.
    pub fn owns(&self, id: u64) -> bool {
        self.running.contains_key(&id)
    }

    /// How many of this range's requests the engine has.
    pub fn in_engine(&self) -> usize {
        self.running.len()
    }

    /// Takes the completions that are this range's.
    pub fn collect(&mut self, completions: &[Completion]) {
        for completion in completions {
            if let Some((recipient, shape)) = self.running.remove(&completion.id) {
                let (read, written) = (completion.prompt_tokens, completion.completion_tokens());
                let tally = Tally::answer(read as u64, written as u64);
                let line = recipient.answer(shape, &self.model, completion);
                self.committer.add(recipient.position, tally, line);
            }
        }
    }

    /// How many requests have their line, committed or not.
    pub fn finished(&self) -> u64 {
        self.committer.lines_given()
    }

    pub fn progress(&self) -> Progress {
        self.committer.progress()
    }

    /// Whether the whole range is committed. After an error, nothing more will be.
    pub fn is_committed(&mut self) -> Result<bool, BatchError> {
        self.committer.is_done()
    }

    /// For when the engine is idle: waits briefly for storage to give any range something to do.
    pub fn wait() {
        thread::park_timeout(Duration::from_millis(20));
    }

    /// Commits what is finished, if that can be done within `patience`. The caller drops from the
    /// engine what is not.
    pub fn stop(self, patience: Duration) -> Progress {
        self.committer.stop(patience)
    }

    fn admit(&mut self, engine: &mut Engine, position: u64, request: &Indexed) {
        let id = NEXT_ENGINE_ID.fetch_add(1, Ordering::Relaxed);
        let recipient = |custom_id| Recipient {
            batch: Arc::clone(&self.job_id),
            position,
            line_number: Some(request.line.number),
            custom_id,
        };
        match self.submit(engine, id, request) {
            Ok((custom_id, shape)) => {
                self.running.insert(id, (recipient(Some(custom_id)), shape));
            }
            Err(rejection) => {
                let line = recipient(request.line.custom_id()).reject(&rejection);
                self.committer.add(position, Tally::FAILURE, line);
            }
        }
    }

    /// Returns the request's `custom_id`, and the form of its reply.
    fn submit(
        &self,
        engine: &mut Engine,
        id: u64,
        request: &Indexed,
    ) -> Result<(String, Shape), Rejection> {
        let envelope = request.line.open()?;
        let custom_id = envelope.custom_id()?.to_owned();
        if let Some(first) = request.first_use {
            let message = format!("line {first} has the same 'custom_id'; give each line its own");
            return Err(Rejection::line("duplicate_custom_id", message));
        }
        let (request, shape) = envelope.into_request(&self.parameters)?;
        submit_within_limits(engine, id, request)?;
        Ok((custom_id, shape))
    }
}

/// An answer with no token limit ends at the context's end, or where its log-probabilities must.
fn submit_within_limits(
    engine: &mut Engine,
    id: u64,
    request: Request,
) -> Result<(), RequestError> {
    if let (None, max_tokens @ Some(_)) = (request.max_tokens, affordable_tokens(&request)) {
        match engine.submit(
            id,
            Request {
                max_tokens,
                ..request.clone()
            },
        ) {
            Err(RequestError::PromptTooLong { .. }) => {}
            submitted => return submitted,
        }
    }
    engine.submit(id, request)
}
