//! One kind in the model of the API server: versions, UIDs, and watches that lag.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::DeserializeGuard;
use kube::core::error_boundary::InvalidObject;
use kube::runtime::watcher::Event;

use crate::cache::store::Delta;
use crate::cache::table::Table;
use crate::cache::transform::Watched;
use crate::cache::watch::Translator;
use crate::executor::write::Outcome;
use crate::meta::{Id, id};

pub struct Store<K> {
    objects: Table<Arc<K>>,
    /// Every change so far. A watch is a position in it.
    changes: Vec<Event<Result<Arc<K>, InvalidObject>>>,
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
        self.shared(id).map(Arc::as_ref)
    }

    pub fn shared(&self, id: Id) -> Option<&Arc<K>> {
        self.objects.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &K> {
        self.iter_shared().map(Arc::as_ref)
    }

    pub fn iter_shared(&self) -> impl Iterator<Item = &Arc<K>> {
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
        self.changes.push(Event::Delete(Ok(object)));
        Outcome::Written
    }

    fn save(&mut self, mut object: K) -> Outcome {
        object.meta_mut().resource_version = Some(self.version().to_string());
        let object = Arc::new(object);
        self.objects.insert(id(&*object), object.clone());
        self.changes.push(Event::Apply(Ok(object)));
        Outcome::Written
    }

    pub fn send(&mut self, object: DeserializeGuard<K>) {
        self.changes.push(Event::Apply(object.0.map(Arc::new)));
    }

    /// The watch breaks: what it had not shown is lost, and it lists again.
    pub fn relist(&self, watch: &mut usize) -> Delta<K> {
        *watch = self.version();
        let objects = self.iter().cloned().filter_map(K::transform);
        Delta::List(objects.map(Arc::new).collect())
    }

    pub fn next_delta(&self, watch: &mut usize) -> Option<Delta<K>> {
        let copy =
            |object: &Result<_, _>| DeserializeGuard(object.clone().map(Arc::unwrap_or_clone));
        let change = match self.changes.get(*watch)? {
            Event::Apply(object) => Event::Apply(copy(object)),
            Event::Delete(object) => Event::Delete(copy(object)),
            _ => unreachable!("lists are not recorded"),
        };
        *watch += 1;
        Translator::default().translate(change)
    }
}
