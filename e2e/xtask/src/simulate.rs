//! The operator's seeded simulation, at a size or in a detail that the test suite has no time for.

use anyhow::Result;

use crate::process::{Run, cargo};

#[derive(clap::Args)]
pub struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u32,
    /// Replays this one seed, and prints all that happens
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    seed: Option<u32>,
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let (first, count) = self.seed.map_or((self.from, self.seeds), |seed| (seed, 1));
        let end = u64::from(first) + u64::from(count);
        cargo()
            .args(["test", "--package=warmset-operator", "--lib"])
            .args((count > 1).then_some("--release"))
            .args(["--", "--nocapture", "simulation::the_promises_hold"])
            .env("WARMSET_SIMULATION_SEEDS", format!("{first}..{end}"))
            .run()
    }
}
