//! A namespace with a claim that both of kind's nodes reach, and the jobs that run in it.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{LimitRange, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use warmset_crds::{Gpu, InferenceJob, Phase, condition};

use crate::api;

const NAME: &str = "data";
/// The API server's admission reads limit ranges from a cache.
const ADMISSION_LAG: Duration = Duration::from_secs(1);

pub struct Scene {
    client: Client,
    namespace: String,
    node: String,
    pub gpus: Vec<String>,
}

pub struct Run {
    /// From creation to success.
    pub seconds: f64,
    /// Requests a second, by the time for which the job's tasks ran.
    pub engine_speed: f64,
    pub largest_bytes: f64,
    pub workers: BTreeSet<String>,
}

impl Scene {
    pub async fn new(client: Client, namespace: &str) -> Result<Self> {
        let gpus = Api::<Gpu>::all(client.clone());
        let gpus = gpus.list(&ListParams::default()).await?.items;
        ensure!(gpus.len() == 2, "the cluster must have two CPU slots");
        Ok(Self {
            client,
            namespace: namespace.to_owned(),
            node: gpus[0].spec.node.clone(),
            gpus: gpus.iter().map(ResourceExt::name_any).collect(),
        })
    }

    pub async fn create_claim(&self) -> Result<()> {
        self.on_volume(r#"mkdir --mode=777 "$1""#, "")?;
        let (modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
        let volume = json!({
            "metadata": {"name": self.namespace},
            "spec": {
                "accessModes": modes,
                "capacity": size,
                "claimRef": {"namespace": self.namespace, "name": NAME},
                "hostPath": {"path": self.folder()},
            },
        });
        api::create(&Api::<PersistentVolume>::all(self.client.clone()), volume).await?;
        let claim = json!({
            "metadata": {"name": NAME},
            "spec": {
                "accessModes": modes,
                "storageClassName": "",
                "volumeName": self.namespace,
                "resources": {"requests": size},
            },
        });
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &self.namespace);
        api::create(&claims, claim).await.map(drop)
    }

    pub async fn remove_volume(&self) -> Result<()> {
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        api::delete(&volumes, &self.namespace).await?;
        self.on_volume(r#"rm -rf "$1""#, "")
    }

    pub async fn remove_workers(&self) -> Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let (how, all) = (DeleteParams::default(), ListParams::default());
        pods.delete_collection(&how, &all).await?;
        Ok(())
    }

    pub async fn limit_new_pods(&self, cpu: &str) -> Result<()> {
        let ranges = Api::<LimitRange>::namespaced(self.client.clone(), &self.namespace);
        api::delete(&ranges, NAME).await?;
        let limits = json!([{"type": "Container", "default": {"cpu": cpu}}]);
        let range = json!({"metadata": {"name": NAME}, "spec": {"limits": limits}});
        api::create(&ranges, range).await?;
        tokio::time::sleep(ADMISSION_LAG).await;
        Ok(())
    }

    /// Runs a batch on these GPUs. Every request must be answered, with no failure on the way.
    #[expect(clippy::cast_precision_loss, reason = "a job's size is far below 2^52")]
    pub async fn run(&self, name: &str, requests: u32, gpus: &[String]) -> Result<Run> {
        self.on_volume(&format!(r#"cat >"$1/{name}""#), &super::input(requests))?;
        let jobs = Api::<InferenceJob>::namespaced(self.client.clone(), &self.namespace);
        let mut versions = api::watch(jobs.clone(), &format!("metadata.name={name}")).await?;
        let spec = json!({
            "model": {"uri": format!("hf://{}/tiny", self.namespace)},
            "input": {"uri": format!("pvc://{NAME}/{name}")},
            "output": {"uri": format!("pvc://{NAME}/{name}.out")},
            "parallelism": gpus.len(),
            "placement": {"gpus": gpus},
        });
        let started = Instant::now();
        api::create(&jobs, json!({"metadata": {"name": name}, "spec": spec})).await?;
        let (mut largest_bytes, mut workers) = (0, BTreeSet::new());
        let status = loop {
            let job = versions.try_next().await?.context("a watch ended")?;
            largest_bytes = largest_bytes.max(serde_json::to_vec(&job)?.len());
            workers.extend(job.attempts().iter().map(|attempt| attempt.worker.clone()));
            if let Some(attempt) = job.attempts().iter().find(|attempt| attempt.has_failed()) {
                bail!("an attempt failed: {attempt:#?}");
            }
            match job.phase() {
                Phase::Failed => bail!("a job failed: {:#?}", job.condition(condition::FAILED)),
                Phase::Succeeded => break job.status.unwrap_or_default(),
                _ => {}
            }
        };
        let answered = status.requests.completed;
        ensure!(
            answered == u64::from(requests),
            "{answered} of {requests} were answered"
        );
        Ok(Run {
            seconds: started.elapsed().as_secs_f64(),
            engine_speed: f64::from(requests) / status.usage.gpu_seconds,
            largest_bytes: largest_bytes as f64,
            workers,
        })
    }

    /// Both nodes mount one folder at `/volumes`.
    fn folder(&self) -> String {
        format!("/volumes/{}", self.namespace)
    }

    /// Runs a script on a node, with the volume's folder as `$1`.
    fn on_volume(&self, script: &str, input: &str) -> Result<()> {
        let mut docker = Command::new("docker")
            .args(["exec", "--interactive", &self.node])
            .args(["sh", "-c", script, "sh", &self.folder()])
            .stdin(Stdio::piped())
            .spawn()
            .context("cannot run docker")?;
        if let Some(mut stdin) = docker.stdin.take() {
            stdin.write_all(input.as_bytes())?;
        }
        ensure!(docker.wait()?.success(), "{script} failed on {}", self.node);
        Ok(())
    }
}
