//! Warmset's side: one `InferenceJob` after another.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use warmset_core::Start;
use warmset_crds::{InferenceJob, InferenceTask, Phase, condition};

use super::job::{MODEL, Timing};
use crate::api;

pub struct InferenceJobs {
    api: Api<InferenceJob>,
    jobs: BoxStream<'static, watcher::Result<InferenceJob>>,
    tasks: BoxStream<'static, watcher::Result<InferenceTask>>,
    made: u32,
}

impl InferenceJobs {
    pub async fn watch(client: &Client, namespace: &str) -> Result<Self> {
        let api = Api::namespaced(client.clone(), namespace);
        Ok(Self {
            jobs: api::watch(api.clone(), "").await?,
            tasks: api::watch(Api::namespaced(client.clone(), namespace), "").await?,
            api,
            made: 0,
        })
    }

    /// Runs the cold job, and returns it.
    pub async fn warm_up(&mut self) -> Result<InferenceJob> {
        Ok(self.run().await?.0)
    }

    pub async fn time_one(&mut self) -> Result<Timing> {
        let (job, timing) = self.run().await?;
        let is_warm = matches!(job.attempts(), [only] if only.start == Some(Start::Warm));
        ensure!(is_warm, "a job was not warm: {:#?}", job.attempts());
        Ok(timing)
    }

    /// The first token counts as there once a watch shows it in the task's status.
    async fn run(&mut self) -> Result<(InferenceJob, Timing)> {
        self.made += 1;
        let (name, model) = (format!("job-{}", self.made), format!("hf://{MODEL}"));
        let started = Instant::now();
        let answered = first(&mut self.tasks, started, |task| {
            let is_own = task.owner_references().iter().any(|job| job.name == name);
            Ok(is_own && task.is_finished())
        });
        let succeeded = first(&mut self.jobs, started, |job| match job.phase() {
            Phase::Failed => bail!("a job failed: {:#?}", job.condition(condition::FAILED)),
            phase => Ok(phase == Phase::Succeeded && job.name_any() == name),
        });
        let created = api::create_job(&self.api, &name, &model);
        let (_, (_, first_token), (job, end)) = tokio::try_join!(created, answered, succeeded)?;
        let tokens = job.status.as_ref().map(|s| s.usage.completion_tokens);
        ensure!(tokens == Some(1), "a job made {tokens:?} tokens");
        Ok((job, Timing { first_token, end }))
    }
}

/// The first object that `is_wanted`, and how long after `started` the watch showed it.
pub async fn first<K>(
    watch: &mut (impl Stream<Item = watcher::Result<K>> + Unpin),
    started: Instant,
    is_wanted: impl Fn(&K) -> Result<bool>,
) -> Result<(K, Duration)> {
    loop {
        let object = watch.try_next().await?.context("a watch ended")?;
        if is_wanted(&object)? {
            return Ok((object, started.elapsed()));
        }
    }
}
