//! A Critical job on a GPU that a Background job is using, against the same job on that GPU idle.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use warmset_bench_report::{Report, Table};
use warmset_crds::{Attempt, InferenceJob, Phase, condition};

use crate::api;
use crate::interrupt::until_interrupted;
use crate::progress::announce;
use crate::sample::Sample;

/// The first job of each namespace downloads the model.
const TIMEOUT: Duration = Duration::from_mins(20);
/// Lets the processors fall quiet, or the Background job's batch fill.
const PAUSE: Duration = Duration::from_secs(1);
const BACKGROUND_PROMPTS: usize = 500;

#[derive(clap::Args)]
pub struct Options {
    /// The cases take turns this many times, so that a noisy moment falls on all
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The model of every job
    #[arg(long, default_value = "hf://HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
}

struct Team {
    api: Api<InferenceJob>,
    jobs: BoxStream<'static, watcher::Result<InferenceJob>>,
    model: String,
    /// All its jobs are pinned to these.
    gpus: Vec<String>,
    made: u32,
}

pub async fn run(options: &Options) -> Result<Report> {
    let client = Client::try_default().await?;
    let namespaces = Api::<Namespace>::all(client.clone());
    let manifest = json!({"metadata": {"generateName": "bench-"}});
    let home = api::create(&namespaces, manifest.clone()).await?.name_any();
    let away = api::create(&namespaces, manifest).await?.name_any();
    let report = until_interrupted(measure(&client, [&home, &away], options)).await;
    api::delete(&namespaces, &home).await?;
    api::delete(&namespaces, &away).await?;
    report
}

async fn measure(client: &Client, [home, away]: [&str; 2], options: &Options) -> Result<Report> {
    announce("Fetching the model for two namespaces");
    let mut home = Team::new(client, home, &options.model).await?;
    let mut away = Team::new(client, away, &options.model).await?;
    let (first, _) = away.urgent().await?;
    let attempt = first.attempts().last().context("a job has no attempt")?;
    (home.gpus, away.gpus) = (attempt.gpus.clone(), attempt.gpus.clone());

    announce(&format!("Timing {} rounds", options.rounds));
    let mut samples: [[Sample; 2]; 2] = Default::default();
    for _ in 0..options.rounds {
        for (is_home, samples) in [true, false].into_iter().zip(&mut samples) {
            for (is_busy, sample) in [true, false].into_iter().zip(samples) {
                home.urgent().await?;
                let background = if is_busy {
                    Some(home.background().await?)
                } else {
                    None
                };
                sleep(PAUSE).await;
                let team = if is_home { &mut home } else { &mut away };
                sample.push(team.urgent().await?.1);
                if let Some(name) = background {
                    let was_preempted =
                        |job: &InferenceJob| job.attempts().iter().any(Attempt::was_preempted);
                    home.once(&name, was_preempted).await?;
                    api::delete(&home.api, &name).await?;
                }
            }
        }
    }

    let columns = ["preempting", "GPU idle", "difference"];
    let mut table = Table::new("ms from create to success", &columns);
    let cases = ["its own warm worker", "another namespace's worker"];
    for (case, samples) in cases.into_iter().zip(&samples) {
        for (name, percent) in [("median", 50), ("slowest", 100)] {
            let [busy, idle] = samples.each_ref().map(|s| s.percentile_ms(percent));
            table.row(format!("{case}, {name}"), &[busy, idle, busy - idle]);
        }
    }
    Ok(Report {
        setting: format!(
            "One token of {} at Critical on a CPU slot of kind, against {BACKGROUND_PROMPTS} \
             prompts at Background; {} rounds",
            options.model, options.rounds
        ),
        tables: vec![table],
    })
}

impl Team {
    async fn new(client: &Client, namespace: &str, model: &str) -> Result<Self> {
        let api = Api::namespaced(client.clone(), namespace);
        Ok(Self {
            jobs: api::watch(api.clone(), "").await?,
            api,
            model: model.to_owned(),
            gpus: Vec::new(),
            made: 0,
        })
    }

    /// Runs a Critical job of one token, and times it.
    async fn urgent(&mut self) -> Result<(InferenceJob, Duration)> {
        let parameters = json!({"maxTokens": 1, "temperature": 0});
        let started = Instant::now();
        let name = self.submit("Critical", json!([api::PROMPT]), parameters);
        let name = name.await?;
        let job = self.once(&name, |job| job.phase() == Phase::Succeeded);
        Ok((job.await?, started.elapsed()))
    }

    /// Starts a job of many minutes, and returns its name once it is being answered.
    async fn background(&mut self) -> Result<String> {
        let prompts = (0..BACKGROUND_PROMPTS).map(|n| format!("{n}. Write a very long story."));
        let parameters = json!({"maxTokens": 400, "temperature": 2});
        let name = self.submit("Background", prompts.collect(), parameters);
        let name = name.await?;
        let is_generating = |job: &InferenceJob| {
            (job.condition(condition::COMPLETE)).is_some_and(|shown| shown.reason == "Generating")
        };
        self.once(&name, is_generating).await?;
        Ok(name)
    }

    async fn submit(
        &mut self,
        priority: &str,
        prompts: Value,
        parameters: Value,
    ) -> Result<String> {
        self.made += 1;
        let spec = json!({
            "priority": priority,
            "model": {"uri": self.model},
            "input": {"prompts": prompts},
            "parameters": parameters,
            "placement": {"gpus": self.gpus},
        });
        let manifest = json!({"metadata": {"name": format!("job-{}", self.made)}, "spec": spec});
        Ok(api::create(&self.api, manifest).await?.name_any())
    }

    async fn once(
        &mut self,
        name: &str,
        is_so: impl Fn(&InferenceJob) -> bool,
    ) -> Result<InferenceJob> {
        while let Some(job) = timeout(TIMEOUT, self.jobs.try_next()).await?? {
            if job.name_any() == name {
                if is_so(&job) {
                    return Ok(job);
                }
                let shown = job.condition(condition::COMPLETE);
                ensure!(!job.phase().is_finished(), "{name} ended early: {shown:#?}");
            }
        }
        bail!("a watch ended")
    }
}
