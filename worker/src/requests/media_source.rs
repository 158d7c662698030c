//! Puts the files that requests name into them, a few requests ahead of the back end.
//!
//! The reader of the input may be hundreds of lines ahead, which is too many to hold with their files.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;

use warmset_batch::BatchError;

use super::run::{Item, Source};
use crate::backend::{JobFiles, Preprocessor};
use crate::task::TaskError;

/// How many requests have their files read at once, or wait with them for the back end.
const REQUESTS_AHEAD: usize = 8;

pub struct MediaSource<S, R> {
    lines: S,
    preprocessor: Arc<Preprocessor<R>>,
    /// Its token must be its own, because dropping the source cancels it.
    files: Arc<JobFiles>,
    /// In the input's order, since a full sink waits for the earliest request.
    ahead: VecDeque<Pending<R>>,
}

enum Pending<R> {
    Ready(Item<R>),
    Reading(Receiver<Result<Item<R>, BatchError>>),
}

impl<S, R: Send + 'static> MediaSource<S, R> {
    pub fn new(lines: S, preprocessor: Arc<Preprocessor<R>>, files: JobFiles) -> Self {
        Self {
            lines,
            preprocessor,
            files: Arc::new(files),
            ahead: VecDeque::new(),
        }
    }

    fn start(&self, item: Item<R>) -> Pending<R> {
        let (recipient, request, embed) = match (item, &self.preprocessor.media) {
            (Item::Request(recipient, Ok(request)), Some(it)) if (it.is_needed)(&request) => {
                (recipient, request, Arc::clone(&it.embed))
            }
            (item, _) => return Pending::Ready(item),
        };
        let (files, request_loop) = (Arc::clone(&self.files), thread::current());
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let item = embed(request, &files).map(|it| Item::Request(recipient, it));
            if sender.send(item).is_ok() {
                request_loop.unpark();
            }
        });
        Pending::Reading(receiver)
    }
}

impl<S: Source<R>, R: Send + 'static> Source<R> for MediaSource<S, R> {
    fn next(&mut self) -> Result<Option<Item<R>>, TaskError> {
        if self.preprocessor.media.is_none() {
            return self.lines.next();
        }
        while self.ahead.len() < REQUESTS_AHEAD
            && !self.lines.is_exhausted()
            && let Some(item) = self.lines.next()?
        {
            let pending = self.start(item);
            self.ahead.push_back(pending);
        }
        match self.ahead.pop_front() {
            None => Ok(None),
            Some(Pending::Ready(item)) => Ok(Some(item)),
            Some(Pending::Reading(receiver)) => match receiver.try_recv() {
                Ok(item) => Ok(Some(item?)),
                Err(TryRecvError::Empty) => {
                    self.ahead.push_front(Pending::Reading(receiver));
                    Ok(None)
                }
                Err(TryRecvError::Disconnected) => panic!("a thread that read files has panicked"),
            },
        }
    }

    fn is_exhausted(&self) -> bool {
        self.ahead.is_empty() && self.lines.is_exhausted()
    }
}

impl<S, R> Drop for MediaSource<S, R> {
    fn drop(&mut self) {
        self.files.cancel.cancel();
    }
}
