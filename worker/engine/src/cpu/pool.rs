//! Threads that share out the tasks of one operation.
//!
//! A step is hundreds of operations of some microseconds each, less than a general pool takes to
//! wake a thread. So these threads spin between operations, and sleep only between steps.

use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SPINS_BEFORE_YIELD: u32 = 200;
const IDLE_BEFORE_SLEEP: Duration = Duration::from_millis(1);

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

#[derive(Default)]
struct Shared {
    /// A `Job`, which is alive while any of its tasks is unclaimed or running.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    closing: AtomicBool,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Locked for the length of a job, so that there is one at a time.
    helpers: Mutex<Vec<JoinHandle<()>>>,
    threads: usize,
}

impl Pool {
    /// The caller of [`Self::run`] is one of the `threads`.
    pub(super) fn new(threads: NonZeroUsize) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |_| {
            let shared = Arc::clone(&shared);
            // A thread that cannot start only makes the work slower.
            thread::Builder::new()
                .name("engine".into())
                .spawn(move || shared.serve())
                .ok()
        };
        let helpers: Vec<_> = (1..threads.get()).map_while(spawn).collect();
        Self {
            shared,
            threads: helpers.len() + 1,
            helpers: Mutex::new(helpers),
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each index below `tasks`, and returns when all calls have.
    pub(super) fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if tasks == 1 || self.threads == 1 {
            return (0..tasks).for_each(task);
        }
        let helpers = self.helpers.lock().unwrap_or_else(PoisonError::into_inner);
        let job = Job {
            task,
            tasks,
            finished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
        };
        self.shared
            .job
            .store((&raw const job).cast_mut().cast(), Relaxed);
        self.shared.unclaimed.store(tasks, Release);
        for helper in helpers.iter().take(tasks.saturating_sub(1)) {
            helper.thread().unpark();
        }
        while self.shared.run_one() {}
        while !spin_until(|| job.finished.load(Acquire) == tasks) {
            thread::yield_now();
        }
        assert!(!job.panicked.load(Relaxed), "an engine thread panicked");
    }

    /// Calls `task` on each `chunk`-long piece of `items`, with the piece's index.
    pub(super) fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        chunk: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunks = items.chunks_mut(chunk).enumerate();
        let count = chunks.len();
        let chunks = Mutex::new(chunks);
        self.run(count, &|_| {
            let next = chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Some((index, piece)) = next {
                task(index, piece);
            }
        });
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..SPINS_BEFORE_YIELD).any(|_| {
        std::hint::spin_loop();
        ready()
    })
}

impl Shared {
    fn serve(&self) {
        let mut last_busy = Instant::now();
        while !self.closing.load(Acquire) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                while self.run_one() {}
                last_busy = Instant::now();
            } else if last_busy.elapsed() < IDLE_BEFORE_SLEEP {
                thread::yield_now();
            } else {
                thread::park();
            }
        }
    }

    fn run_one(&self) -> bool {
        let Ok(unclaimed) = self
            .unclaimed
            .fetch_update(AcqRel, Relaxed, |n| n.checked_sub(1))
        else {
            return false;
        };
        // SAFETY: the claim is on the current job, whose `run` waits until it is counted finished.
        // That count is this function's last use of the job.
        let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
        if panic::catch_unwind(AssertUnwindSafe(|| (job.task)(job.tasks - unclaimed))).is_err() {
            job.panicked.store(true, Relaxed);
        }
        job.finished.fetch_add(1, Release);
        true
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for helper in self
            .helpers
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .drain(..)
        {
            helper.thread().unpark();
            // Tasks' panics are caught and raised again in `run`.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> Pool {
        Pool::new(NonZeroUsize::new(4).unwrap())
    }

    #[test]
    fn each_chunk_is_visited_once_in_every_job() {
        let pool = pool();
        for length in 0..500 {
            let mut items = vec![0; length];
            pool.for_each_chunk(&mut items, 7, |index, chunk| {
                for item in chunk {
                    *item += index + 1;
                }
            });
            assert!(
                items
                    .iter()
                    .enumerate()
                    .all(|(at, &item)| item == at / 7 + 1)
            );
        }
    }

    #[test]
    #[should_panic(expected = "an engine thread panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        pool().run(8, &|index| assert_ne!(index, 5));
    }
}
