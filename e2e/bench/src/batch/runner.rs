//! A namespace with a PVC that both of kind's nodes reach, and the jobs that run in it.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{LimitRange, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use warmset_crds::{Gpu, InferenceJob, Phase, condition};

use super::input::input;
use crate::api;

const NAME: &str = "data";
/// The API server's admission reads limit ranges from a cache.
const ADMISSION_LAG: Duration = Duration::from_secs(1);

pub struct Runner {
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
    pub completion_tokens: u64,
    pub largest_bytes: f64,
    pub workers: BTreeSet<String>,
}

impl Runner {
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

    pub async fn create_pvc(&self) -> Result<()> {
        self.on_node(r#"mkdir --mode=777 "$1""#, "")?;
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
        let pvc = json!({
            "metadata": {"name": NAME},
            "spec": {
                "accessModes": modes,
                "storageClassName": "",
                "volumeName": self.namespace,
                "resources": {"requests": size},
            },
        });
        let pvcs = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &self.namespace);
        api::create(&pvcs, pvc).await.map(drop)
    }

    pub async fn remove_volume(&self) -> Result<()> {
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        api::delete(&volumes, &self.namespace).await?;
        self.on_node(r#"rm -rf "$1""#, "").map(drop)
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

    /// Copies a file of this machine to the PVC, and returns its URI.
    pub fn put(&self, file: &Path, name: &str) -> Result<String> {
        self.on_node(&format!(r#"cat >"$1/{name}""#), fs::read(file)?)?;
        Ok(format!("pvc://{NAME}/{name}"))
    }

    /// Runs a batch of the tiny model on these GPUs.
    pub async fn run(&self, name: &str, requests: u32, gpus: &[String]) -> Result<Run> {
        let spec = json!({"model": {"uri": format!("hf://{}/tiny", self.namespace)}});
        self.run_as(spec, name, &input(requests), gpus).await
    }

    /// Completes the spec, and runs it. Every request must be answered, with no failure on the way.
    #[expect(clippy::cast_precision_loss, reason = "sizes are far below 2^52")]
    pub async fn run_as(
        &self,
        mut spec: Value,
        name: &str,
        input: &str,
        gpus: &[String],
    ) -> Result<Run> {
        let requests = input.lines().count() as u64;
        self.on_node(&format!(r#"cat >"$1/{name}""#), input)?;
        let jobs = Api::<InferenceJob>::namespaced(self.client.clone(), &self.namespace);
        let mut versions = api::watch(jobs.clone(), &format!("metadata.name={name}")).await?;
        spec["input"] = json!({"uri": format!("pvc://{NAME}/{name}")});
        spec["output"] = json!({"uri": format!("pvc://{NAME}/{name}.out")});
        spec["parallelism"] = json!(gpus.len());
        spec["placement"] = json!({"gpus": gpus});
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
            answered == requests,
            "{answered} of {requests} were answered"
        );
        Ok(Run {
            seconds: started.elapsed().as_secs_f64(),
            engine_speed: requests as f64 / status.usage.gpu_seconds,
            completion_tokens: status.usage.completion_tokens,
            largest_bytes: largest_bytes as f64,
            workers,
        })
    }

    /// Both nodes mount one folder at `/volumes`.
    fn folder(&self) -> String {
        format!("/volumes/{}", self.namespace)
    }

    /// Runs a script on the first GPU's node, with the volume's folder as `$1`. Returns what it prints.
    pub fn on_node(&self, script: &str, input: impl AsRef<[u8]>) -> Result<String> {
        let mut docker = Command::new("docker")
            .args(["exec", "--interactive", &self.node])
            .args(["sh", "-c", script, "sh", &self.folder()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run docker")?;
        if let Some(mut stdin) = docker.stdin.take() {
            stdin.write_all(input.as_ref())?;
        }
        let output = docker.wait_with_output()?;
        ensure!(output.status.success(), "{script} failed on {}", self.node);
        Ok(String::from_utf8(output.stdout)?)
    }
}
