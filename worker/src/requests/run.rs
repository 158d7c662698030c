//! One task's requests, on their way from a source to a sink.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use warmset_batch::Tally;
use warmset_core::Report;
use warmset_openai::{Recipient, Rejection};
use warmset_storage::CancelToken;

use super::answer_stream::StreamWriter;
use crate::backend::{Backend, Outcome};
use crate::task::TaskError;

/// Requests that are skipped or rejected never fill the back end, so submitting also stops here.
const MAX_ITEMS_PER_TURN: usize = 4096;
/// One line may take seconds to read, and a task can be stopped only between turns.
pub const MAX_TURN_TIME: Duration = Duration::from_millis(100);

/// Ids are never used twice, so a late reply cannot be taken for another request's.
static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// Supplies requests. It never blocks on I/O.
pub trait Source<R> {
    /// Returns `None` if the next item is not ready yet. The source unparks the thread that made it
    /// when the item is ready.
    fn next(&mut self) -> Result<Option<Item<R>>, TaskError>;

    fn is_exhausted(&self) -> bool;
}

pub enum Item<R> {
    Request(Recipient, Result<R, Rejection>),
    /// The request at this position was answered by an earlier attempt.
    Answered(u64, Tally),
}

/// Takes outcomes in any order. Only [`Self::close`] may block on I/O.
pub trait Sink: Send {
    fn write(&mut self, recipient: Recipient, outcome: Outcome);

    /// Counts a request that an earlier attempt has answered.
    fn skip(&mut self, _position: u64, _tally: Tally) {}

    /// While it is full, no more requests are submitted.
    fn is_full(&self) -> bool {
        false
    }

    /// Where to show answers while they are generated.
    fn stream(&self) -> Option<&StreamWriter> {
        None
    }

    /// Puts its progress in `report`, and returns whether every outcome is saved.
    fn poll(&mut self, report: &mut Report) -> Result<bool, TaskError>;

    /// Saves what it has been given, and puts the final counts in `report`.
    fn close(self: Box<Self>, report: &mut Report);
}

pub struct Run<R> {
    pub(super) source: Box<dyn Source<R>>,
    pub(super) sink: Box<dyn Sink>,
    pub(super) cancel: CancelToken,
    /// The requests that the back end has, by their ids.
    pub(super) in_flight: HashMap<u64, Recipient>,
    /// How many items have been taken from the source.
    pub(super) taken: u64,
}

impl<R> Run<R> {
    pub fn new(
        source: impl Source<R> + 'static,
        sink: impl Sink + 'static,
        cancel: &CancelToken,
    ) -> Self {
        Self {
            source: Box::new(source),
            sink: Box::new(sink),
            cancel: cancel.clone(),
            in_flight: HashMap::new(),
            taken: 0,
        }
    }

    /// Submits as many requests as the back end has capacity for, and returns whether there were any.
    pub(super) fn submit(
        &mut self,
        backend: &mut impl Backend<Request = R>,
    ) -> Result<bool, TaskError> {
        let (started, taken_before) = (Instant::now(), self.taken);
        for _ in 0..MAX_ITEMS_PER_TURN {
            if self.source.is_exhausted() || !backend.has_capacity() || self.sink.is_full() {
                break;
            }
            match self.source.next()? {
                None => break,
                Some(Item::Answered(position, tally)) => self.sink.skip(position, tally),
                Some(Item::Request(recipient, request)) => {
                    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
                    match request.and_then(|request| backend.submit(id, request)) {
                        Ok(()) => drop(self.in_flight.insert(id, recipient)),
                        Err(rejection) => self.sink.write(recipient, Err(rejection)),
                    }
                }
            }
            self.taken += 1;
            if started.elapsed() >= MAX_TURN_TIME {
                break;
            }
        }
        Ok(self.taken > taken_before)
    }
}
