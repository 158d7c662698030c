//! The second step: answer a range of requests.
//!
//! ```text
//! index, input, chunks ─▶ feeder ─▶ Run ◀─▶ engine
//!                     (own thread)   └─▶ committer ─▶ chunks
//!                                       (own thread)
//! ```
//!
//! The engine's thread never waits for storage, and the committer puts answers into words and JSON.
//! For a GPU the feeder also parses and tokenises. On the CPU that is done between steps, when it is
//! due: the engine has a thread on every core, and all of them would wait for the one it displaced.
//!
//! A [`Run`] does not step the engine, so that its caller can keep the requests of two ranges in one
//! batch. A runtime's server takes the engine's place as another [`Answerer`].

mod answerer;
mod committer;
mod feeder;
mod reader;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use warmset_batch::{BatchError, Job, Tally};
use warmset_core::{Failure, Parameters, Pinned, Range, Workload};
use warmset_openai::{ModelName, Recipient, Rejection};

use self::committer::Committer;
use self::feeder::{Feeder, Item};
use self::reader::{Reader, Ticket};

pub use self::answerer::{Answerer, Outcome, Translator, Unwritten};
pub use self::committer::Progress;

/// Lines that are skipped or refused never fill the engine, so a turn of feeding also ends here.
const MAX_ITEMS_IN_A_TURN: usize = 4096;
/// One line may take seconds to read, and a range can be stopped only between turns.
const MAX_TURN_TIME: Duration = Duration::from_millis(100);

/// The first of so many ids that no other request has. Those of several ranges may run together.
pub fn reserve_ids(count: u64) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(count, Ordering::Relaxed)
}

/// How a range's requests are answered.
pub struct Terms {
    pub workload: Workload,
    pub model: ModelName,
    pub parameters: Parameters,
    /// The date that chat templates print.
    pub date: SystemTime,
    /// How long the engine may work on each.
    pub time_limit: Option<Duration>,
    /// The error that each gets in place of an answer, since it crashes workers.
    pub rejection: Option<Failure>,
}

pub struct Run<A: Answerer> {
    model: Arc<ModelName>,
    time_limit: Option<Duration>,
    reader: Arc<Reader<A::Request>>,
    unfed: Range,
    /// By the engine's id.
    running: HashMap<u64, (Recipient, A::Shape)>,
    feeder: Feeder<A::Request>,
    committer: Committer,
}

impl<A: Answerer> Run<A> {
    /// Call it on the engine's thread.
    pub fn start(job: &Job, pinned: &Pinned, range: Range, terms: Terms, engine: &A) -> Self {
        let reader = Arc::new(Reader {
            job_id: Arc::clone(&job.id),
            translate: engine.translator(&terms),
            rejection: terms.rejection,
        });
        let reads_ahead = engine.has_cores_to_spare().then(|| Arc::clone(&reader));
        Self {
            model: Arc::new(terms.model),
            time_limit: terms.time_limit,
            reader,
            unfed: range,
            running: HashMap::new(),
            feeder: Feeder::start(job, pinned, range, reads_ahead),
            committer: Committer::start(job, pinned, range),
        }
    }

    /// A value that is shared for as long as any thread works on the range's requests.
    pub fn in_use(&self) -> Arc<dyn Send + Sync> {
        self.reader.clone()
    }

    /// Gives the engine what it has room for, of the requests that have been read.
    pub fn feed(&mut self, engine: &mut A) -> Result<(), BatchError> {
        let started = Instant::now();
        for _ in 0..MAX_ITEMS_IN_A_TURN {
            if self.is_fed() || !engine.has_room() || self.committer.is_full() {
                return Ok(());
            }
            let position = self.unfed.first;
            match self.feeder.next()? {
                None => return Ok(()),
                Some(Item::Committed(tally)) => self.committer.skip(position, tally),
                Some(Item::Read(ticket)) => self.admit(engine, *ticket),
                Some(Item::Unread(line)) => self.admit(engine, self.reader.read(position, &line)),
            }
            self.unfed.first += 1;
            if started.elapsed() >= MAX_TURN_TIME {
                break;
            }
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

    /// Takes those of `finished` that are this range's.
    pub fn collect(&mut self, finished: &mut Vec<A::Ended>) {
        for request in std::mem::take(finished) {
            let Some((recipient, shape)) = self.running.remove(&A::id_of(&request)) else {
                finished.push(request);
                continue;
            };
            match A::outcome(request, shape, &recipient) {
                Outcome::Answered(answer) => self.answer(recipient, answer),
                Outcome::Rejected(rejection) => self.reject(&recipient, &rejection),
                Outcome::TimedOut => {
                    let limit = self.time_limit.unwrap_or_default();
                    self.reject(&recipient, &Rejection::timed_out(limit));
                }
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

    fn admit(&mut self, engine: &mut A, Ticket { recipient, request }: Ticket<A::Request>) {
        let id = reserve_ids(1);
        match request.and_then(|request| engine.begin(id, request, self.time_limit)) {
            Ok(shape) => drop(self.running.insert(id, (recipient, shape))),
            Err(rejection) => self.reject(&recipient, &rejection),
        }
    }

    fn answer(&mut self, recipient: Recipient, answer: Unwritten) {
        let (position, model) = (recipient.position, Arc::clone(&self.model));
        let file_bytes: usize = answer.files.iter().map(|file| file.bytes.len()).sum();
        let (tally, bytes) = (answer.tally, answer.expected_bytes + file_bytes);
        (self.committer).add_unwritten(position, tally, bytes, move |job| {
            let urls = job.attach(position, &answer.files)?;
            Ok((answer.write)(&recipient, &model, &urls))
        });
    }

    fn reject(&mut self, recipient: &Recipient, rejection: &Rejection) {
        let line = recipient.reject(rejection);
        self.committer.add(recipient.position, Tally::FAILURE, line);
    }
}
