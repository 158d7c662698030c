//! What a batch loses by going through the cluster, and by sharing two unequal workers.
//!
//! A cluster's time runs from the job's creation to its success, so it includes preparing, handing
//! out ranges and publishing. The speed gap is real: one worker's pod may use a third of the processor
//! time that the other's may.

mod input;
pub mod runner;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kube::Client;
use warmset_bench_report::{Report, Table};

use self::input::input;
use self::runner::{Run, Runner};
use crate::interrupt::until_interrupted;
use crate::process::Service;
use crate::progress::announce;
use crate::tenant::Tenant;

const CPU_LIMITS: [&str; 2] = ["900m", "300m"];
/// Enough to start a worker and to guess its speed.
const TRIAL_REQUESTS: u32 = 400;

#[derive(clap::Args)]
pub struct Options {
    /// The warmset-worker program
    #[arg(long)]
    worker: PathBuf,
    /// About how long each batch runs
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// The folder whose ORG/NAME subfolders the cluster's hub serves
    #[arg(long, env = "WARMSET_TEST_HUB_MODELS")]
    hub_models: PathBuf,
}

pub async fn run(options: &Options) -> Result<Report> {
    let client = Client::try_default().await?;
    let tenant = Tenant::create(&client, &options.hub_models).await?;
    let runner = Runner::new(client, &tenant.namespace).await?;
    let report = until_interrupted(Box::pin(async {
        runner.create_pvc().await?;
        let (one, first_bytes) = one_worker(&runner, options, &tenant.model()).await?;
        let (two, second_bytes) = two_workers(&runner, options.seconds.into()).await?;
        let mut size = Table::new("the job object", &["KiB"]);
        size.row("at its largest", &[first_bytes.max(second_bytes) / 1024.0]);
        Ok(Report {
            setting: format!(
                "The tiny seeded model on CPU slots of kind, with files on a PVC; answers of 16 \
                 to 112 tokens; the unequal workers' CPU limits are {}",
                CPU_LIMITS.join(" and ")
            ),
            tables: vec![one, two, size],
        })
    }));
    let report = report.await;
    let removed = tenant.remove().await;
    let cleared = runner.remove_volume().await;
    report.and_then(|report| removed.and(cleared).map(|()| report))
}

/// The job starts cold, as the command does. Also returns the job's largest size in bytes.
async fn one_worker(runner: &Runner, options: &Options, model: &Path) -> Result<(Table, f64)> {
    announce("Running warmset-worker batch");
    let trial = 4 * TRIAL_REQUESTS;
    let guess = f64::from(trial) / command(&options.worker, model, trial).await?;
    let requests = count(guess * f64::from(options.seconds));
    let direct_seconds = command(&options.worker, model, requests).await?;

    announce("Running the same batch through the cluster");
    let run = runner.run("one", requests, &runner.gpus[..1]).await?;
    let [direct, ours] = [direct_seconds, run.seconds].map(|seconds| f64::from(requests) / seconds);
    let columns = ["cluster", "warmset-worker batch", "%"];
    let title = format!("one worker, {requests} requests in {:.0} s", run.seconds);
    let mut table = Table::new(&title, &columns);
    table.row("requests a second", &[ours, direct, 100.0 * ours / direct]);
    Ok((table, run.largest_bytes))
}

/// Each worker's own speed is that of its engine, in a job of its own while the other is busy too.
async fn two_workers(runner: &Runner, seconds: f64) -> Result<(Table, f64)> {
    announce("Starting two unequal workers");
    let mut trials = Vec::new();
    runner.remove_workers().await?;
    for (index, limit) in CPU_LIMITS.into_iter().enumerate() {
        runner.limit_new_pods(limit).await?;
        let (name, gpu) = (format!("trial-{index}"), &runner.gpus[index..=index]);
        trials.push(runner.run(&name, TRIAL_REQUESTS, gpu).await?);
    }
    let alone = async |index: usize| {
        let requests = count(trials[index].engine_speed * seconds / 3.0);
        let (name, gpu) = (format!("alone-{index}"), &runner.gpus[index..=index]);
        runner.run(&name, requests, gpu).await
    };
    announce("Timing each of them");
    let (fast, slow) = tokio::try_join!(alone(0), alone(1))?;

    announce("Running one batch on both");
    let sum = fast.engine_speed + slow.engine_speed;
    let requests = count(sum * seconds);
    let both = runner.run("both", requests, &runner.gpus).await?;
    let kept = |run: &Run| run.workers.is_subset(&both.workers);
    ensure!(
        trials.iter().all(kept),
        "a worker was replaced, and lost its limit"
    );

    let speed = f64::from(requests) / both.seconds;
    // On a busy machine neither reaches its limit, and there is no gap.
    let gap = fast.engine_speed / slow.engine_speed;
    let title = format!(
        "two workers at {gap:.1}:1, {requests} requests in {:.0} s",
        both.seconds
    );
    let mut table = Table::new(&title, &["requests a second", "% of the sum"]);
    for (name, speed) in [
        ("the fast one", fast.engine_speed),
        ("the slow one", slow.engine_speed),
        ("one job on both", speed),
    ] {
        table.row(name, &[speed, 100.0 * speed / sum]);
    }
    Ok((table, both.largest_bytes))
}

/// The seconds that `warmset-worker batch` takes, from its start to its exit.
async fn command(worker: &Path, model: &Path, requests: u32) -> Result<f64> {
    let (folder, model) = (tempfile::tempdir()?, fs::canonicalize(model)?);
    fs::write(folder.path().join("in.jsonl"), input(requests))?;
    let started = Instant::now();
    let mut service = Service::start(&fs::canonicalize(worker)?, folder.path(), |worker| {
        (worker.current_dir(folder.path()))
            .args([
                "batch",
                "--device=cpu",
                "--input=in.jsonl",
                "--output=out.jsonl",
            ])
            .arg("--model")
            .arg(model)
    })?;
    while !service.has_succeeded()? {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(started.elapsed().as_secs_f64())
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates"
)]
fn count(requests: f64) -> u32 {
    (requests as u32).max(TRIAL_REQUESTS)
}
