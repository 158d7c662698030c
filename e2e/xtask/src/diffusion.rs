//! `cargo xtask diffusion`: the scenarios that need torch, which is too large for `test`.

use anyhow::Result;

use crate::cluster::ClusterLock;
use crate::process::Run;
use crate::progress;
use crate::workspace::{self, SUITE, suite_program};

pub fn run() -> Result<()> {
    let mut lock = ClusterLock::take()?;
    let cluster = lock.start_while(|| workspace::build_programs(&[SUITE]))?;
    cluster.deploy()?;
    let python = cluster.load_diffusers_server()?;
    let mut suite = cluster.command(suite_program()?);
    suite.env("WARMSET_TEST_DIFFUSERS_PYTHON", python);
    progress::step("Testing on the cluster", || suite.run())
}
