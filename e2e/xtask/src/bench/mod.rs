//! `cargo xtask bench`: Warmset beside a fair peer, in one run.

mod engine;
mod llama_cpp;

use anyhow::Result;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Options {
    name: Benchmark,
    /// Prints JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Benchmark {
    /// The CPU engine against llama.cpp built for this machine
    Engine,
}

#[derive(Serialize)]
struct Report {
    /// What was run, and on what.
    setting: String,
    peer: String,
    unit: &'static str,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    warmset: f64,
    peer: f64,
    ratio: f64,
}

impl Options {
    pub fn run(self) -> Result<()> {
        let report = match self.name {
            Benchmark::Engine => engine::run()?,
        };
        if self.json {
            println!("{}", serde_json::to_string_pretty(&report)?);
            return Ok(());
        }
        println!("{}\n", report.setting);
        println!(
            "| {:<28} | {:>10} | {:>10} | {:>6} |",
            report.unit, "Warmset", report.peer, "ratio"
        );
        println!("| {0:-<28} | {0:-<9}: | {0:-<9}: | {0:-<5}: |", "");
        for Row {
            name,
            warmset,
            peer,
            ratio,
        } in report.rows
        {
            println!("| {name:<28} | {warmset:>10.0} | {peer:>10.0} | {ratio:>5.2}× |");
        }
        Ok(())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
