//! Shares a terminal between answers on stdout, and progress and notes on stderr.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use warmset_crds::InferenceJob;

use super::screen::Output;
use crate::job_state::JobState;
use crate::terminal;

const TEMPLATE: &str = "{spinner} {elapsed:>3} [{bar:20}] {pos}/{len} {wide_msg}";
const TICK: Duration = Duration::from_millis(100);

pub struct Console {
    /// When the bar is hidden or finished, each new reason is printed on its own line instead.
    bar: ProgressBar,
    is_quiet: bool,
    last_reason: String,
    /// Text has been printed, which shows well enough that the job is generating.
    has_answered: bool,
    /// The terminal's cursor is in the middle of an answer's line.
    is_mid_line: bool,
}

impl Console {
    pub fn new(shows_progress: bool) -> Self {
        let bar = if shows_progress {
            ProgressBar::new(0)
        } else {
            ProgressBar::hidden()
        };
        if let Ok(style) = ProgressStyle::with_template(TEMPLATE) {
            bar.set_style(style.progress_chars("=> "));
        }
        Self {
            bar,
            is_quiet: !shows_progress,
            last_reason: String::new(),
            has_answered: false,
            is_mid_line: false,
        }
    }

    /// Takes the bar off the terminal, from any thread.
    pub fn eraser(&self) -> impl FnOnce() + Send + use<> {
        let bar = self.bar.clone();
        move || bar.finish_and_clear()
    }

    pub fn progress(&mut self, job: &InferenceJob) {
        let state = JobState::of(job);
        let (reason, message, requests) = (state.reason, state.message, state.requests);
        let status = job.status.as_ref();
        let is_new = self.last_reason != reason;
        if !self.bar.is_hidden() && !self.bar.is_finished() {
            let rate = status.and_then(|it| it.progress.as_ref()?.requests_per_second);
            let rate = rate.map(|it| format!("{it:.1}/s ")).unwrap_or_default();
            let failed = (requests.failed > 0).then(|| format!("{} failed, ", requests.failed));
            let failed = failed.unwrap_or_default();
            // A bar of no length is drawn as full.
            let prompts = job.spec.input.prompts.len().max(1);
            self.bar.set_length(requests.total.max(prompts as u64));
            self.bar.set_position(requests.done());
            let text = format!("{failed}{rate}{reason}: {message}");
            self.bar.set_message(terminal::line(&text));
            if self.last_reason.is_empty() {
                self.bar.enable_steady_tick(TICK);
            }
        } else if is_new && !self.is_quiet && !(self.has_answered && reason == "Generating") {
            self.note(&format!("{}: {reason}: {message}", state.job));
        }
        reason.clone_into(&mut self.last_reason);
    }

    pub fn note(&mut self, text: &str) {
        if std::mem::take(&mut self.is_mid_line) && io::stderr().is_terminal() {
            terminal::note("");
        }
        self.bar.suspend(|| terminal::note(text));
    }

    /// Removes the bar if it shares a terminal with stdout.
    pub fn before_stdout(&self) {
        if io::stdout().is_terminal() {
            self.clear();
        }
    }

    pub fn clear(&self) {
        if !self.bar.is_finished() {
            self.bar.finish_and_clear();
        }
    }

    pub fn show(&mut self, outputs: Vec<Output>) -> io::Result<()> {
        for output in outputs {
            match output {
                Output::Note(note) => self.note(&format!("note: {note}")),
                Output::Text(text) if text.is_empty() => {}
                Output::Text(text) => {
                    self.before_stdout();
                    self.has_answered = true;
                    self.is_mid_line = io::stdout().is_terminal() && !text.ends_with('\n');
                    terminal::print(&text)?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.clear();
        if self.is_mid_line {
            terminal::note("");
        }
    }
}
