//! Small things that both benchmarks ask of an API server.

use std::fmt::Debug;

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{DeleteParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use warmset_crds::InferenceJob;

/// Where the chart is installed.
pub const SYSTEM_NAMESPACE: &str = "warmset-system";

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + 'static
{
}

/// Creates an object from a manifest that need not name its kind.
pub async fn create<K: Object>(api: &Api<K>, manifest: Value) -> Result<K> {
    let object: K = serde_json::from_value(manifest)?;
    let created = api.create(&PostParams::default(), &object).await;
    created.with_context(|| format!("cannot create {}", K::plural(&())))
}

pub async fn delete<K: Object>(api: &Api<K>, name: &str) -> Result<()> {
    api.delete_opt(name, &DeleteParams::default()).await?;
    Ok(())
}

pub async fn get_text(client: &Client, path: &str) -> Result<String> {
    let request = http::Request::get(path).body(Vec::new())?;
    Ok(client.request_text(request).await?)
}

/// Each version of each object that appears from now on.
pub async fn watch<K: Object>(
    api: Api<K>,
    fields: &str,
) -> Result<BoxStream<'static, watcher::Result<K>>> {
    let mut events = watcher(api, watcher::Config::default().fields(fields)).boxed();
    while !matches!(
        events.try_next().await?,
        Some(watcher::Event::InitDone) | None
    ) {}
    Ok(events.applied_objects().boxed())
}

/// The one prompt of every job.
pub const PROMPT: &str = "What is the capital of France?";

/// Creates a job that asks for one token.
pub async fn create_job(jobs: &Api<InferenceJob>, name: &str, model: &str) -> Result<InferenceJob> {
    let spec = json!({
        "model": {"uri": model},
        "input": {"prompts": [PROMPT]},
        "parameters": {"maxTokens": 1, "temperature": 0},
    });
    create(jobs, json!({"metadata": {"name": name}, "spec": spec})).await
}
