//! Lets blocking code wait for the network, and stop waiting.

use std::num::NonZero;
use std::pin::pin;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::{self, Runtime};
use tokio::time;

use crate::cancel::Cancelled;

/// One thread decrypts about a gigabyte a second, and a download may be offered more.
const MAX_THREADS: usize = 4;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    runtime::Builder::new_multi_thread()
        .worker_threads(threads.min(MAX_THREADS))
        .thread_name("network")
        .enable_all()
        .build()
        .expect("a thread can be started")
});

/// Runs `work` for as long as `check` allows. Returns `None` if it takes longer than `limit`.
pub fn wait<T>(
    limit: Duration,
    check: impl Fn() -> Result<(), Cancelled>,
    work: impl Future<Output = T>,
) -> Result<Option<T>, Cancelled> {
    RUNTIME.block_on(async {
        let (mut work, started) = (pin!(work), Instant::now());
        while started.elapsed() < limit {
            check()?;
            if let Ok(outcome) = time::timeout(CHECK_INTERVAL, &mut work).await {
                return Ok(Some(outcome));
            }
        }
        Ok(None)
    })
}
