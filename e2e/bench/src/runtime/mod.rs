//! What a batch loses by reaching an external runtime through Warmset.
//!
//! Both sides have a warm llama-server: the same program, arguments, model and requests in flight.
//! Warmset's time runs from the job's creation to its success, so it includes preparing and
//! publishing. The tiny model makes the cost of a request stand out, as a fast GPU would.

mod direct;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kube::Client;
use serde_json::{Value, json};
use warmset_bench_report::{Report, Table};
use warmset_test_models::gguf;

use self::direct::Direct;
use crate::batch::runner::Runner;
use crate::interrupt::until_interrupted;
use crate::progress::announce;
use crate::tenant::Tenant;

const WARM_UP_REQUESTS: u32 = 8;

#[derive(clap::Args)]
pub struct Options {
    /// The llama-server program that is in the image of the runtime llama-cpp
    #[arg(long)]
    server: PathBuf,
    /// A GGUF file of a real model
    #[arg(long)]
    model: PathBuf,
    /// About how long each batch runs
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// The batches of each model that each side runs, in turn
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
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
        let real = compare(&runner, options, "real", &options.model).await?;
        runner.remove_workers().await?;
        let tiny = compare(&runner, options, "tiny", &gguf::path("bf16.gguf")).await?;
        Ok(Report {
            setting: "llama-server on a CPU slot of kind, with files on a PVC, against the \
                      same command outside the cluster; answers of 4 to 20 tokens"
                .to_owned(),
            tables: vec![real, tiny],
        })
    }));
    let report = report.await;
    let removed = tenant.remove().await;
    let cleared = runner.remove_volume().await;
    report.and_then(|report| removed.and(cleared).map(|()| report))
}

async fn compare(runner: &Runner, options: &Options, name: &str, model: &Path) -> Result<Table> {
    announce(&format!("Starting both servers with the {name} model"));
    let uri = runner.put(model, &format!("{name}.gguf"))?;
    let through_warmset = async |round: u32, bodies: &[Value]| {
        let lines = bodies.iter().enumerate().map(|(index, body)| {
            json!({"custom_id": index.to_string(), "url": "/v1/completions", "body": body})
                .to_string()
        });
        let input = lines.collect::<Vec<_>>().join("\n");
        let spec = json!({"runtime": "llama-cpp", "model": {"uri": uri}});
        let (job, gpus) = (format!("{name}-{round}"), &runner.gpus[..1]);
        let run = runner.run_as(spec, &job, &input, gpus).await?;
        anyhow::Ok((run.seconds, run.completion_tokens))
    };
    through_warmset(0, &bodies(0, WARM_UP_REQUESTS)).await?;
    let direct = Direct::like_the_workers(runner, &options.server, model).await?;
    let requests = requests_within(options.seconds.into(), &direct).await?;

    let title = format!(
        "the {name} model, {requests} requests, {} at once",
        direct.concurrency
    );
    let mut table = Table::new(title, &["Warmset, a second", "direct, a second", "%"]);
    let mut row = |name: String, requests: u32, seconds: [f64; 2]| {
        let [ours, peer] = seconds.map(|seconds| f64::from(requests) / seconds);
        table.row(name, &[ours, peer, 100.0 * ours / peer]);
    };
    let mut sums = [0.0; 2];
    for round in 1..=options.rounds {
        announce(&format!("Round {round}"));
        let bodies = bodies(round, requests);
        let (ours, peer) = (through_warmset(round, &bodies), direct.complete(&bodies));
        // They take turns at going first.
        let (ours, peer) = if round % 2 == 0 {
            (ours.await?, peer.await?)
        } else {
            let peer = peer.await?;
            (ours.await?, peer)
        };
        ensure!(
            ours.1 == peer.1,
            "Warmset made {} tokens, and the peer {}",
            ours.1,
            peer.1
        );
        row(format!("round {round}"), requests, [ours.0, peer.0]);
        sums = [sums[0] + ours.0, sums[1] + peer.0];
    }
    row("all".to_owned(), requests * options.rounds, sums);
    Ok(table)
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates"
)]
async fn requests_within(seconds: f64, direct: &Direct) -> Result<u32> {
    let mut trial = WARM_UP_REQUESTS;
    loop {
        let (taken, _) = direct.complete(&bodies(0, trial)).await?;
        if taken > seconds / 20.0 {
            return Ok(((f64::from(trial) * seconds / taken) as u32).max(WARM_UP_REQUESTS));
        }
        trial *= 4;
    }
}

/// No two prompts are the same, and an answer's length does not depend on what it says.
fn bodies(round: u32, requests: u32) -> Vec<Value> {
    let body = |index: u32| {
        json!({
            "prompt": format!("{index}.{round}"),
            "max_tokens": 4 + index * 7 % 17,
            "ignore_eos": true,
            "temperature": 0,
            // llama-server fails a request whose answer is not UTF-8, as the tiny model's would be.
            "logit_bias": [["a", 100]],
        })
    };
    (0..requests).map(body).collect()
}
