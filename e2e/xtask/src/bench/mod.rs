//! `cargo xtask bench`: Warmset beside a fair peer, in one run.

mod control_plane;
mod engine;
mod llama_cpp;

use anyhow::Result;
use warmset_bench_report::{Report, Table};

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
    /// A warm job against a batch/v1 Job on kind, and the idle installation
    Warm,
    /// 5,000 GPUs and 10,000 jobs on fake nodes, and placement against kube-scheduler
    Scale,
}

impl Options {
    pub fn run(self) -> Result<()> {
        let report = match self.name {
            Benchmark::Engine => engine::run()?,
            Benchmark::Warm => return control_plane::warm(self.json),
            Benchmark::Scale => return control_plane::scale(self.json),
        };
        report.print(self.json);
        Ok(())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
