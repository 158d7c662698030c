//! The CPU engine against llama.cpp, on the same weights and threads.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;
use warmset_bench_report::{Report, Table};

use super::cpu::{Format, Options, Size, chosen_or};
use super::figures::{median, number};
use super::llama_cpp::{self, LlamaCpp, Model, SETTINGS};
use super::workload::Workload;
use crate::process::{Run, cmd};
use crate::progress;

const ROUNDS: usize = 3;

pub(super) fn run(options: &Options) -> Result<Report> {
    let peer = LlamaCpp::fetch()?;
    let mut comparison = Comparison {
        probe: options.binary("warmset-probe")?,
        batched_bench: peer.program("llama-batched-bench")?,
        threads: options.threads()?,
        rounds: options.rounds.map_or(ROUNDS, NonZeroUsize::get),
        device: String::new(),
    };
    let mut speeds = Table::new("tokens a second", &["Warmset", "llama.cpp", "ratio"]);
    let columns = ["memory, GB/s", "Warmset, %", "llama.cpp, %"];
    let mut shares = Table::new("weights read by one sequence", &columns);
    let mut all = Vec::new();
    for variant in options.variants(&[Size::Small, Size::Large], &[Format::Bf16, Format::Q8_0]) {
        let model = peer.model(variant)?;
        for &workload in chosen_or(&options.workloads, Workload::value_variants()) {
            let title = format!("{variant}, {}", workload.title());
            let ([ours, theirs], bandwidth) =
                progress::silent_step(&format!("Timing {title}"), || {
                    comparison.run(&model, workload)
                })?;
            speeds.row(title, &[ours, theirs, ours / theirs]);
            all.push([ours, theirs]);
            if let Some(bandwidth) = bandwidth {
                // These models' embedding is their head, so a step reads every weight.
                let percent = 100.0 * model.weight_bytes()? / bandwidth;
                let row = [bandwidth / 1e9, ours * percent, theirs * percent];
                shares.row(variant.to_string(), &row);
            }
        }
    }
    let [ours, theirs] = [0, 1].map(|side| geometric_mean(all.iter().map(|rates| rates[side])));
    speeds.row("geometric mean", &[ours, theirs, ours / theirs]);
    let (device, source) = (comparison.device, llama_cpp::SOURCE);
    Ok(Report {
        setting: format!("SmolLM2 on {device}; llama.cpp from {source}, at its fastest setting"),
        tables: vec![speeds, shares],
    })
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, n), value| (sum + value.ln(), n + 1.0));
    f64::exp(sum / count)
}

struct Comparison {
    probe: PathBuf,
    batched_bench: PathBuf,
    threads: usize,
    rounds: usize,
    /// As the engine describes it.
    device: String,
}

impl Comparison {
    /// Each side's median, and for one sequence's decode the most bytes a second that memory gave.
    /// The sides take turns, so that a noisy moment falls on both.
    fn run(&mut self, model: &Model, workload: Workload) -> Result<([f64; 2], Option<f64>)> {
        let has_many = workload == Workload::DecodeSixteen;
        let settings = &SETTINGS[..if has_many { 4 } else { 2 }];
        let (mut ours, mut bandwidths) = (Vec::new(), Vec::new());
        let mut theirs = vec![Vec::new(); settings.len()];
        for _ in 0..self.rounds {
            ours.push(self.ours(model, workload)?);
            for (setting, rates) in settings.iter().zip(&mut theirs) {
                rates.push(self.theirs(model, workload, setting)?);
            }
            if workload == Workload::DecodeOne {
                let report = self.probe(["bandwidth", &model.weight_bytes()?.to_string()])?;
                bandwidths.push(number(&report, "/bytesPerSecond")?);
            }
        }
        let bandwidth = bandwidths.into_iter().reduce(f64::max);
        let fastest = theirs.into_iter().map(median).fold(0.0, f64::max);
        Ok(([median(ours), fastest], bandwidth))
    }

    fn probe(&self, arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Result<Value> {
        let threads = format!("--threads={}", self.threads);
        let report = cmd!(self.probe, threads).args(arguments).read()?;
        Ok(serde_json::from_str(&report)?)
    }

    fn ours(&mut self, model: &Model, workload: Workload) -> Result<f64> {
        let [sequences, prompt, answer] = workload.sizes();
        let mut arguments = vec!["speed".into(), "--repeats=1".into()];
        arguments.extend(model.probe_arguments());
        arguments.push(format!("{sequences}x{prompt}+{answer}").into());
        let report = self.probe(arguments)?;
        (report["device"].as_str().unwrap_or_default()).clone_into(&mut self.device);
        let phase = if answer == 0 { "prefill" } else { "decode" };
        number(&report, &format!("/workloads/0/{phase}TokensPerSecond"))
    }

    fn theirs(&self, model: &Model, workload: Workload, setting: &[&str]) -> Result<f64> {
        let [sequences, prompt, answer] = workload.sizes();
        let threads = self.threads.to_string();
        let output = cmd!(
            self.batched_bench,
            "-m",
            model.gguf,
            "-t",
            threads,
            "-tb",
            threads
        )
        .args(["-c", "4096", "--output-format", "jsonl"])
        .args(setting)
        .args(["-npl", &sequences.to_string(), "-npp", &prompt.to_string()])
        .args(["-ntg", &answer.max(1).to_string()])
        .read()?;
        let field = if answer == 0 { "speed_pp" } else { "speed_tg" };
        let rate = |line| serde_json::from_str::<Value>(line).ok()?[field].as_f64();
        (output.lines().find_map(rate)).with_context(|| format!("no {field} in {output}"))
    }
}
