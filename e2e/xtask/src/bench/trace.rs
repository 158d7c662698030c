//! The policies against a pod for each job, on a trace replayed by `kubectl warmset simulate`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use warmset_bench_report::{Report, Table};

use crate::process::Run;
use crate::{progress, release};

const GPUS: &str = "6";
const MODELS_PER_GPU: &str = "3";
const LOAD_SECONDS: &str = "22.7";

/// Each column's heading, its key in the simulator's JSON, and its scale.
const COLUMNS: [(&str, &str, f64); 4] = [
    ("mean wait, s", "meanWaitSeconds", 1.0),
    ("p99 wait, s", "p99WaitSeconds", 1.0),
    ("cold starts, %", "coldShare", 100.0),
    ("prefetches", "loadsAhead", 1.0),
];

pub(super) fn run(trace: Option<&Path>) -> Result<Report> {
    let [plugin] = release::build(["kubectl-warmset"])?;
    let mut simulate = Command::new(plugin);
    simulate
        .args(["simulate", "--json", "--gpus", GPUS])
        .args(["--models-per-gpu", MODELS_PER_GPU])
        .args(["--load-seconds", LOAD_SECONDS]);
    if let Some(trace) = trace {
        simulate.arg("--trace").arg(trace);
    }
    let output = progress::step("Replaying the trace", || simulate.read())?;
    let runs: Vec<Value> = serde_json::from_str(&output)?;

    let mut table = Table::new("policy", &COLUMNS.map(|(heading, ..)| heading));
    for run in &runs {
        let figures = (COLUMNS.iter()).map(|&(_, key, scale)| Some(run[key].as_f64()? * scale));
        let row = run["policy"]
            .as_str()
            .zip(figures.collect::<Option<Vec<_>>>());
        let (policy, figures) = row.context("the simulator's JSON lacks a field")?;
        table.row(policy, &figures);
    }
    let jobs = &runs.first().context("the simulator ran no policy")?["jobs"];
    let name = trace.and_then(Path::file_name);
    let name = name.map_or("the synthetic trace".into(), |name| name.to_string_lossy());
    Ok(Report {
        setting: format!(
            "{jobs} jobs of {name}, on {GPUS} GPUs that hold {MODELS_PER_GPU} models each. \
             A load occupies its GPU for {LOAD_SECONDS} s."
        ),
        tables: vec![table],
    })
}
