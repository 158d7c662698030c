//! `cargo xtask bench`: Warmset beside a fair peer, in one run.

mod engine;
mod llama_cpp;
mod report;

use anyhow::Result;

use report::{Report, Table};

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

impl Options {
    pub fn run(self) -> Result<()> {
        let report = match self.name {
            Benchmark::Engine => engine::run()?,
        };
        if self.json {
            println!("{:#}", report.to_json());
        } else {
            print!("{report}");
        }
        Ok(())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
