//! A file that is fetched once, while any number of requests read the ranges that have arrived.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use tempfile::NamedTempFile;

const BLOCK_BYTES: u64 = 256 << 10;

pub struct Recording {
    file: File,
    progress: Mutex<Progress>,
    changed: Condvar,
}

#[derive(Default)]
struct Progress {
    bytes: u64,
    has_ended: bool,
}

impl Recording {
    /// Copies `source` to `draft` in the background. If it has `size_bytes`, it is kept at `destination`.
    pub fn start(
        mut source: impl Read + Send + 'static,
        mut draft: NamedTempFile,
        size_bytes: u64,
        destination: PathBuf,
    ) -> io::Result<Arc<Self>> {
        let recording = Arc::new(Self {
            file: draft.reopen()?,
            progress: Mutex::default(),
            changed: Condvar::new(),
        });
        let this = Arc::clone(&recording);
        thread::spawn(move || {
            while let Ok(count @ 1..) = io::copy(&mut (&mut source).take(BLOCK_BYTES), &mut draft) {
                this.progress().bytes += count;
                this.changed.notify_all();
            }
            if this.progress().bytes == size_bytes {
                drop(draft.persist(destination));
            }
            this.progress().has_ended = true;
            this.changed.notify_all();
        });
        Ok(recording)
    }

    pub fn has_ended(&self) -> bool {
        self.progress().has_ended
    }

    pub fn read_from(self: &Arc<Self>, position: u64) -> impl Read + use<> {
        Reader(Arc::clone(self), position)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Reader(Arc<Recording>, u64);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(recording, position) = self;
        let is_ahead = |it: &mut Progress| *position >= it.bytes && !it.has_ended;
        drop(recording.changed.wait_while(recording.progress(), is_ahead));
        let count = recording.file.read_at(buffer, *position)?;
        *position += count as u64;
        Ok(count)
    }
}
