//! Reads a range ahead of the engine, and leaves out what is already committed.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::thread::{self, Thread};
use std::time::Instant;
use std::{mem, vec};

use warmset_batch::{BatchError, Committed, Indexed, Job, Requests, Tally};
use warmset_core::{Pinned, Range};
use warmset_storage::CancelToken;

use super::MAX_TURN_TIME;
use super::reader::{Reader, Ticket};

/// A parcel is sent when it has this many items or bytes, or has taken a turn's time.
const PARCEL_ITEMS: usize = 64;
const PARCEL_BYTES: usize = 512 << 10;
const PARCELS_AHEAD: usize = 8;

/// One for each request of the range, in order.
pub enum Item<R> {
    Unread(Indexed),
    Read(Box<Ticket<R>>),
    Committed(Tally),
}

type Parcel<R> = Result<Vec<Item<R>>, BatchError>;

pub struct Feeder<R> {
    parcels: Receiver<Parcel<R>>,
    parcel: vec::IntoIter<Item<R>>,
    cancel: CancelToken,
}

impl<R: Send + 'static> Feeder<R> {
    /// With a `reader`, its thread also parses and tokenises the lines.
    pub fn start(job: &Job, pinned: &Pinned, range: Range, reader: Option<Arc<Reader<R>>>) -> Self {
        let cancel = job.cancel.detached();
        let (job, pinned, engine) = (job.with_token(&cancel), pinned.clone(), thread::current());
        let (sender, parcels) = mpsc::sync_channel(PARCELS_AHEAD);
        thread::spawn(move || {
            if let Err(error) = read(&job, &pinned, range, reader.as_deref(), &sender, &engine) {
                // Nobody listens if the range has been stopped.
                drop(sender.send(Err(error)));
                engine.unpark();
            }
        });
        Self {
            parcels,
            parcel: vec::IntoIter::default(),
            cancel,
        }
    }

    /// `None` if the next item has not been read yet. Do not ask past the range's end or an error.
    pub fn next(&mut self) -> Result<Option<Item<R>>, BatchError> {
        if self.parcel.len() == 0 {
            match self.parcels.try_recv() {
                Ok(parcel) => self.parcel = parcel?.into_iter(),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => panic!("the feeder has panicked"),
            }
        }
        Ok(self.parcel.next())
    }
}

impl<R> Drop for Feeder<R> {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

fn read<R>(
    job: &Job,
    pinned: &Pinned,
    range: Range,
    reader: Option<&Reader<R>>,
    sender: &SyncSender<Parcel<R>>,
    engine: &Thread,
) -> Result<(), BatchError> {
    if range.is_empty() {
        return Ok(());
    }
    let mut requests = Requests::open(job, pinned, range)?;
    let mut committed = Committed::new(job.folder(pinned), range.end);
    let (mut parcel, mut parcel_bytes, mut started) = (Vec::new(), 0, Instant::now());
    for position in range.first..range.end {
        job.cancel.check()?;
        let request = requests.read()?;
        parcel_bytes += request.line.bytes.len();
        parcel.push(match (committed.take(position)?, reader) {
            (Some(outcome), _) => Item::Committed(outcome.tally),
            (None, Some(reader)) => Item::Read(Box::new(reader.read(position, &request))),
            (None, None) => Item::Unread(request),
        });
        let is_last = position + 1 == range.end;
        let is_full = parcel.len() == PARCEL_ITEMS || parcel_bytes >= PARCEL_BYTES;
        if is_last || is_full || started.elapsed() >= MAX_TURN_TIME {
            if sender.send(Ok(mem::take(&mut parcel))).is_err() {
                break;
            }
            (parcel_bytes, started) = (0, Instant::now());
            engine.unpark();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use warmset_openai::Rejection;

    use super::*;
    use crate::batch::fixtures::prepared;

    #[test]
    fn a_slow_line_is_passed_on_at_once_and_no_more_are_read_once_the_range_is_dropped() {
        let lines = ["a", "b", "c"].map(|id| format!("{{\"custom_id\": \"{id}\"}}\n"));
        let (_folder, job, pinned) = prepared(lines.concat().as_bytes());
        // Each line is read only when the test takes its message.
        let (reading, read) = mpsc::sync_channel(0);
        let reader = Reader::<()> {
            job_id: Arc::clone(&job.id),
            rejection: None,
            translate: Box::new(move |_| {
                thread::sleep(MAX_TURN_TIME);
                reading.send(()).unwrap();
                Err(Rejection::line("slow", "it is slow"))
            }),
        };
        let range = Range { first: 0, end: 3 };
        let feeder = Feeder::start(&job, &pinned, range, Some(Arc::new(reader)));
        read.recv().unwrap();
        let parcel = feeder.parcels.recv_timeout(100 * MAX_TURN_TIME);
        assert_eq!(parcel.unwrap().unwrap().len(), 1);
        drop(feeder);
        assert!(read.iter().count() <= 1);
    }
}
