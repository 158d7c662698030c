//! `cargo xtask vllm`: the scenarios that run real vLLM, which takes a minute to start on a CPU.

use std::fs;

use anyhow::{Context, Result};

use crate::cluster::ClusterLock;
use crate::process::Run;
use crate::workspace::{self, SUITE, suite_program};
use crate::{paths, progress};

const IMAGE_PREFIX: &str = "vllm/vllm-openai:v";

pub fn run(filter: Option<&str>) -> Result<()> {
    let version = chart_version()?;
    let mut lock = ClusterLock::take()?;
    let cluster = lock.start_while(|| workspace::build_programs(&[SUITE]))?;
    cluster.deploy()?;
    let python = cluster.load_vllm(&version)?;
    let mut suite = cluster.command(suite_program()?);
    suite.args(filter).env("WARMSET_TEST_VLLM_PYTHON", python);
    suite.env("WARMSET_TEST_TIMEOUT_MINUTES", "15");
    progress::step(&format!("Testing vLLM {version} on the cluster"), || {
        suite.run()
    })
}

/// The version of vLLM that the chart installs, so that no other is ever tested.
fn chart_version() -> Result<String> {
    let values = fs::read_to_string(paths::root().join("charts/warmset/values.yaml"))?;
    let found = (values.lines()).find_map(|line| Some(line.split_once(IMAGE_PREFIX)?.1.to_owned()));
    found.with_context(|| format!("the chart's values name no image {IMAGE_PREFIX}VERSION"))
}
