//! Builds the benchmark of downloads. `e2e/bench/download` runs it, and prints the report.

use anyhow::Result;

use crate::process::{Run, cargo, cmd};
use crate::{check, conda, paths};

const BENCH: &str = "warmset-bench-download";

pub(super) fn run(json: bool) -> Result<()> {
    let peer = conda::environment("bench-download", &["huggingface_hub=1.32"])?;
    check::fetch_test_tools()?;
    // The network is the limit, and the dev profile can only cost Warmset time.
    cargo().args(["build", "--package", BENCH]).run()?;
    let bench = paths::target().join("debug").join(BENCH);
    cmd!(bench, "compare", "--python", peer.join("bin/python"))
        .args(json.then_some("--json"))
        .run()
}
