//! What teams cost each other on two slots: by taking turns, and with jobs that cannot start.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use kube::api::{DeleteParams, ListParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::timeout;
use warmset_bench_report::{Report, Table};
use warmset_crds::{Gpu, InferenceJob, Phase, condition};

use crate::api;
use crate::interrupt::until_interrupted;
use crate::progress::announce;
use crate::tenant::Tenant;

const SLOTS: usize = 2;
/// The longest that no job may change.
const TIMEOUT: Duration = Duration::from_mins(15);
const CREATIONS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// How many jobs the namespaces have between them
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(3..=100_000))]
    jobs: u32,
    /// The folder that the test hub serves
    #[arg(long, env = "WARMSET_TEST_HUB_MODELS")]
    hub_models: PathBuf,
}

struct Setup<'a> {
    client: &'a Client,
    tenants: &'a [Tenant],
    changes: BoxStream<'static, watcher::Result<InferenceJob>>,
}

pub async fn run(options: &Options) -> Result<Report> {
    let client = Client::try_default().await?;
    let mut tenants = Vec::new();
    for _ in 0..=SLOTS {
        tenants.push(Tenant::create(&client, &options.hub_models).await?);
    }
    let report = until_interrupted(measure(&client, &tenants, options.jobs)).await;
    for tenant in tenants {
        tenant.remove().await?;
    }
    report
}

async fn measure(client: &Client, tenants: &[Tenant], jobs: u32) -> Result<Report> {
    let gpus = Api::<Gpu>::all(client.clone());
    let gpus = gpus.list(&ListParams::default()).await?.items;
    ensure!(gpus.len() == SLOTS, "the cluster must have {SLOTS} slots");
    let mut setup = Setup {
        client,
        tenants,
        changes: api::watch(Api::all(client.clone()), "").await?,
    };
    let (mut seconds, mut workers) = (Vec::new(), Vec::new());
    for teams in [SLOTS, SLOTS + 1] {
        announce(&format!("Running {jobs} jobs from {teams} namespaces"));
        let (time, count) = setup.backlog(teams, jobs).await?;
        seconds.push(time.as_secs_f64());
        workers.push(f64::from(count));
    }
    let mut turns = Table::new("taking turns", &["2 namespaces", "3 namespaces", "ratio"]);
    for (name, values) in [("seconds", seconds), ("workers used", workers)] {
        turns.row(name, &[values[0], values[1], values[1] / values[0]]);
    }

    announce("Running a job beside a stuck one on every slot");
    let mut stuck = Table::new("stuck jobs on every slot", &["seconds"]);
    let time = setup.beside_stuck_jobs(&gpus).await?.as_secs_f64();
    stuck.row("another team's job, from create to success", &[time]);
    Ok(Report {
        setting: format!(
            "{jobs} one-token jobs of a tiny model on {SLOTS} CPU slots of kind, created at once; \
             the stuck jobs name a Secret that does not exist"
        ),
        tables: vec![turns, stuck],
    })
}

impl Setup<'_> {
    fn jobs(&self, tenant: &Tenant) -> Api<InferenceJob> {
        Api::namespaced(self.client.clone(), &tenant.namespace)
    }

    /// Returns the time until the last job succeeded, and how many workers ran them.
    async fn backlog(&mut self, teams: usize, jobs: u32) -> Result<(Duration, u32)> {
        let prefix = format!("of-{teams}-");
        let owners = self.tenants[..teams].iter().cycle();
        let planned: Vec<_> = ((0..jobs).zip(owners))
            .map(|(number, tenant)| (self.jobs(tenant), format!("{prefix}{number}"), uri(tenant)))
            .collect();
        let started = Instant::now();
        let creations = stream::iter(&planned)
            .map(|(jobs, name, model)| api::create_job(jobs, name, model))
            .buffer_unordered(CREATIONS_AT_ONCE)
            .try_collect::<Vec<_>>();
        let ends = self.await_jobs(&prefix, planned.len(), has_succeeded);
        let (_, done) = tokio::try_join!(creations, ends)?;
        let time = started.elapsed();
        let attempts = done.iter().flat_map(InferenceJob::attempts);
        let workers: HashSet<_> = attempts.map(|attempt| &attempt.worker).collect();
        for tenant in self.tenants {
            let (how, all) = (DeleteParams::default(), ListParams::default());
            self.jobs(tenant).delete_collection(&how, &all).await?;
        }
        Ok((time, workers.len().try_into()?))
    }

    async fn beside_stuck_jobs(&mut self, gpus: &[Gpu]) -> Result<Duration> {
        let (stuck, healthy) = (&self.tenants[0], &self.tenants[1]);
        for (number, gpu) in gpus.iter().enumerate() {
            let spec = json!({
                "model": {"uri": uri(stuck)},
                "input": {"prompts": [api::PROMPT]},
                "secretName": "missing",
                "placement": {"gpus": [gpu.name_any()]},
            });
            let manifest = json!({"metadata": {"name": format!("stuck-{number}")}, "spec": spec});
            api::create(&self.jobs(stuck), manifest).await?;
        }
        let is_placed = |job: &InferenceJob| !job.attempts().is_empty();
        self.await_jobs("stuck-", gpus.len(), is_placed).await?;
        let started = Instant::now();
        api::create_job(&self.jobs(healthy), "healthy", &uri(healthy)).await?;
        self.await_jobs("healthy", 1, has_succeeded).await?;
        Ok(started.elapsed())
    }

    /// Waits until `count` of this run's jobs whose names have the prefix are as wanted.
    async fn await_jobs(
        &mut self,
        prefix: &str,
        count: usize,
        is_wanted: fn(&InferenceJob) -> bool,
    ) -> Result<Vec<InferenceJob>> {
        let (mut names, mut found) = (HashSet::new(), Vec::new());
        while found.len() < count {
            let job = timeout(TIMEOUT, self.changes.try_next()).await??;
            let job = job.context("a watch ended")?;
            let (name, namespace) = (job.name_any(), job.namespace().unwrap_or_default());
            if name.starts_with(prefix) && self.tenants.iter().any(|t| t.namespace == namespace) {
                let shown = job.condition(condition::COMPLETE);
                ensure!(job.phase() != Phase::Failed, "{name} failed: {shown:#?}");
                if is_wanted(&job) && names.insert(name) {
                    found.push(job);
                }
            }
        }
        Ok(found)
    }
}

fn has_succeeded(job: &InferenceJob) -> bool {
    job.phase() == Phase::Succeeded
}

fn uri(tenant: &Tenant) -> String {
    format!("hf://{}/tiny", tenant.namespace)
}
