//! Removes the working folder of a job that has been deleted.

use std::thread;

use warmset_core::Batch;
use warmset_storage::{Storage, StorageError};

use super::ledger::Ledger;

/// It has a thread of its own, so that slow storage holds up no other job.
pub fn start(batch: Box<Batch>, ledger: &'static Ledger) {
    let unfinished = ledger.hold_exit();
    thread::spawn(move || {
        match remove(&batch, ledger) {
            Ok(()) => tracing::info!(job = batch.job_uid, "removed a deleted job's answers"),
            Err(error) => tracing::warn!("a deleted job's answers are left behind: {error}"),
        }
        drop(unfinished);
    });
}

fn remove(batch: &Batch, ledger: &Ledger) -> Result<(), StorageError> {
    let folder = Storage::from_env().locate(&batch.working_folder(), &ledger.new_token())?;
    // Ranges that are stopping may add chunks during the first pass. Once that has taken the index,
    // they remove their own.
    let first = folder.remove_folder();
    folder.remove_folder().or(first)
}
