//! Writes an object: in one request if it is small, and as a multipart upload if not.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{MultipartId, ObjectStoreExt, PutMode, PutPayload};
use tokio::time::timeout;
use warmset_core::IfExists;

use super::client::{Bucket, Store};
use crate::backend::Draft;
use crate::cancel::CancelToken;
use crate::error::{Fault, Result};
use crate::net::RUNTIME;

/// Parts are all of one size, as some servers demand, up to 31 GiB.
const FIRST_PART_BYTES: usize = 8 << 20;

/// After these, parts double for each thousand, so that S3's 10,000 parts hold about a TiB.
const EVEN_PARTS: usize = 4000;

/// Joining the parts is given the time that sending this many may take: half an hour.
const JOINED_PARTS: usize = 28;
const ABORT_TIME: Duration = Duration::from_secs(2);

pub struct Upload {
    bucket: Arc<Bucket>,
    key: Key,
    unsent: Vec<u8>,
    multipart: Option<MultipartId>,
    parts: Vec<PartId>,
}

impl Draft for Upload {
    fn append(&mut self, mut bytes: &[u8], cancel: &CancelToken) -> Result<()> {
        while !bytes.is_empty() {
            if self.unsent.len() == self.part_bytes() {
                self.send_part(cancel)?;
            }
            let (now, later) =
                bytes.split_at(bytes.len().min(self.part_bytes() - self.unsent.len()));
            self.unsent.extend_from_slice(now);
            bytes = later;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, if_exists: IfExists, cancel: &CancelToken) -> Result<()> {
        if self.multipart.is_some() {
            self.send_part(cancel)?;
        }
        let whole = PutPayload::from(mem::take(&mut self.unsent));
        let outcome = match if_exists {
            IfExists::Fail => self.create(&whole, cancel),
            IfExists::Replace => self.complete(&whole, None, cancel),
        };
        outcome.map_err(upload_lost)?;
        self.multipart = None;
        Ok(())
    }
}

impl Upload {
    pub fn new(bucket: Arc<Bucket>, key: Key) -> Self {
        Self {
            bucket,
            key,
            unsent: Vec::new(),
            multipart: None,
            parts: Vec::new(),
        }
    }

    fn create(&self, whole: &PutPayload, cancel: &CancelToken) -> Result<()> {
        let Self { bucket, key, .. } = self;
        if let Some(exclusive) = bucket.exclusive.as_deref() {
            match self.complete(whole, Some(exclusive), cancel) {
                // Servers refuse the condition with 400 or 501. Any other such cause comes up again.
                Err(Fault::Invalid(_)) => {}
                outcome => return outcome,
            }
        }
        // With no conditional writes, two writers that race may both succeed.
        match bucket.call(0, cancel, || bucket.store.head(key)) {
            Ok(_) => Err(Fault::Exists),
            Err(Fault::NotFound) => self.complete(whole, None, cancel),
            Err(fault) => Err(fault),
        }
    }

    /// With the `exclusive` store, it fails if the object exists.
    fn complete(
        &self,
        whole: &PutPayload,
        exclusive: Option<&dyn Store>,
        cancel: &CancelToken,
    ) -> Result<()> {
        let Self { bucket, key, .. } = self;
        let mode = exclusive.map_or(PutMode::Overwrite, |_| PutMode::Create);
        let completer = exclusive.unwrap_or(&*bucket.store);
        // A server may copy every part to join them.
        let bytes = whole.content_length() + self.parts.len().min(JOINED_PARTS) * FIRST_PART_BYTES;
        let reply = bucket.call(bytes as u64, cancel, || match &self.multipart {
            Some(id) => completer.complete_multipart(key, id, self.parts.clone()),
            None => (bucket.store).put_opts(key, whole.clone(), mode.clone().into()),
        });
        reply.map(drop)
    }

    fn part_bytes(&self) -> usize {
        let later_parts = (self.parts.len() + 1).saturating_sub(EVEN_PARTS);
        FIRST_PART_BYTES << later_parts.div_ceil(1000)
    }

    fn send_part(&mut self, cancel: &CancelToken) -> Result<()> {
        let (bucket, store, key) = (&self.bucket, &self.bucket.store, &self.key);
        let id = match &mut self.multipart {
            Some(id) => &*id,
            none => none.insert(bucket.call(0, cancel, || store.create_multipart(key))?),
        };
        let part = PutPayload::from(mem::take(&mut self.unsent));
        let request = || store.put_part(key, id, self.parts.len(), part.clone());
        let sent = bucket.call(part.content_length() as u64, cancel, request);
        self.parts.push(sent.map_err(upload_lost)?);
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(id) = &self.multipart {
            let abort = self.bucket.store.abort_multipart(&self.key, id);
            RUNTIME.block_on(async { drop(timeout(ABORT_TIME, abort).await) });
        }
    }
}

/// A server may forget an upload when it restarts, and does once it has completed it.
fn upload_lost(fault: Fault) -> Fault {
    match fault {
        Fault::NotFound => Fault::Unavailable("the server has lost the upload; try again".into()),
        fault => fault,
    }
}
