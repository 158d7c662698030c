//! What a server prints: its last lines, and any sign that it ran out of memory.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use warmset_core::Runtime;
use warmset_core::limits::MAX_LOG_LINES;

/// A longer line is read as several.
const MAX_READ_BYTES: u64 = 16 << 10;
/// A process that the server started may keep the pipe open after its death.
const END_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Log {
    seen: Arc<Mutex<Seen>>,
    /// Disconnects once the pipe has closed.
    end: Receiver<()>,
}

#[derive(Default)]
struct Seen {
    lines: VecDeque<String>,
    /// The first line that reports an exception. A server of several processes prints the cause of a
    /// failure first, and then a long traceback from each of its other processes.
    first_error: Option<String>,
    /// The pattern that last matched, and when.
    oom: Option<(String, Instant)>,
}

/// The runtime's first pattern that `text` holds.
pub fn oom_pattern<'a>(runtime: &'a Runtime, text: &str) -> Option<&'a str> {
    let text = text.to_lowercase();
    (runtime.oom_patterns()).find(|pattern| text.contains(&pattern.to_lowercase()))
}

impl Log {
    /// The pipe is always read, or a talkative server would block.
    pub fn follow(pipe: PipeReader, runtime: Runtime) -> Self {
        let (seen, (ending, end)) = (Arc::<Mutex<Seen>>::default(), mpsc::channel());
        let shared = Arc::clone(&seen);
        thread::spawn(move || {
            let (mut pipe, mut bytes) = (BufReader::new(pipe), Vec::new());
            while let Ok(1..) = (pipe.by_ref().take(MAX_READ_BYTES)).read_until(b'\n', &mut bytes) {
                lock(&shared).add(&String::from_utf8_lossy(&bytes), &runtime);
                bytes.clear();
            }
            drop(ending);
        });
        Self { seen, end }
    }

    pub fn oom_since(&self, since: Instant) -> Option<String> {
        let (pattern, at) = lock(&self.seen).oom.clone()?;
        (at >= since).then_some(pattern)
    }

    /// Waits for the last lines of a server that has been stopped.
    pub fn finish(&self) {
        self.end.recv_timeout(END_TIMEOUT).ok();
    }

    /// The oldest of them gives way to the first error, if that came earlier.
    pub fn last_lines(&self) -> Vec<String> {
        let seen = lock(&self.seen);
        let mut lines = Vec::from(seen.lines.clone());
        if let Some(error) = (seen.first_error.as_ref()).filter(|&it| !lines.contains(it)) {
            lines[0].clone_from(error);
        }
        lines
    }
}

impl Seen {
    fn add(&mut self, text: &str, runtime: &Runtime) {
        if let Some(pattern) = oom_pattern(runtime, text) {
            self.oom = Some((pattern.to_owned(), Instant::now()));
        }
        // A progress bar draws itself again after each carriage return.
        let line = text.trim_end().rsplit('\r').next().unwrap_or_default();
        if line.is_empty() {
            return;
        }
        if runtime.show_log == Some(true) {
            tracing::info!("server: {}", warmset_core::message(line));
        }
        if self.first_error.is_none() && reports_exception(line) {
            self.first_error = Some(line.to_owned());
        }
        if self.lines.len() == MAX_LOG_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(line.to_owned());
    }
}

/// Whether it is like the last line of a Python traceback, and not a warning that quotes one.
fn reports_exception(line: &str) -> bool {
    let is_name = |word: &str| word.ends_with("Error:") || word.ends_with("Exception:");
    let mut words = line.split_whitespace();
    words
        .find(|&word| is_name(word) || ["INFO", "WARNING", "except"].contains(&word))
        .is_some_and(is_name)
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use super::super::launch::tests::launch;
    use super::*;

    #[test]
    fn the_cause_of_a_failed_start_outlasts_the_tracebacks_that_follow_it() {
        let (reader, mut writer) = io::pipe().unwrap();
        let log = Log::follow(reader, launch("serve").runtime);
        let cause = "(Worker pid=9) ERROR [executor.py:1] ValueError: unknown quantization";
        let traceback = "  File \"client.py\", line 1\n".repeat(3 * MAX_LOG_LINES);
        writeln!(writer, "WARNING no Triton: ImportError: triton\n{cause}").unwrap();
        writeln!(writer, "{traceback}RuntimeError: see the cause above").unwrap();
        drop(writer);
        log.end.recv().unwrap_err();
        let lines = log.last_lines();
        assert_eq!((lines.len(), lines[0].as_str()), (MAX_LOG_LINES, cause));
        assert_eq!(
            lines[MAX_LOG_LINES - 1],
            "RuntimeError: see the cause above"
        );
    }
}
