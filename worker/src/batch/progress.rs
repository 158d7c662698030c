//! What a person sees on standard error: bars on a terminal, and a closing summary anywhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use warmset_engine::Completion;

/// A bar for one file of a model after another.
pub struct DownloadBar(ProgressBar);

impl DownloadBar {
    pub fn new() -> Self {
        Self(bar(
            None,
            "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}",
        ))
    }

    pub fn show(&self, name: &str, held_bytes: u64, size_bytes: u64) {
        if self.0.length() != Some(size_bytes) {
            self.0.set_length(size_bytes);
            self.0.set_message(name.escape_debug().to_string());
        }
        self.0.set_position(held_bytes);
    }
}

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    answered: u64,
    failed: u64,
    first_failure: Option<String>,
    prompt_tokens: usize,
    completion_tokens: usize,
}

impl Progress {
    /// `total` is unknown for a pipe.
    pub fn start(total: Option<u64>) -> Self {
        let bar = match total {
            Some(_) => bar(
                total,
                "{elapsed_precise} {wide_bar} {pos}/{len} requests, {eta} left",
            ),
            None => bar(total, "{elapsed_precise} {pos} requests"),
        };
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self {
            bar,
            started: Instant::now(),
            answered: 0,
            failed: 0,
            first_failure: None,
            prompt_tokens: 0,
            completion_tokens: 0,
        }
    }

    pub fn count_answer(&mut self, completion: &Completion) {
        self.answered += 1;
        self.prompt_tokens += completion.prompt_tokens;
        self.completion_tokens += completion.tokens.len();
        self.bar.inc(1);
    }

    pub fn count_failure(&mut self, explain: impl FnOnce() -> String) {
        self.failed += 1;
        self.first_failure.get_or_insert_with(explain);
        self.bar.inc(1);
    }

    pub fn finish(self) {
        let Self {
            answered,
            failed,
            prompt_tokens,
            completion_tokens,
            ..
        } = self;
        self.bar.finish_and_clear();
        tracing::info!(
            "{answered} answered and {failed} failed in {:.1} s, with {prompt_tokens} prompt tokens \
             and {completion_tokens} completion tokens",
            self.started.elapsed().as_secs_f64(),
        );
        if let Some(failure) = self.first_failure {
            tracing::warn!(
                "the first failure is on {}",
                failure.replace(char::is_control, " ")
            );
        }
    }
}

fn bar(length: Option<u64>, template: &str) -> ProgressBar {
    ProgressBar::with_draw_target(length, ProgressDrawTarget::stderr())
        .with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
        .with_finish(ProgressFinish::AndClear)
}
