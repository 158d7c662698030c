//! The CPU engine against llama.cpp, on the same weights and threads.

use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

use super::llama_cpp::{self, LlamaCpp};
use super::{Report, Table, median};
use crate::process::{Run, cmd};
use crate::{progress, release};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The two sides take turns, so that a noisy moment falls on both.
const ROUNDS: usize = 5;

/// With no answer tokens its prefill is timed, and otherwise its decode.
pub(super) struct Workload {
    name: &'static str,
    pub sequences: u32,
    pub prompt_tokens: u32,
    pub answer_tokens: u32,
}

const WORKLOADS: [Workload; 3] = [
    Workload {
        name: "prefill of 512",
        sequences: 1,
        prompt_tokens: 512,
        answer_tokens: 0,
    },
    Workload {
        name: "decode, 1 sequence",
        sequences: 1,
        prompt_tokens: 32,
        answer_tokens: 128,
    },
    Workload {
        name: "decode, 16 sequences",
        sequences: 16,
        prompt_tokens: 32,
        answer_tokens: 64,
    },
];

pub(super) fn run() -> Result<Report> {
    let [probe] = release::build(["warmset-probe"])?;
    let peer = LlamaCpp::build()?;
    let model = peer.fetch_and_convert(MODEL)?;
    let threads = thread::available_parallelism()?.get();

    let mut device = String::new();
    let mut table = Table::new("tokens a second", &["Warmset", "llama.cpp", "ratio"]);
    for workload in &WORKLOADS {
        let (mut ours, mut theirs) = (Vec::new(), [Vec::new(), Vec::new()]);
        progress::silent_step(&format!("Timing {}", workload.name), || {
            for _ in 0..ROUNDS {
                let rate;
                (device, rate) = tokens_per_second(&probe, &model.safetensors, workload, threads)?;
                ours.push(rate);
                for (rates, flash_attention) in theirs.iter_mut().zip(["on", "off"]) {
                    rates.push(peer.tokens_per_second(
                        &model,
                        workload,
                        threads,
                        flash_attention,
                    )?);
                }
            }
            Ok(())
        })?;
        let [with_flash, without] = theirs.map(median);
        let (warmset, peer) = (median(ours), with_flash.max(without));
        table.row(workload.name, &[warmset, peer, warmset / peer]);
    }
    Ok(Report {
        setting: format!(
            "{MODEL} in BF16 on {device}; llama.cpp from {}",
            llama_cpp::SOURCE
        ),
        tables: vec![table],
    })
}

/// Also returns the device as the engine describes it.
fn tokens_per_second(
    probe: &Path,
    model: &Path,
    workload: &Workload,
    threads: usize,
) -> Result<(String, f64)> {
    let Workload {
        sequences,
        prompt_tokens,
        answer_tokens,
        ..
    } = workload;
    let report = cmd!(
        probe,
        "speed",
        model,
        "--repeats=1",
        format!("--threads={threads}")
    )
    .arg(format!("{sequences}x{prompt_tokens}+{answer_tokens}"))
    .read()?;
    let report: Value = serde_json::from_str(&report)?;
    let field = if *answer_tokens == 0 {
        "prefillTokensPerSecond"
    } else {
        "decodeTokensPerSecond"
    };
    let (device, rate) = (
        report["device"].as_str(),
        report["workloads"][0][field].as_f64(),
    );
    device
        .map(str::to_owned)
        .zip(rate)
        .with_context(|| format!("no {field} in {report}"))
}
