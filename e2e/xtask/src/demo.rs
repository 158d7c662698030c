//! `cargo xtask demo`: the same job twice, first on a cold cluster and then on a warm worker.

use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::cluster::{Cluster, ClusterLock};
use crate::process::Run;
use crate::{interrupt, paths, progress, workspace};

const MANIFEST: &str = "examples/hello.yaml";
/// The cold job downloads 270 MB.
const TIMEOUT: Duration = Duration::from_mins(20);

pub fn run() -> Result<()> {
    let mut lock = ClusterLock::take()?;
    let cluster = lock.start_while(|| workspace::build_programs(&[]))?;
    cluster.deploy()?;

    let namespace = Namespace::create(&cluster)?;
    let cold = progress::silent_step(
        &format!("Applying {MANIFEST}: a worker starts, and downloads the model"),
        || namespace.run_job(),
    )?;
    namespace.kubectl(&["delete", "-f", MANIFEST]).quietly()?;
    let warm = progress::silent_step("Applying it again: the model is still loaded", || {
        namespace.run_job()
    })?;

    let table = namespace.kubectl(&["get", "inferencejobs"]).read()?;
    println!(
        "\n{table}\n\n{}\n{}",
        cold.describe("first"),
        warm.describe("second")
    );
    Ok(())
}

/// A new namespace has no worker and no cached model, so its first job is cold on any cluster.
struct Namespace<'a> {
    cluster: &'a Cluster,
    name: String,
}

impl<'a> Namespace<'a> {
    fn create(cluster: &'a Cluster) -> Result<Self> {
        let name = format!("demo-{}", process::id());
        let namespace = Self { cluster, name };
        namespace
            .kubectl(&["create", "namespace", &namespace.name])
            .quietly()?;
        Ok(namespace)
    }

    fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut kubectl = self.cluster.command("kubectl");
        kubectl
            .args(["--namespace", &self.name])
            .args(arguments)
            .current_dir(paths::root());
        kubectl
    }

    fn run_job(&self) -> Result<Finished> {
        let started = Instant::now();
        self.kubectl(&["apply", "-f", MANIFEST]).quietly()?;
        let (mut job, mut elapsed) = (Value::Null, Duration::ZERO);
        interrupt::wait_for("the job to end", TIMEOUT, || {
            // A watch leaves the processors to the model. It times out so that a failure is seen.
            let watch = [
                "wait",
                "-f",
                MANIFEST,
                "--for=condition=Complete",
                "--timeout=5s",
            ];
            self.kubectl(&watch).quietly().ok();
            elapsed = started.elapsed();
            job = serde_json::from_str(&self.kubectl(&["get", "-f", MANIFEST, "-ojson"]).read()?)?;
            let status = &job["status"];
            ensure!(
                status["phase"] != "Failed",
                "the job failed: {:#}",
                status["conditions"]
            );
            Ok(status["phase"] == "Succeeded")
        })?;
        Ok(Finished { job, elapsed })
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        interrupt::clear();
        let mut delete = self.kubectl(&["delete", "namespace", &self.name, "--wait=false"]);
        delete.quietly().ok();
    }
}

struct Finished {
    job: Value,
    elapsed: Duration,
}

impl Finished {
    fn describe(&self, ordinal: &str) -> String {
        let text = |pointer| {
            let text = self.job.pointer(pointer).and_then(Value::as_str);
            // A model's words are not the terminal's commands.
            text.unwrap_or_default().replace(char::is_control, " ")
        };
        format!(
            "The {ordinal} job took {:.1} s ({}, on {})\n  Q: {}\n  A: {}\n",
            self.elapsed.as_secs_f64(),
            text("/status/attempts/0/start").to_lowercase(),
            text("/status/attempts/0/gpus/0"),
            text("/spec/input/prompts/0"),
            text("/status/results/0/text"),
        )
    }
}
