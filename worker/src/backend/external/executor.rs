//! HTTP requests run on one thread of their own, so the request loop never blocks on a server.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{self, Runtime};
use tokio::task::JoinHandle;

pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub static EXECUTOR: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("client").enable_all();
    runtime.build().expect("a thread can be started")
});

/// Aborting a request closes its connection, which is how a server is told to stop working on it.
pub struct AbortOnDrop(pub JoinHandle<()>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Waits for `future`, and calls `check` at intervals. An error from `check` ends the wait.
pub fn block_on<T, E>(
    future: impl Future<Output = T>,
    mut check: impl FnMut() -> Result<(), E>,
) -> Result<T, E> {
    EXECUTOR.block_on(async {
        tokio::pin!(future);
        loop {
            match tokio::time::timeout(POLL_INTERVAL, &mut future).await {
                Ok(output) => return Ok(output),
                Err(_) => check()?,
            }
        }
    })
}
