//! The peer: a `batch/v1` Job that runs `warmset-worker batch`, with nothing to pull or download.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::stream::BoxStream;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use kube::api::{ListParams, LogParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use warmset_crds::InferenceJob;

use super::job::{MODEL, Timing};
use super::ours::first;
use crate::api;

/// Where the plugin keeps each namespace's models, with the chart's default values.
const NODE_CACHES: &str = "/var/lib/warmset/v1/caches";
/// What the worker logs as soon as it has written its one answer.
const ANSWERED: &str = "1 answered and 0 failed";

pub struct BatchJobs {
    api: Api<Job>,
    pods: Api<Pod>,
    jobs: BoxStream<'static, watcher::Result<Job>>,
    pod_spec: Value,
    made: u32,
}

impl BatchJobs {
    /// Jobs with the node, the image, the memory and the model's files of the worker that ran `job`.
    pub async fn beside(client: &Client, job: &InferenceJob) -> Result<Self> {
        let namespace = job.namespace().unwrap_or_default();
        let request = json!({"custom_id": "1", "url": "/v1/chat/completions", "body": {
            "messages": [{"role": "user", "content": api::PROMPT}],
            "max_tokens": 1,
            "temperature": 0,
        }});
        let input =
            json!({"metadata": {"name": "input"}, "data": {"in.jsonl": request.to_string()}});
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
        api::create(&config_maps, input).await?;

        let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
        let attempt = job.attempts().last().context("the job has no attempt")?;
        let worker = serde_json::to_value(pods.get(&attempt.worker).await?.spec)?;
        let model = job.status.as_ref().and_then(|status| status.model.as_ref());
        let revision = model.and_then(|model| model.revision.as_ref());
        let revision = revision.context("the job names no revision")?;
        let owner = Api::<Namespace>::all(client.clone())
            .get(&namespace)
            .await?;
        let uid = owner.uid().context("the namespace has no UID")?;
        let cache = format!("{NODE_CACHES}/{namespace}.{uid}");
        let api = Api::namespaced(client.clone(), &namespace);
        Ok(Self {
            jobs: api::watch(api.clone(), "").await?,
            api,
            pods,
            pod_spec: pod_spec(&worker, &cache, revision),
            made: 0,
        })
    }

    /// The first token counts as there when the worker logs it: the node shares this clock.
    pub async fn time_one(&mut self) -> Result<Timing> {
        self.made += 1;
        let name = format!("batch-{}", self.made);
        let spec = json!({"backoffLimit": 0, "template": {"spec": self.pod_spec}});
        let (started, started_at) = (Instant::now(), Timestamp::now());
        let created = api::create(&self.api, json!({"metadata": {"name": name}, "spec": spec}));
        let ended = first(&mut self.jobs, started, |job| {
            Ok(job.name_any() == name && (is(job, "Complete") || is(job, "Failed")))
        });
        let (_, (job, end)) = tokio::try_join!(created, ended)?;

        let log = self.log(&name).await?;
        ensure!(is(&job, "Complete"), "a Job failed:\n{log}");
        let line = log.lines().find(|line| line.contains(ANSWERED));
        let stamp = line.and_then(|line| line.split(' ').next());
        let stamp = stamp.with_context(|| format!("a Job gave no answer:\n{log}"))?;
        let first_token = started_at.duration_until(stamp.parse()?).try_into()?;
        Ok(Timing { first_token, end })
    }

    async fn log(&self, job: &str) -> Result<String> {
        let own = ListParams::default().labels(&format!("job-name={job}"));
        let pod = self.pods.list(&own).await?.items.pop();
        let params = LogParams {
            timestamps: true,
            ..LogParams::default()
        };
        let pod = pod.context("a Job has no pod")?.name_any();
        Ok(self.pods.logs(&pod, &params).await?)
    }
}

fn is(job: &Job, condition: &str) -> bool {
    let conditions = job.status.iter().flat_map(|status| &status.conditions);
    (conditions.flatten()).any(|own| own.type_ == condition && own.status == "True")
}

fn pod_spec(worker: &Value, cache: &str, revision: &str) -> Value {
    let container = &worker["containers"][0];
    let resources = &container["resources"];
    json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "nodeSelector": {"kubernetes.io/hostname": worker["nodeName"]},
        "securityContext": worker["securityContext"],
        "containers": [{
            "name": "batch",
            "image": container["image"],
            "imagePullPolicy": "Never",
            // The test images have no /tmp.
            "env": [{"name": "TMPDIR", "value": "/output"}],
            "args": [
                "batch",
                "--device=cpu",
                format!("--model=/cache/v1/{MODEL}/snapshots/{revision}"),
                "--input=/input/in.jsonl",
                "--output=/output/out.jsonl",
            ],
            "resources": {
                "requests": {"cpu": resources["requests"]["cpu"]},
                "limits": {"memory": resources["limits"]["memory"]},
            },
            "volumeMounts": [
                {"name": "cache", "mountPath": "/cache", "readOnly": true},
                {"name": "input", "mountPath": "/input"},
                {"name": "output", "mountPath": "/output"},
            ],
        }],
        "volumes": [
            {"name": "cache", "hostPath": {"path": cache}},
            {"name": "input", "configMap": {"name": "input"}},
            {"name": "output", "emptyDir": {"medium": "Memory"}},
        ],
    })
}
