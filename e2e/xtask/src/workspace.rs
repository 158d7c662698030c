//! Builds the workspace with the dev profile.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{Run, cargo};
use crate::progress;

pub const SUITE: &str = "--test=cluster";

/// What goes into the images, and what the cluster's users run on this machine.
const PROGRAMS: [&str; 9] = [
    "--bin=warmset-operator",
    "--bin=warmset-device-plugin",
    "--bin=warmset-worker",
    "--bin=warmset-mocks",
    "--bin=warmset-test-hub",
    "--bin=warmset-test-nvidia",
    "--bin=warmset-test-server",
    "--bin=kubectl-warmset",
    "--bin=kubectl_complete-warmset",
];

/// Builds only the programs that a cluster needs, and `more` targets.
pub fn build_programs(more: &[&str]) -> Result<()> {
    build(&[&PROGRAMS, more].concat())
}

/// Selects every package, so that dependencies get the same features whatever the targets are.
pub fn build(targets: &[&str]) -> Result<()> {
    progress::step("Building", || {
        cargo().args(["build", "--workspace"]).args(targets).run()
    })
}

/// The cluster suite's program. It is run without cargo, whose lock the build beside it holds.
pub fn suite_program() -> Result<PathBuf> {
    let messages = cargo()
        .args(["build", "--workspace", SUITE, "--message-format=json"])
        .read()?;
    let mut messages = messages.lines().flat_map(serde_json::from_str::<Value>);
    let suite = messages.find(|message| message["profile"]["test"] == true);
    let program = suite.as_ref().and_then(|it| it["executable"].as_str());
    Ok(program.context("cargo built no cluster suite")?.into())
}
