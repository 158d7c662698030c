//! The watches, as one stream of changes.

use std::fmt::Debug;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::core::DeserializeGuard;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use warmset_crds::{Gpu, InferenceJob, InferenceTask};

use crate::table::id;
use crate::world::{Change, Delta};
use crate::{template, worker};

/// A page of finished jobs with full results must fit the operator's memory.
const JOBS_PER_PAGE: u32 = 50;

/// Never ends: a watch that breaks is started again, after a back-off.
pub fn changes(client: &Client) -> BoxStream<'static, Change> {
    let all = watcher::Config::default;
    let workers = all().labels(&template::selector());
    stream::select_all([
        watch(client, all().page_size(JOBS_PER_PAGE), Change::Job),
        watch(client, all(), Change::Task),
        watch(client, all(), Change::Gpu),
        watch(client, workers, Change::Pod),
        watch(client, all(), Change::Node),
    ])
    .boxed()
}

/// A kind that the operator watches.
pub trait Watched: Resource<DynamicType = ()> + Sized {
    /// The object without the bulk that no decision reads, or `None` if it is as good as gone.
    fn essentials(self) -> Option<Self> {
        Some(self)
    }
}

impl Watched for InferenceJob {
    fn essentials(mut self) -> Option<Self> {
        // `kubectl apply` keeps a second copy of the prompts here.
        self.metadata.annotations = None;
        (self.metadata.deletion_timestamp.is_none() && !self.phase().is_finished()).then_some(self)
    }
}

impl Watched for InferenceTask {}

impl Watched for Gpu {}

impl Watched for Pod {
    fn essentials(self) -> Option<Self> {
        worker::gpu_of(&self).is_some().then_some(self)
    }
}

impl Watched for Node {
    fn essentials(mut self) -> Option<Self> {
        self.metadata.annotations = None;
        if let Some(status) = &mut self.status {
            status.images = None;
        }
        Some(self)
    }
}

fn watch<K>(
    client: &Client,
    config: watcher::Config,
    change: fn(Delta<K>) -> Change,
) -> BoxStream<'static, Change>
where
    K: Watched + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let mut translator = Translator::default();
    watcher(Api::<DeserializeGuard<K>>::all(client.clone()), config)
        .default_backoff()
        .filter_map(move |event| {
            let event = event.inspect_err(|error| {
                tracing::warn!(
                    "cannot watch {}, and will try again: {error}",
                    K::plural(&())
                );
            });
            future::ready(event.ok().and_then(|event| translator.translate(event)))
        })
        .map(change)
        .boxed()
}

/// Turns a watcher's events into deltas, holding a list back until it is whole.
pub struct Translator<K> {
    listed: Vec<Arc<K>>,
}

impl<K> Default for Translator<K> {
    fn default() -> Self {
        Self { listed: Vec::new() }
    }
}

impl<K: Watched> Translator<K> {
    pub fn translate(&mut self, event: watcher::Event<DeserializeGuard<K>>) -> Option<Delta<K>> {
        match event {
            watcher::Event::Init => self.listed.clear(),
            watcher::Event::InitApply(object) => self.listed.extend(admit(object)),
            watcher::Event::InitDone => return Some(Delta::List(std::mem::take(&mut self.listed))),
            watcher::Event::Apply(object) => {
                let removal = removal(&object);
                return Some(admit(object).map_or(removal, Delta::Upsert));
            }
            watcher::Event::Delete(object) => return Some(removal(&object)),
        }
        None
    }
}

fn removal<K: Resource>(object: &DeserializeGuard<K>) -> Delta<K> {
    let (namespace, name) = id(object);
    Delta::Remove {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
    }
}

fn admit<K: Watched>(object: DeserializeGuard<K>) -> Option<Arc<K>> {
    if object.0.is_err() {
        // The decoder's own message may quote a prompt.
        let (namespace, name) = id(&object);
        tracing::warn!(
            "ignoring {} {namespace}/{name}, which this release cannot read: \
             the definitions and the operator must come from one release",
            K::kind(&())
        );
    }
    let mut object = object.0.ok()?.essentials()?;
    object.meta_mut().managed_fields = None;
    Some(Arc::new(object))
}
