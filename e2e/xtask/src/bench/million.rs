//! Builds the benchmark of a long batch. `e2e/bench` runs it, and prints the report.

use anyhow::Result;

use crate::process::{Run, cmd};
use crate::release;

pub(super) fn run(json: bool) -> Result<()> {
    let [bench, worker] = release::build(["warmset-bench", "warmset-worker"])?;
    cmd!(bench, "million", "--worker", worker)
        .args(json.then_some("--json"))
        .run()
}
