//! Requests wait on one thread of their own, so that the worker's never blocks on a server.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{self, Runtime};
use tokio::task::JoinHandle;
use warmset_storage::{CancelToken, Cancelled};

pub const POLL: Duration = Duration::from_millis(20);

pub static TASKS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("client").enable_all();
    runtime.build().expect("a thread can be started")
});

/// Dropping it closes the connection, which is how a server is told to stop.
pub struct Aborting(pub JoinHandle<()>);

impl Drop for Aborting {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// For work that has an end of its own.
pub fn wait_for(
    work: impl Future<Output = bool> + Send + 'static,
    cancel: &CancelToken,
) -> Result<bool, Cancelled> {
    let task = TASKS.spawn(work);
    while !task.is_finished() {
        cancel.sleep(POLL)?;
    }
    Ok(TASKS.block_on(task).unwrap_or(false))
}
