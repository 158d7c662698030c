//! What a person sees on standard error: bars on a terminal, and a closing summary anywhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use warmset_batch::{Published, Tally};
use warmset_storage::Location;

use crate::batch::Progress;

/// A bar for the requests.
pub struct RequestBar {
    bar: ProgressBar,
    started: Instant,
    skipped: u64,
}

impl RequestBar {
    pub fn start(requests: u64) -> Self {
        let template = "{elapsed_precise} {wide_bar} {pos}/{len} requests, {eta} left";
        let bar = bar(Some(requests), template);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self {
            bar,
            started: Instant::now(),
            skipped: 0,
        }
    }

    pub fn show(&mut self, finished: u64, skipped: u64) {
        self.bar.set_position(finished);
        // An earlier run's lines go by too fast to say anything of the rest.
        if std::mem::replace(&mut self.skipped, skipped) != skipped {
            self.bar.reset_eta();
        }
    }

    pub fn abandon(&self, progress: Progress, working_folder: &Location) {
        self.bar.finish_and_clear();
        if progress.tally != Tally::default() {
            let folder = working_folder.to_string().replace(char::is_control, " ");
            tracing::info!("the answers so far are kept in {folder}; the same command resumes");
        }
    }

    pub fn finish(self, published: &Published, skipped: u64) {
        let Tally {
            completed,
            failed,
            prompt_tokens,
            completion_tokens,
        } = published.tally;
        self.bar.finish_and_clear();
        if skipped > 0 {
            tracing::info!("an earlier run had done {skipped} of the requests");
        }
        tracing::info!(
            "{completed} answered and {failed} failed in {:.1} s, with {prompt_tokens} prompt \
             tokens and {completion_tokens} completion tokens",
            self.started.elapsed().as_secs_f64(),
        );
        // With no answer at all, the command's own error names it.
        if let Some(failure) = published.first_error.as_ref().filter(|_| completed > 0) {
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
