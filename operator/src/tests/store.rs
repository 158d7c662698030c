//! One kind in the model of the API server: versions, UIDs, and watches that lag.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;

use crate::cache::store::Delta;
use crate::cache::table::Table;
use crate::cache::transform::Watched;
use crate::cache::watch::Translator;
use crate::executor::write::Outcome;
use crate::meta::{Id, id};

pub struct Store<K> {
    objects: Table<K>,
    /// Every change so far. A watch is a position in it.
    changes: Vec<Event<DeserializeGuard<K>>>,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self {
            objects: Table::default(),
            changes: Vec::new(),
        }
    }
}

impl<K: Watched + Clone + PartialEq> Store<K> {
    pub fn get(&self, id: Id) -> Option<&K> {
        self.objects.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &K> {
        self.objects.values()
    }

    pub fn all(&self) -> Vec<K> {
        self.iter().cloned().collect()
    }

    pub fn version(&self) -> usize {
        self.changes.len()
    }

    pub fn create(&mut self, mut object: K, now: Timestamp) -> Outcome {
        if self.get(id(&object)).is_some() {
            return Outcome::Stale;
        }
        object.meta_mut().uid = Some(format!("{}-{}", K::kind(&()), self.version()));
        object.meta_mut().creation_timestamp = Some(Time(now));
        self.save(object)
    }

    /// Adds objects that already have their UIDs and creation times.
    pub fn restore(&mut self, objects: impl IntoIterator<Item = K>) {
        for object in objects {
            self.save(object);
        }
    }

    pub fn edit(&mut self, id: Id, change: impl FnOnce(&mut K)) -> Outcome {
        let Some(old) = self.get(id) else {
            return Outcome::Stale;
        };
        let mut new = old.clone();
        change(&mut new);
        if new == *old {
            return Outcome::Written;
        }
        self.save(new)
    }

    /// Edits only the version that the writer saw.
    pub fn swap(&mut self, seen: &K, change: impl FnOnce(&mut K)) -> Outcome {
        match self.get(id(seen)) {
            Some(now) if now.meta().resource_version == seen.meta().resource_version => {
                self.edit(id(seen), change)
            }
            _ => Outcome::Stale,
        }
    }

    /// The object that has the UID of `seen`.
    pub fn same(&self, seen: &K) -> Option<&K> {
        (self.get(id(seen))).filter(|now| now.meta().uid == seen.meta().uid)
    }

    pub fn remove(&mut self, id: Id) -> Outcome {
        let Some(object) = self.objects.remove(id) else {
            return Outcome::Stale;
        };
        (self.changes).push(Event::Delete(DeserializeGuard(Ok(object))));
        Outcome::Written
    }

    fn save(&mut self, mut object: K) -> Outcome {
        object.meta_mut().resource_version = Some(self.version().to_string());
        self.objects.insert(id(&object), object.clone());
        self.send(DeserializeGuard(Ok(object)));
        Outcome::Written
    }

    pub fn send(&mut self, object: DeserializeGuard<K>) {
        self.changes.push(Event::Apply(object));
    }

    /// The watch breaks: what it had not shown is lost, and it lists again.
    pub fn relist(&self, watch: &mut usize) -> Delta<K> {
        *watch = self.version();
        let objects = self.iter().cloned().filter_map(K::transform);
        Delta::List(objects.map(Arc::new).collect())
    }

    pub fn next_delta(&self, watch: &mut usize) -> Option<Delta<K>> {
        let change = self.changes.get(*watch)?.clone();
        *watch += 1;
        Translator::default().translate(change)
    }
}
