//! The plugin's watches.

use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, future};
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::PartialObjectMeta;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;
use warmset_crds::{Allocation, Gpu, InferenceTask, on_node};

use super::client::Client;

/// The node's `Gpu` objects and tasks, as the watches last saw them.
pub struct Objects {
    pub node: String,
    gpus: Store<Gpu>,
    tasks: Store<InferenceTask>,
    /// Clone it to be woken by each change.
    pub changes: watch::Receiver<()>,
}

impl Objects {
    /// Starts the watches in `running`, and returns once both have listed everything. A slot that
    /// saw half of a list would cancel tasks that still exist.
    pub async fn watch(client: &Client, running: &mut JoinSet<Infallible>) -> anyhow::Result<Self> {
        let (notifier, changes) = watch::channel(());
        let objects = Self {
            node: client.node.clone(),
            gpus: reflect(client, running, notifier.clone()),
            tasks: reflect(client, running, notifier),
            changes,
        };
        objects.gpus.wait_until_ready().await?;
        objects.tasks.wait_until_ready().await?;
        Ok(objects)
    }

    /// The slots that have a `Gpu`.
    pub fn slots(&self) -> Vec<u32> {
        self.gpus.state().iter().map(|gpu| gpu.spec.slot).collect()
    }

    /// The mode that the `Gpu` objects show, if any of them has a status.
    pub fn allocation(&self) -> Option<Allocation> {
        let gpus = self.gpus.state();
        let modes = gpus.iter().filter(|gpu| gpu.status.is_some());
        // They differ if a change of mode was interrupted. Exclusive is the least safe to assume.
        (modes.map(|gpu| gpu.allocation())).max_by_key(|&mode| mode as u8)
    }

    pub fn gpu(&self, slot: u32) -> Option<Arc<Gpu>> {
        (self.gpus).get(&ObjectRef::new(&Gpu::name_for(&self.node, slot)))
    }

    pub fn tasks(&self) -> Vec<Arc<InferenceTask>> {
        self.tasks.state()
    }
}

/// Each version of the plugin's own Node.
pub fn watch_node(client: &Client) -> impl Stream<Item = Node> + use<> {
    let events = events(client, &format!("metadata.name={}", client.node));
    (events.applied_objects()).filter_map(|node| future::ready(node.ok()))
}

pub enum NamespaceEvent {
    Deleted(String),
    /// The watch has started again, so any namespace may have been deleted in the meantime.
    Relisted,
}

/// Watches the cluster's namespaces, and keeps none of them in memory.
pub fn watch_namespaces(client: &Client) -> impl Stream<Item = NamespaceEvent> + use<> {
    events::<PartialObjectMeta<Namespace>>(client, "").filter_map(|event| {
        future::ready(match event {
            Ok(watcher::Event::Delete(gone)) => Some(NamespaceEvent::Deleted(gone.name_any())),
            Ok(watcher::Event::InitDone) => Some(NamespaceEvent::Relisted),
            _ => None,
        })
    })
}

fn reflect<K>(
    client: &Client,
    running: &mut JoinSet<Infallible>,
    notifier: watch::Sender<()>,
) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = events(client, &on_node(&client.node)).reflect(writer);
    running.spawn(async move {
        (events.for_each(async |_| notifier.send_replace(()))).await;
        unreachable!("a watcher never ends")
    });
    store
}

/// An endless watch of the objects that match a field selector. It logs its errors and retries.
fn events<K>(
    client: &Client,
    fields: &str,
) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let events = watcher(client.all(), watcher::Config::default().fields(fields));
    (events.default_backoff()).inspect_err(|e| warn!("cannot watch {}: {e}", K::plural(&())))
}
