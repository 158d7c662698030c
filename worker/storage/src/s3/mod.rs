//! Objects in a bucket of any S3 server.

mod client;
mod draft;
mod http;
mod refusal;
mod settings;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use self::client::Client;
pub use self::draft::Draft;
use self::settings::{Identity, Settings};
use super::{Entry, Fault, Stat};
use crate::cancel::CancelToken;

/// The most keys in one page of a listing.
const PAGE_KEYS: usize = 1000;
/// So many keys can be deleted one by one within the time limit of a request.
const KEYS_IN_A_DELETE: usize = 200;

pub struct Buckets {
    settings: Settings,
    may_use_machine_role: bool,
    clients: Mutex<HashMap<String, Arc<Client>>>,
}

impl Buckets {
    pub fn new(
        environment: impl Iterator<Item = (String, String)>,
        may_use_machine_role: bool,
    ) -> Self {
        Self {
            settings: Settings::new(environment),
            may_use_machine_role,
            clients: Mutex::default(),
        }
    }

    pub fn place(&self, bucket: &str, key: &str) -> Result<Place, Fault> {
        if self.settings.identity() == Identity::Machine && !self.may_use_machine_role {
            return Err(refusal::node_role_forbidden());
        }
        let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if !clients.contains_key(bucket) {
            let client = Client::new(&self.settings, bucket)?;
            clients.insert(bucket.to_owned(), Arc::new(client));
        }
        Ok(Place {
            client: Arc::clone(&clients[bucket]),
            key: key.to_owned(),
        })
    }
}

#[derive(Clone)]
pub struct Place {
    client: Arc<Client>,
    key: String,
}

impl Place {
    pub fn join(&self, name: &str) -> Self {
        Self {
            client: Arc::clone(&self.client),
            key: format!("{}/{name}", self.key),
        }
    }

    pub fn parent(&self) -> Self {
        Self {
            client: Arc::clone(&self.client),
            key: self.key.rsplit_once('/').unwrap_or_default().0.to_owned(),
        }
    }

    /// The same for every name of one object, and different for every other object.
    pub fn address(&self) -> String {
        format!("{}/{}", self.client.address, self.key.trim_matches('/'))
    }

    pub fn stat(&self, cancel: &CancelToken) -> Result<Stat, Fault> {
        let (store, key) = (&self.client.store, self.key()?);
        Ok(stat(&self.client.call(cancel, || store.head(&key))?))
    }

    pub fn list(&self, cancel: &CancelToken) -> Result<Vec<Entry>, Fault> {
        let (store, key) = (&self.client.store, self.key()?);
        let listing = (self.client).call(cancel, || store.list_with_delimiter(Some(&key)))?;
        let entry = |object: &ObjectMeta| {
            Some(Entry {
                name: object.location.filename()?.to_owned(),
                stat: stat(object),
            })
        };
        // Consoles make an empty object to stand for the folder itself.
        let files = listing.objects.iter().filter(|file| file.location != key);
        Ok(files.filter_map(entry).collect())
    }

    pub fn list_deeply(&self, cancel: &CancelToken) -> Result<Vec<Entry>, Fault> {
        let (store, key) = (&self.client.store, self.key()?);
        let objects: Vec<_> =
            (self.client).call(cancel, || store.list(Some(&key)).try_collect())?;
        let entry = |object: &ObjectMeta| {
            let below = object.location.as_ref().strip_prefix(key.as_ref())?;
            let name = below.trim_start_matches('/').to_owned();
            let stat = stat(object);
            (!name.is_empty()).then_some(Entry { name, stat })
        };
        Ok(objects.iter().filter_map(entry).collect())
    }

    pub fn read(
        &self,
        expected: &Stat,
        bytes: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Bytes, Fault> {
        let (store, key) = (&self.client.store, self.key()?);
        let (found, block) =
            self.client
                .call_moving(bytes.end - bytes.start, cancel, || async {
                    let options = GetOptions::new().with_range(Some(bytes.clone()));
                    let reply = match store.get_opts(&key, options).await {
                        // The reply has another range if the object has become shorter.
                        Err(error) if refusal::is_unusable_reply(&error) => {
                            let found = stat(&store.head(&key).await?);
                            return (found != *expected)
                                .then_some((found, Bytes::new()))
                                .ok_or(error);
                        }
                        reply => reply?,
                    };
                    Ok((stat(&reply.meta), reply.bytes().await?))
                })?;
        // Each reply names its version, whether or not the server knows `If-Match`.
        if found == *expected {
            Ok(block)
        } else {
            Err(Fault::Changed)
        }
    }

    pub fn draft(&self, cancel: &CancelToken) -> Draft {
        Draft::new(self.clone(), cancel.clone())
    }

    pub fn remove(&self, cancel: &CancelToken) -> Result<(), Fault> {
        self.delete(&[self.key()?], cancel)
    }

    pub fn remove_folder(&self, cancel: &CancelToken) -> Result<(), Fault> {
        let (store, key) = (&self.client.store, self.key()?);
        loop {
            let page: Vec<Path> = self.client.call(cancel, || {
                let objects = store.list(Some(&key)).take(PAGE_KEYS);
                objects.map_ok(|object| object.location).try_collect()
            })?;
            (page.chunks(KEYS_IN_A_DELETE)).try_for_each(|keys| self.delete(keys, cancel))?;
            if page.len() < PAGE_KEYS {
                return Ok(());
            }
        }
    }

    fn delete(&self, keys: &[Path], cancel: &CancelToken) -> Result<(), Fault> {
        // Some servers answer 404 for a key that is gone already.
        let is_failure = |deleted: &object_store::Result<Path>| {
            future::ready(deleted.as_ref().is_err_and(|e| !refusal::is_not_found(e)))
        };
        let deleted = self.client.call(cancel, || {
            let keys = stream::iter(Vec::from(keys)).map(Ok).boxed();
            let failures = self.client.store.delete_stream(keys).filter(is_failure);
            failures.try_collect::<Vec<_>>()
        });
        deleted.map(drop)
    }

    fn key(&self) -> Result<Path, Fault> {
        Path::parse(&self.key)
            .map_err(|_| Fault::Invalid("it is not a valid key; rename it".into()))
    }
}

fn stat(object: &ObjectMeta) -> Stat {
    // Some servers quote an ETag in a header and not in a listing.
    let etag = object.e_tag.as_deref().map(|tag| tag.trim_matches('"'));
    let by_time = || format!("{}-{}", object.size, object.last_modified.timestamp());
    Stat {
        size_bytes: object.size,
        version: etag.map_or_else(by_time, str::to_owned),
    }
}
