//! The request loop. It keeps a back end's batch full with the requests of one or more tasks.

use std::thread;
use std::time::{Duration, Instant};

use warmset_core::Report;
use warmset_storage::Cancelled;

use super::answer_stream::StreamWriter;
use super::run::{Run, Sink};
use crate::backend::Backend;
use crate::task::TaskError;

/// The longest wait for storage between two checks for a cancellation or a new task.
const MAX_WAIT: Duration = Duration::from_millis(20);
/// After decoding text for the answer stream, the loop works this many times as long before it
/// decodes again.
const WORK_PER_DECODE: u32 = 100;

/// Each [`Run`] has an owner of type `T`, which holds the report that the run's progress goes in.
pub struct RequestLoop<B: Backend, T> {
    pub backend: B,
    /// Oldest first.
    entries: Vec<Entry<B::Request, T>>,
    /// The last turn had nothing to do, so the next one waits for a source or a sink.
    is_blocked: bool,
    next_decode: Instant,
}

struct Entry<R, T> {
    owner: T,
    run: Run<R>,
    /// A run starts when all earlier ones have submitted their last request.
    has_started: bool,
    error: Option<TaskError>,
}

pub struct Turn<T> {
    pub has_stepped: bool,
    pub ended: Vec<Ended<T>>,
}

/// A run that has left the loop.
pub struct Ended<T> {
    pub owner: T,
    pub outcome: Result<(), TaskError>,
    sink: Box<dyn Sink>,
}

impl<T: AsMut<Report>> Ended<T> {
    /// Waits until the sink has saved its last answers. Any thread may call it.
    pub fn close(mut self) -> (T, Result<(), TaskError>) {
        self.sink.close(self.owner.as_mut());
        (self.owner, self.outcome)
    }
}

impl<B: Backend, T: AsMut<Report>> RequestLoop<B, T> {
    pub fn new(backend: B) -> Self {
        Self {
            backend,
            entries: Vec::new(),
            is_blocked: false,
            next_decode: Instant::now(),
        }
    }

    pub fn add(&mut self, owner: T, run: Run<B::Request>) {
        self.is_blocked = false;
        self.entries.push(Entry {
            owner,
            run,
            has_started: false,
            error: None,
        });
    }

    pub fn oldest(&mut self) -> Option<&mut T> {
        self.entries.first_mut().map(|entry| &mut entry.owner)
    }

    pub fn started(&mut self) -> impl Iterator<Item = &mut T> {
        let started = self.entries.iter_mut().filter(|entry| entry.has_started);
        started.map(|entry| &mut entry.owner)
    }

    /// How many of the present runs' requests have an outcome, whether or not it is saved yet.
    pub fn finished_requests(&self) -> u64 {
        let finished = |run: &Run<_>| run.taken - run.in_flight.len() as u64;
        self.entries.iter().map(|entry| finished(&entry.run)).sum()
    }

    /// One iteration of the loop. The caller repeats it until every run has ended, and may add runs
    /// and publish reports in between.
    pub fn turn(&mut self) -> Turn<T> {
        if self.is_blocked {
            thread::park_timeout(MAX_WAIT);
        }
        // 1. Fill the back end's batch from the sources.
        let has_submitted = self.submit();
        // 2. Run one step, and give the outcomes to the sinks.
        let has_stepped = self.step();
        // 3. Show new text to the readers of the answer stream.
        self.stream_text();
        // 4. Remove the runs that are complete, cancelled or failed.
        let ended = self.remove_ended();
        self.is_blocked = !has_submitted && !has_stepped && ended.is_empty();
        Turn { has_stepped, ended }
    }

    fn submit(&mut self) -> bool {
        let mut has_submitted = false;
        for entry in &mut self.entries {
            entry.has_started = true;
            match entry.run.submit(&mut self.backend) {
                Ok(has_any) => has_submitted |= has_any,
                Err(error) => entry.error = Some(error),
            }
            if !entry.run.source.is_exhausted() {
                break;
            }
        }
        has_submitted
    }

    fn step(&mut self) -> bool {
        let in_flight: usize = self.entries.iter().map(|it| it.run.in_flight.len()).sum();
        // A step may take seconds, and a task that must stop does not wait for another one.
        if in_flight == 0 || self.entries.iter().any(|it| it.run.cancel.is_cancelled()) {
            return false;
        }
        let Entry { owner, run, .. } = &mut self.entries[0];
        run.cancel.pulse();
        let outcomes = match self.backend.step(&run.cancel, owner.as_mut()) {
            Ok(outcomes) => outcomes,
            // The back end has dropped every request. That is one failure, and the oldest run has it.
            Err(error) => {
                let mut error = Some(error);
                for entry in &mut self.entries {
                    entry.error = error.take().or(Some(TaskError::Dropped));
                }
                return false;
            }
        };
        for (id, outcome) in outcomes {
            let mut runs = self.entries.iter_mut().map(|entry| &mut entry.run);
            let found = runs.find_map(|run| Some((run.in_flight.remove(&id)?, &mut run.sink)));
            if let Some((recipient, sink)) = found {
                sink.write(recipient, outcome);
            }
        }
        for batch in self.started().filter_map(|it| it.as_mut().batch.as_mut()) {
            batch.concurrency = batch.concurrency.max(in_flight as u64);
        }
        true
    }

    /// Decoding takes time, so it is done only for a waiting reader, and for a hundredth of the time.
    fn stream_text(&mut self) {
        let (started, runs) = (Instant::now(), self.entries.iter().map(|it| &it.run));
        let mut streams = runs.clone().filter_map(|run| run.sink.stream());
        if started < self.next_decode || !streams.any(StreamWriter::has_waiting_reader) {
            return;
        }
        self.backend.new_text(|id, text| {
            let mut runs = runs.clone();
            let found = runs.find_map(|run| run.in_flight.get(&id).zip(run.sink.stream()));
            if let Some((recipient, stream)) = found {
                stream.push(recipient.position, text);
            }
        });
        self.next_decode = started + started.elapsed() * WORK_PER_DECODE;
    }

    /// Dropped runs come first, so that they are queued again even if the failure ends the worker.
    fn remove_ended(&mut self) -> Vec<Ended<T>> {
        let mut ended = Vec::new();
        for mut entry in std::mem::take(&mut self.entries) {
            let Some(outcome) = entry.outcome() else {
                self.entries.push(entry);
                continue;
            };
            (self.backend).abort(|id| entry.run.in_flight.contains_key(&id));
            ended.push(Ended {
                owner: entry.owner,
                outcome,
                sink: entry.run.sink,
            });
        }
        ended.sort_by_key(|it| !matches!(it.outcome, Err(TaskError::Dropped)));
        ended
    }
}

impl<R, T: AsMut<Report>> Entry<R, T> {
    /// `None` while the run goes on.
    fn outcome(&mut self) -> Option<Result<(), TaskError>> {
        let error = self.error.take();
        match error.map_or_else(|| self.run.sink.poll(self.owner.as_mut()), Err) {
            Ok(true) => Some(Ok(())),
            // A lost CUDA context must end the worker even if the task was cancelled meanwhile.
            Err(error @ TaskError::Device(_)) => Some(Err(error)),
            _ if self.run.cancel.is_cancelled() => Some(Err(Cancelled.into())),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        }
    }
}

#[cfg(test)]
mod tests;
