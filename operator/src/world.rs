//! All that the operator knows: what the watches have shown, and what it has written since.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Resource;
use warmset_core::Failure;
use warmset_crds::{Gpu, InferenceJob, InferenceTask};

use crate::ledger::Ledger;
use crate::table::{Id, Table, id};
use crate::worker;
use crate::write::{Kind, Target, Write};

/// How long the hints that no object stores are kept.
const HINT_MEMORY: SignedDuration = SignedDuration::from_hours(1);

pub enum Change {
    Job(Delta<InferenceJob>),
    Task(Delta<InferenceTask>),
    Gpu(Delta<Gpu>),
    Pod(Delta<Pod>),
    Node(Delta<Node>),
}

pub enum Delta<K> {
    Upsert(Arc<K>),
    Remove {
        namespace: String,
        name: String,
    },
    /// Every object of the kind, when a watch starts or starts again.
    List(Vec<Arc<K>>),
}

pub struct Cached<K> {
    pub object: Arc<K>,
    pub first_seen: Timestamp,
    pub last_changed: Timestamp,
}

pub struct Cache<K> {
    table: Table<Cached<K>>,
    listed: bool,
}

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self {
            table: Table::default(),
            listed: false,
        }
    }
}

impl<K: Resource> Cache<K> {
    pub fn get(&self, id: Id) -> Option<&Arc<K>> {
        self.table.get(id).map(|cached| &cached.object)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cached<K>> {
        self.table.values()
    }

    /// Calls `changed` for each object that differs, with its last state if it has gone.
    fn apply(&mut self, delta: Delta<K>, now: Timestamp, mut changed: impl FnMut(Id, Option<&K>)) {
        match delta {
            Delta::Upsert(object) => {
                let old = self.table.remove(id(&*object));
                self.put(&object, old, now, &mut changed);
            }
            Delta::Remove { namespace, name } => {
                let old = self.table.remove((&namespace, &name));
                changed((&namespace, &name), old.as_ref().map(|old| &*old.object));
            }
            Delta::List(objects) => {
                let mut unlisted = std::mem::take(&mut self.table);
                for object in objects {
                    self.put(&object, unlisted.remove(id(&*object)), now, &mut changed);
                }
                for Cached { object, .. } in unlisted.values() {
                    changed(id(&**object), Some(object));
                }
                self.listed = true;
            }
        }
    }

    fn put(
        &mut self,
        object: &Arc<K>,
        old: Option<Cached<K>>,
        now: Timestamp,
        changed: &mut impl FnMut(Id, Option<&K>),
    ) {
        let meta = object.meta();
        let cached = match old.filter(|old| old.object.meta().uid == meta.uid) {
            Some(old) if old.object.meta().resource_version == meta.resource_version => old,
            old => {
                changed(id(&**object), None);
                Cached {
                    object: object.clone(),
                    first_seen: old.map_or(now, |old| old.first_seen),
                    last_changed: now,
                }
            }
        };
        self.table.insert(id(&**object), cached);
    }
}

#[derive(Default)]
pub struct World {
    /// Only the unfinished.
    pub jobs: Cache<InferenceJob>,
    pub tasks: Cache<InferenceTask>,
    pub gpus: Cache<Gpu>,
    /// Only workers.
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    pub ledger: Ledger,
    /// How each worker that has lately gone ended, and when. A hint: a restart loses it.
    departed: Table<(Failure, Timestamp)>,
    /// When each namespace was last given a GPU. Also a hint.
    pub last_served: HashMap<String, Timestamp>,
}

impl World {
    pub fn apply(&mut self, change: Change, now: Timestamp) {
        let mut confirm = |kind, id: Id| self.ledger.confirm(&Target::new(kind, id));
        match change {
            Change::Job(delta) => self.jobs.apply(delta, now, |id, _| confirm(Kind::Job, id)),
            Change::Task(delta) => self
                .tasks
                .apply(delta, now, |id, _| confirm(Kind::Task, id)),
            Change::Gpu(delta) => self.gpus.apply(delta, now, |id, _| confirm(Kind::Gpu, id)),
            Change::Node(delta) => self.nodes.apply(delta, now, |_, _| {}),
            Change::Pod(delta) => self.pods.apply(delta, now, |id, gone| {
                confirm(Kind::Pod, id);
                if let Some(pod) = gone {
                    self.departed.insert(id, (worker::last_word(pod), now));
                }
            }),
        }
    }

    /// Records a write that is about to be made.
    pub fn begin(&mut self, write: Write, now: Timestamp) -> Arc<Write> {
        if let Write::CreateTask(task) = &write {
            self.last_served.insert(id(&**task).0.to_owned(), now);
        }
        let write = Arc::new(write);
        self.ledger.begin(write.clone());
        write
    }

    pub fn departure(&self, pod: Id) -> Option<&Failure> {
        self.departed.get(pod).map(|(failure, _)| failure)
    }

    /// Until every kind is listed, an object's absence means nothing.
    pub fn is_listed(&self) -> bool {
        self.jobs.listed
            && self.tasks.listed
            && self.gpus.listed
            && self.pods.listed
            && self.nodes.listed
    }

    /// Whether no job and no write is waiting for a time to come.
    pub fn is_quiet(&self) -> bool {
        self.jobs.table.is_empty() && self.ledger.is_empty()
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        let oldest = now - HINT_MEMORY;
        self.ledger.forget_old(now);
        self.departed.retain(|&(_, at)| at > oldest);
        self.last_served.retain(|_, at| *at > oldest);
    }
}
