//! How well each side predicts the same tokens, in each format.

use std::fs;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use warmset_bench_report::{Report, Table};

use super::cpu::{Format, Options, Size};
use super::figures::number;
use super::llama_cpp::{self, LlamaCpp};
use crate::process::{Run, cmd};
use crate::{paths, progress};

/// In llama.cpp's source, so that it changes only with the peer.
const TEXT: &str = "docs/build.md";
const WINDOW_TOKENS: usize = 512;
const WINDOWS: usize = 8;
const MOST_DIFFERENCE_PERCENT: f64 = 1.0;

pub(super) fn run(options: &Options, as_json: bool) -> Result<()> {
    let (probe, peer) = (options.binary("warmset-probe")?, LlamaCpp::fetch()?);
    let (tokenize, perplexity) = (
        peer.program("llama-tokenize")?,
        peer.program("llama-perplexity")?,
    );
    let (text, threads) = (peer.source.join(TEXT), options.threads()?.to_string());
    let count = options.count.map_or(WINDOWS, NonZeroUsize::get);
    let folder = paths::work("bench-perplexity");
    paths::empty(&folder)?;
    let (file, window) = (folder.join("windows.json"), WINDOW_TOKENS.to_string());

    let mut table = Table::new("perplexity", &["Warmset", "llama.cpp", "difference, %"]);
    let mut outliers = Vec::new();
    for variant in options.variants(&[Size::Small], Format::value_variants()) {
        let model = peer.model(variant)?;
        let input = |program| {
            let mut command = std::process::Command::new(program);
            command
                .arg("-m")
                .arg(&model.gguf)
                .arg("-f")
                .arg(&text)
                .arg("--no-escape");
            command
        };
        let tokens = input(&tokenize)
            .args(["--ids", "--no-parse-special"])
            .read()?;
        let tokens: Vec<u32> = serde_json::from_str(&tokens)?;
        let windows: Vec<_> = tokens.chunks_exact(WINDOW_TOKENS).take(count).collect();
        ensure!(
            windows.len() == count,
            "the text has only {} windows",
            windows.len()
        );
        fs::write(&file, serde_json::to_string(&windows)?)?;

        let (ours, theirs) = progress::silent_step(&format!("Scoring with {variant}"), || {
            // llama-perplexity scores the tokens that follow the one in a window's middle.
            let from = format!("--from={}", WINDOW_TOKENS / 2 + 1);
            let ours = cmd!(probe, "perplexity", "--threads", threads, from)
                .args(model.probe_arguments())
                .arg(&file)
                .read()?;
            let theirs = input(&perplexity)
                .args([
                    "-t", &threads, "-tb", &threads, "-c", &window, "-b", &window,
                ])
                .args(["--chunks", &count.to_string()])
                .read()?;
            let ours = number(&serde_json::from_str(&ours)?, "/perplexity")?;
            Ok((ours, after_window(count, &theirs)?))
        })?;
        let difference = 100.0 * (ours / theirs - 1.0);
        table.row(variant.to_string(), &[ours, theirs, difference]);
        if !(0.0..=MOST_DIFFERENCE_PERCENT).contains(&difference.abs()) {
            outliers.push(variant.to_string());
        }
    }
    let setting = format!(
        "SmolLM2 on the second halves of {count} windows of {WINDOW_TOKENS} tokens of llama.cpp's \
         {TEXT}, from {}. Warmset makes Q8_0 and Q4_0 while loading",
        llama_cpp::SOURCE
    );
    let tables = vec![table];
    Report { setting, tables }.print(as_json);
    ensure!(
        outliers.is_empty(),
        "the two differ by more than {MOST_DIFFERENCE_PERCENT}% for: {}",
        outliers.join("; ")
    );
    Ok(())
}

/// llama-perplexity prints the figure so far after each window, as in `[1]7.1234,[2]8.5678,`.
fn after_window(count: usize, output: &str) -> Result<f64> {
    let (_, rest) = (output.split_once(&format!("[{count}]")))
        .with_context(|| format!("no figure for window {count} in {output}"))?;
    Ok(rest.split(',').next().unwrap_or_default().parse()?)
}
