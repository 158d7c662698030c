//! The progress bars that a terminal shows on standard error.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

pub fn download_bar() -> ProgressBar {
    let template = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}";
    bar(None, template)
}

pub fn request_bar(requests: u64) -> ProgressBar {
    let template = "{elapsed_precise} {wide_bar} {pos}/{len} requests, {eta} left";
    let bar = bar(Some(requests), template);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    bar
}

fn bar(length: Option<u64>, template: &str) -> ProgressBar {
    ProgressBar::with_draw_target(length, ProgressDrawTarget::stderr())
        .with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
        .with_finish(ProgressFinish::AndClear)
}
