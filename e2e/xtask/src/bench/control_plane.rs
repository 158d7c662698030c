//! Prepares the benchmarks that talk to an API server. `e2e/bench` runs them, and prints the report.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::cluster::{self, Cluster, ClusterLock, KUBERNETES_VERSION};
use crate::process::{Run, cmd};
use crate::{conda, paths, release, workspace};

pub(super) fn warm(json: bool) -> Result<()> {
    on_kind("warm", json, |_, mut bench| bench.run())
}

pub(super) fn preempt(json: bool) -> Result<()> {
    on_kind("preempt", json, |_, mut bench| bench.run())
}

pub(super) fn sharing(json: bool, jobs: Option<u32>) -> Result<()> {
    on_kind("sharing", json, |_, mut bench| {
        bench.args(jobs.map(|jobs| format!("--jobs={jobs}"))).run()
    })
}

pub(super) fn fault(json: bool) -> Result<()> {
    on_kind("fault", json, |cluster, mut bench| {
        cluster.with_mocks(|| bench.run())
    })
}

pub(super) fn handover(json: bool) -> Result<()> {
    on_kind("handover", json, |cluster, mut bench| {
        cluster.with_mocks(|| bench.run())
    })
}

pub(super) fn batch(json: bool, seconds: Option<u32>) -> Result<()> {
    on_kind("batch", json, |_, mut bench| {
        (bench.arg("--worker"))
            .arg(release::folder().join("warmset-worker"))
            .args(seconds.map(|seconds| format!("--seconds={seconds}")))
            .run()
    })
}

pub(super) fn runtime(json: bool, seconds: Option<u32>) -> Result<()> {
    on_kind("runtime", json, |cluster, mut bench| {
        let llama = cluster.load_llama_server()?;
        (bench.arg("--server").arg(llama.server))
            .arg("--model")
            .arg(llama.gguf)
            .args(seconds.map(|seconds| format!("--seconds={seconds}")))
            .run()
    })
}

/// Deploys a release build, and has `run` run the benchmark of this name.
fn on_kind(
    name: &str,
    json: bool,
    run: impl FnOnce(&Cluster, Command) -> Result<()>,
) -> Result<()> {
    let mut lock = ClusterLock::take()?;
    let [bench, ..] = release::build([
        "warmset-bench",
        "warmset-operator",
        "warmset-device-plugin",
        "warmset-worker",
    ])?;
    workspace::build(&[
        "--bin=warmset-test-hub",
        "--bin=warmset-test-nvidia",
        "--bin=warmset-test-server",
        "--bin=warmset-mocks",
    ])?;
    let cluster = lock.start()?;
    cluster.deploy_from(&release::folder())?;
    let mut bench = cluster.command(bench);
    bench.arg(name).args(json.then_some("--json"));
    run(&cluster, bench)
}

pub(super) fn scale(json: bool) -> Result<()> {
    let [bench, operator] = release::build(["warmset-bench", "warmset-operator"])?;
    let server = format!("kubernetes-server={KUBERNETES_VERSION}");
    let servers = conda::environment("servers", &[&server, "etcd=3.4.16"])?;
    let mut folders = vec![servers.join("bin"), cluster::tools()?];
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    cmd!(bench, "scale", "--operator", operator, "--chart")
        .arg(paths::root().join("charts/warmset"))
        .args(json.then_some("--json"))
        .env("PATH", env::join_paths(folders)?)
        .run()
}
