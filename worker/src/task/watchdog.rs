//! Ends the process when a cancelled task's requests do not stop.
//!
//! A thread cannot be interrupted inside a library or a driver. Only a new process gets its CPU time
//! and its memory back.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::low_level;
use warmset_core::{Failure, Reason};
use warmset_storage::CancelToken;

use super::queue::TaskQueue;

/// Longer than two ranges take to save their last answers.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Watchdog(Sender<Watched>);

struct Watched {
    cancel: CancelToken,
    in_use: Weak<dyn Send + Sync>,
    cancelled_at: Option<Instant>,
}

impl Watchdog {
    pub fn start(queue: &'static TaskQueue) -> Self {
        let (sender, added) = mpsc::channel();
        thread::spawn(move || {
            let mut tasks = Vec::<Watched>::new();
            while !tasks.iter_mut().any(Watched::is_stuck) {
                thread::sleep(POLL_INTERVAL);
                tasks.extend(added.try_iter());
                tasks.retain(|task| task.in_use.strong_count() > 0);
            }
            let message =
                "the requests of a cancelled task did not stop, so the worker is replaced";
            tracing::error!("{message}");
            // This reason costs the other tasks no retry.
            queue.fail_all(&Failure::new(Reason::WorkerEvicted, message));
            queue.drain();
            low_level::exit(1);
        });
        Self(sender)
    }

    /// Every thread that works on the task's requests must hold a clone of `in_use` meanwhile.
    pub fn watch(&self, cancel: &CancelToken, in_use: &Arc<impl Send + Sync + 'static>) {
        drop(self.0.send(Watched {
            cancel: cancel.clone(),
            in_use: Arc::downgrade(in_use) as Weak<_>,
            cancelled_at: None,
        }));
    }
}

impl Watched {
    fn is_stuck(&mut self) -> bool {
        self.cancel.is_cancelled()
            && self.cancelled_at.get_or_insert_with(Instant::now).elapsed() > STOP_TIMEOUT
    }
}
