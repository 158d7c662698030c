//! Single requests to the API server.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{Namespace, Node};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::{debug, info, warn};
use warmset_crds::{DRA_DRIVER, Gpu, InferenceJob, InferenceTask, on_node};

use super::lookup::{Claims, Leases, Namespaces};
use super::write::{Outcome, Write};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// An API client for one node's objects.
#[derive(Clone)]
pub struct Client {
    pub(super) kube: kube::Client,
    pub(super) node: String,
}

impl Client {
    pub fn new(kube: kube::Client, node: String) -> Self {
        Self { kube, node }
    }

    /// Records an Event for `kubectl describe node`. It only repeats the log, so it is tried once.
    pub async fn warn_node(self, reason: &str, message: String) {
        let event = Event {
            type_: EventType::Warning,
            reason: reason.to_owned(),
            note: Some(message),
            action: "Advertise".to_owned(),
            secondary: None,
        };
        // A recorder that is reused patches repeated Events, and the plugin may only create them.
        let recorder = Recorder::new(self.kube.clone(), "warmset-device-plugin".to_owned().into());
        let record = async {
            let node = self.all::<Node>().get_metadata(&self.node).await?;
            recorder.publish(&event, &node.object_ref(&())).await
        };
        if let Err(error) = record.await {
            warn!("cannot record an Event: {error}");
        }
    }

    /// Whether the API server confirms that the task's job has been deleted. An error counts as no.
    pub async fn is_job_deleted(&self, task: &InferenceTask) -> bool {
        let Some(owner) = task.job() else {
            return false;
        };
        let jobs = Api::<InferenceJob>::namespaced(self.kube.clone(), task.worker().0);
        let reply = timeout(REQUEST_TIMEOUT, jobs.get_metadata(&owner.name)).await;
        reply.is_ok_and(|reply| shows_deletion(reply.map(|job| job.metadata), owner))
    }

    /// Tries `write` once.
    pub async fn write(&self, slot: u32, write: &Write) -> Outcome {
        let error = match with_timeout(self.send(slot, write)).await {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        let code = match error.downcast_ref() {
            Some(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        };
        match code {
            // The object has changed or gone, and the watch is about to say so.
            Some(404 | 409) if !matches!(write, Write::CreateGpu) => {
                debug!("cannot {write}: {error}");
            }
            // The server's message may quote a model's answer, so it stays out of the log.
            Some(code @ (400 | 413 | 422)) if matches!(write, Write::TaskStatus(..)) => {
                warn!("cannot {write}: the API server refused it with status {code}");
                return Outcome::Refused;
            }
            _ => warn!("cannot {write}: {error}"),
        }
        Outcome::Failed
    }

    async fn send(&self, slot: u32, write: &Write) -> kube::Result<Outcome> {
        match write {
            Write::CreateGpu => {
                // This is read each time, since a node that was deleted and has joined again has a new UID.
                let node = self.all::<Node>().get_metadata(&self.node).await?;
                let mut gpu = Gpu::in_slot(&self.node, slot);
                gpu.owner_references_mut().extend(node.owner_ref(&()));
                self.all().create(&PostParams::default(), &gpu).await?;
                info!(gpu = gpu.name_any(), "created the Gpu");
                Ok(Outcome::Done)
            }
            Write::DeleteGpu(gpu) => {
                let only_this_one = DeleteParams::background().preconditions(Preconditions {
                    uid: gpu.uid(),
                    resource_version: gpu.resource_version(),
                });
                (self.all::<Gpu>().delete(&gpu.name_any(), &only_this_one)).await?;
                info!(gpu = gpu.name_any(), "deleted the Gpu of a former device");
                Ok(Outcome::Done)
            }
            Write::GpuStatus(gpu, status) => {
                (replace_status(self.all(), &**gpu, status).await).map(Outcome::Gpu)
            }
            Write::TaskStatus(task, report) => {
                let api = Api::namespaced(self.kube.clone(), task.worker().0);
                (replace_status(api, &**task, report).await).map(Outcome::Task)
            }
        }
    }

    /// The version in which the cluster prefers to serve an API group, if it serves it at all.
    pub(super) async fn preferred_version(&self, group: &str) -> anyhow::Result<Option<String>> {
        let groups = with_timeout(self.kube.list_api_groups()).await?.groups;
        let group = groups.into_iter().find(|it| it.name == group);
        Ok(group.and_then(|it| Some(it.preferred_version?.version)))
    }

    pub(super) fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.kube.clone())
    }
}

fn shows_deletion(reply: kube::Result<ObjectMeta>, owner: &OwnerReference) -> bool {
    match reply {
        Ok(job) => job.uid.is_some_and(|uid| uid != owner.uid) || job.deletion_timestamp.is_some(),
        // A proxy, or a server that does not serve the kind yet, also answers 404, but names no job.
        Err(kube::Error::Api(status)) if status.code == 404 => {
            (status.details).is_some_and(|details| details.name == owner.name)
        }
        Err(error) => {
            warn!("cannot tell whether the job {} exists: {error}", owner.name);
            false
        }
    }
}

/// The write is conditional on the version of `object`, so one that timed out cannot land after a
/// later one. The server ignores the spec here, so it is not sent.
async fn replace_status<K>(api: Api<K>, object: &K, status: &impl Serialize) -> kube::Result<Arc<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let name = object.name_any();
    let body = serde_json::json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": {"name": name, "resourceVersion": object.resource_version()},
        "status": status,
    });
    let params = PostParams::default();
    let stored = api.replace_subresource("status", &name, &params, &body);
    stored.await.map(Arc::new)
}

async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let reply = timeout(REQUEST_TIMEOUT, request).await;
    Ok(reply.context("the API server did not reply in time")??)
}

impl Leases for Client {
    async fn current_gpus(&self) -> anyhow::Result<Vec<Gpu>> {
        let params = ListParams::default().fields(&on_node(&self.node));
        Ok(with_timeout(self.all().list(&params)).await?.items)
    }
}

impl Namespaces for Client {
    async fn uid(&self, name: &str) -> anyhow::Result<Option<String>> {
        let namespace = with_timeout(self.all::<Namespace>().get_metadata_opt(name)).await?;
        Ok(namespace.and_then(|namespace| namespace.metadata.uid))
    }
}

impl Claims for Client {
    async fn has_admin_access(&self, namespace: &str, name: &str) -> anyhow::Result<bool> {
        let claims = Api::<ResourceClaim>::namespaced(self.kube.clone(), namespace);
        let claim = with_timeout(claims.get_opt(name)).await?;
        let results = claim.and_then(|claim| claim.status?.allocation?.devices?.results);
        Ok(results.is_some_and(|results| {
            let mut gpus = results.iter().filter(|it| it.driver == DRA_DRIVER);
            gpus.all(|it| it.admin_access == Some(true))
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_job_counts_as_deleted_only_if_the_api_server_itself_says_so() {
        let owner = OwnerReference {
            name: "job".to_owned(),
            uid: "1".to_owned(),
            ..OwnerReference::default()
        };
        let found = |job: Value| shows_deletion(Ok(from_value(job).unwrap()), &owner);
        assert!(!found(json!({"uid": "1"})));
        assert!(found(json!({"uid": "2"})));
        assert!(found(
            json!({"uid": "1", "deletionTimestamp": "2030-01-01T00:00:00Z"})
        ));

        let refused = |status: Value| {
            shows_deletion(Err(kube::Error::Api(from_value(status).unwrap())), &owner)
        };
        assert!(refused(json!({"code": 404, "details": {"name": "job"}})));
        assert!(!refused(json!({"code": 404, "details": {}})));
        assert!(!refused(json!({"code": 403, "details": {"name": "job"}})));
    }
}
