//! One kind in the model of the API server: versions, UIDs, and a watch that lags.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;

use crate::cache::Delta;
use crate::essentials::Watched;
use crate::ledger::Outcome;
use crate::table::{Id, id};
use crate::watch::Translator;

pub struct Store<K> {
    objects: BTreeMap<(String, String), K>,
    version: u64,
    unsent: VecDeque<Event<DeserializeGuard<K>>>,
    translator: Translator<K>,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            version: 0,
            unsent: VecDeque::new(),
            translator: Translator::default(),
        }
    }
}

fn key((namespace, name): Id) -> (String, String) {
    (namespace.to_owned(), name.to_owned())
}

impl<K: Watched + Clone + PartialEq> Store<K> {
    pub fn get(&self, id: Id) -> Option<&K> {
        self.objects.get(&key(id))
    }

    pub fn all(&self) -> Vec<K> {
        self.objects.values().cloned().collect()
    }

    pub fn create(&mut self, mut object: K, now: Timestamp) -> Outcome {
        if self.get(id(&object)).is_some() {
            return Outcome::Stale;
        }
        object.meta_mut().uid = Some(format!("{}-{}", K::kind(&()), self.version));
        object.meta_mut().creation_timestamp = Some(Time(now));
        self.save(object)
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
        let Some(object) = self.objects.remove(&key(id)) else {
            return Outcome::Stale;
        };
        (self.unsent).push_back(Event::Delete(DeserializeGuard(Ok(object))));
        Outcome::Written
    }

    fn save(&mut self, mut object: K) -> Outcome {
        self.version += 1;
        object.meta_mut().resource_version = Some(self.version.to_string());
        self.objects.insert(key(id(&object)), object.clone());
        self.send(DeserializeGuard(Ok(object)));
        Outcome::Written
    }

    pub fn send(&mut self, object: DeserializeGuard<K>) {
        self.unsent.push_back(Event::Apply(object));
    }

    /// The watch breaks: what it had not shown is lost, and it lists again.
    pub fn relist(&mut self) -> Delta<K> {
        self.unsent.clear();
        Delta::List(
            (self
                .all()
                .into_iter()
                .filter_map(K::essentials)
                .map(Arc::new))
            .collect(),
        )
    }

    pub fn next_delta(&mut self) -> Option<Delta<K>> {
        self.translator.translate(self.unsent.pop_front()?)
    }
}
