//! Fake nodes and their work: the objects that kubelets, plugins and users would have written.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use warmset_crds::{Gpu, InferenceJob, InferenceTask, gpu_resource};

use super::shape::{self, GPUS_PER_NODE, MODEL_BYTES, RESIDENT_MODELS};
use crate::api::{self, Object};

const WRITES_IN_FLIGHT: usize = 32;

/// A job to create.
pub struct Order {
    namespace: String,
    model: String,
}

/// Each job has a model of its own. One that shared a model would rightly wait for the GPU that is
/// loading it, and on a fake node that load never ends.
pub fn orders(count: u32) -> impl Iterator<Item = Order> {
    (0..count).map(|job| Order {
        namespace: shape::namespace(job),
        model: shape::model(job),
    })
}

/// Creates the namespaces, and nodes that offer their GPUs under both Warmset's and NVIDIA's names.
pub async fn create_nodes(client: &Client, gpus: u32) -> Result<()> {
    let namespaces = Api::<Namespace>::all(client.clone());
    for_each(0..shape::NAMESPACES, async |index| {
        let metadata = json!({"name": shape::namespace(index)});
        api::create(&namespaces, json!({"metadata": metadata})).await
    })
    .await?;

    let nodes = Api::<Node>::all(client.clone());
    for_each(0..gpus.div_ceil(GPUS_PER_NODE), async |index| {
        let mut offers = json!({"cpu": "128", "memory": "1Ti", "pods": "110"});
        offers["nvidia.com/gpu"] = GPUS_PER_NODE.to_string().into();
        for slot in 0..GPUS_PER_NODE {
            offers[gpu_resource(slot)] = "1".into();
        }
        let name = shape::node(index);
        let labels = json!({"kubernetes.io/hostname": name, "warmset.dev/enabled": "true"});
        let ready = json!({"type": "Ready", "status": "True"});
        let status = json!({"capacity": offers, "allocatable": offers, "conditions": [ready]});
        let metadata = json!({"name": name, "labels": labels});
        let node = json!({"metadata": metadata, "spec": {}, "status": status});
        api::create(&nodes, node).await
    })
    .await
}

pub async fn create_gpus(client: &Client, count: u32) -> Result<()> {
    let gpus = Api::<Gpu>::all(client.clone());
    for_each(0..count, async |index| {
        let node = index / GPUS_PER_NODE;
        let gpu = Gpu::in_slot(&shape::node(node), index % GPUS_PER_NODE);
        let gpu = api::create(&gpus, serde_json::to_value(gpu)?).await?;
        let product = shape::product(node);
        let (major, minor) = product.compute_capability;
        let status = json!({
            "uuid": format!("GPU-00000000-0000-0000-0000-{index:012}"),
            "product": product.name,
            "memory": {"totalBytes": product.memory_bytes, "freeBytes": product.memory_bytes},
            "computeCapability": format!("{major}.{minor}"),
            "maxResidentModels": RESIDENT_MODELS,
            "state": "Idle",
        });
        set_status(&gpus, &gpu.name_any(), status).await
    })
    .await
}

pub async fn create_jobs(client: &Client, orders: impl Iterator<Item = Order>) -> Result<()> {
    for_each(orders.enumerate(), async |(index, order)| {
        let jobs = Api::namespaced(client.clone(), &order.namespace);
        api::create_job(&jobs, &format!("job-{index}"), &order.model).await
    })
    .await
}

/// Creates pods for kube-scheduler, each of which asks for what a worker does.
pub async fn create_pods(client: &Client, count: u32) -> Result<()> {
    for_each(0..count, async |index| {
        let pods = Api::<Pod>::namespaced(client.clone(), &shape::namespace(index));
        let resources = json!({
            "requests": {"cpu": "100m"},
            "limits": {"memory": "4Gi", "nvidia.com/gpu": "1"},
        });
        let container = json!({"name": "job", "image": "job", "resources": resources});
        let metadata = json!({"name": format!("pod-{index}")});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container]}});
        api::create(&pods, pod).await
    })
    .await
}

/// Makes each job's worker a running, idle one that holds the job's model, and deletes the job.
/// Returns an order like each of those jobs. The operator must not be running.
pub async fn warm_the_workers(client: &Client) -> Result<Vec<Order>> {
    let tasks = Api::<InferenceTask>::all(client.clone());
    let tasks = tasks.list(&ListParams::default()).await?.items;
    let by_gpu: BTreeMap<_, _> = tasks.iter().map(|t| (&t.spec.gpus[0], t)).collect();
    let gpus = Api::<Gpu>::all(client.clone());
    for_each(&by_gpu, async |(gpu, task)| {
        let holder = task.holder();
        let pods = Api::<Pod>::namespaced(client.clone(), &holder.namespace);
        let container = json!({
            "name": "worker", "image": "worker", "imageID": "", "ready": true, "restartCount": 0,
            "state": {"running": {"startedAt": jiff::Timestamp::now()}},
        });
        let running = json!({"phase": "Running", "containerStatuses": [container]});
        set_status(&pods, &holder.pod, running).await?;
        let model = json!({
            "uri": task.spec.work.model, "revision": "0".repeat(40),
            "tier": "Gpu", "bytes": MODEL_BYTES,
        });
        set_status(&gpus, gpu, json!({"residentModels": [model]})).await
    })
    .await?;

    for_each(0..shape::NAMESPACES, async |index| {
        clear::<InferenceJob>(client, &shape::namespace(index)).await?;
        clear::<InferenceTask>(client, &shape::namespace(index)).await
    })
    .await?;
    let orders = by_gpu.values().map(|task| Order {
        namespace: task.holder().namespace,
        model: task.spec.work.model.to_string(),
    });
    Ok(orders.collect())
}

async fn clear<K>(client: &Client, namespace: &str) -> Result<()>
where
    K: Object<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let (how, all) = Default::default();
    let objects = Api::<K>::namespaced(client.clone(), namespace);
    objects.delete_collection(&how, &all).await?;
    Ok(())
}

async fn set_status<K: Object>(api: &Api<K>, name: &str, status: Value) -> Result<()> {
    let patch = Patch::Merge(json!({"status": status}));
    let strict = PatchParams::default().validation_strict();
    api.patch_status(name, &strict, &patch).await?;
    Ok(())
}

async fn for_each<T, U>(
    items: impl IntoIterator<Item = T>,
    write: impl AsyncFn(T) -> Result<U>,
) -> Result<()> {
    let writes = stream::iter(items).map(|item| write(item));
    let written = writes.buffer_unordered(WRITES_IN_FLIGHT);
    written.try_for_each(async |_| Ok(())).await
}
