//! Tries an installation as a user would: with a job.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};
use warmset_crds::{InferenceJob, InferenceJobStatus, Phase};

use super::POLL;

const PROMPT: &str = "What is the capital of France?";
/// Removes the job if the test is killed before it can.
const TTL_SECONDS: u32 = 600;
const NO_STATUS: &str =
    "the job has no status, so no operator is at work: read the log of deployment/warmset-operator";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The model's URI.
    #[arg(long)]
    model: String,
    /// How long the job may take.
    #[arg(long)]
    timeout_seconds: u64,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let job = serde_json::from_value(json!({
        "metadata": {"generateName": "warmset-test-"},
        "spec": {
            "model": {"uri": options.model},
            "input": {"prompts": [PROMPT]},
            "parameters": {"maxTokens": 16, "temperature": 0},
            "ttlSecondsAfterFinished": TTL_SECONDS,
        },
    }));
    let job = job.context("cannot make a job of that model")?;
    let jobs = Api::<InferenceJob>::default_namespaced(client);
    let job = jobs.create(&PostParams::default(), &job).await;
    let name = job.context("cannot create the job")?.name_any();

    let status = follow(&jobs, &name, options.timeout_seconds).await;
    let deleted = jobs.delete(&name, &DeleteParams::background()).await;
    let status = status?;
    deleted.with_context(|| format!("cannot delete the job {name}"))?;

    let gpus = status.attempts.last().map(|attempt| attempt.gpus.join(","));
    let answer = status.results.first().and_then(|it| it.text.as_deref());
    println!(
        "{} answered {PROMPT:?} with {:?}",
        gpus.unwrap_or_default(),
        answer.context("the job succeeded with no answer")?
    );
    Ok(())
}

/// Prints each new state of the job, and returns the one in which it has succeeded.
async fn follow(jobs: &Api<InferenceJob>, name: &str, seconds: u64) -> Result<InferenceJobStatus> {
    let (started, patience) = (Instant::now(), Duration::from_secs(seconds));
    let mut state = NO_STATUS.to_owned();
    while started.elapsed() < patience {
        sleep(POLL).await;
        let job = jobs.get(name).await.context("cannot read the job")?;
        let Some(status) = job.status else { continue };
        let latest = describe(&status);
        match status.phase {
            Phase::Succeeded => return Ok(status),
            Phase::Failed => bail!("the job failed. {latest}"),
            _ if latest != state => println!("{latest}"),
            _ => {}
        }
        state = latest;
    }
    bail!("gave up after {seconds} s (the chart's test.timeoutSeconds). {state}")
}

fn describe(status: &InferenceJobStatus) -> String {
    let complete = status.conditions.iter().find(|it| it.type_ == "Complete");
    complete.map_or_else(
        || format!("{:?}", status.phase),
        |it| format!("{}: {}", it.reason, it.message).replace(char::is_control, " "),
    )
}
