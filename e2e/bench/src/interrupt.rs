//! Turns Ctrl-C into an error.

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

/// On Ctrl-C, `work` is dropped, and with it its processes and folders.
pub async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
        result = Box::pin(work) => return result,
    }
    bail!("interrupted")
}
