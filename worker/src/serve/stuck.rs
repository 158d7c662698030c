//! Ends the process when a cancelled task's requests do not stop.
//!
//! A thread cannot be interrupted inside a library or a driver. Only a new process gets its time and
//! its memory back.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::low_level;
use warmset_core::{Failure, Reason};
use warmset_storage::CancelToken;

use super::LAST_WORD_PATIENCE;
use super::ledger::{Ledger, Task};

/// Longer than two ranges take to save their last answers.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct StuckWork(Arc<Mutex<Vec<Watched>>>);

struct Watched {
    cancel: CancelToken,
    work: Weak<dyn Send + Sync>,
    cancelled_at: Option<Instant>,
}

impl StuckWork {
    /// Every thread that works on the task's requests must hold `work` meanwhile.
    pub fn watch(&self, task: &Task, work: &Arc<dyn Send + Sync>) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|watched| watched.work.strong_count() > 0);
        all.push(Watched {
            cancel: task.cancel.clone(),
            work: Arc::downgrade(work),
            cancelled_at: None,
        });
    }

    pub fn exit_when_found(self, ledger: &'static Ledger) {
        thread::spawn(move || {
            while !self.is_found() {
                thread::sleep(POLL_INTERVAL);
            }
            let message =
                "the requests of a cancelled task did not stop, so the worker is replaced";
            tracing::error!("{message}");
            // This reason costs the other tasks no retry.
            ledger.fail_all(&Failure::new(Reason::WorkerEvicted, message));
            ledger.drain(LAST_WORD_PATIENCE);
            low_level::exit(1);
        });
    }

    fn is_found(&self) -> bool {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (all.iter_mut())
            .filter(|watched| watched.work.strong_count() > 0 && watched.cancel.is_cancelled())
            .any(|watched| {
                watched
                    .cancelled_at
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    > PATIENCE
            })
    }
}
