//! An object on its way up: one request if it is small, and a multipart upload if not.

use std::mem;

use object_store::aws::AmazonS3;
use object_store::multipart::{MultipartStore, PartId};
use object_store::{MultipartId, ObjectStore, PutMode, PutPayload};
use warmset_core::IfExists;

use super::Place;
use super::client::Client;
use crate::Fault;
use crate::cancel::CancelToken;

/// Parts are all of one size, as some servers demand, up to 31 GiB.
const FIRST_PART_BYTES: usize = 8 << 20;
/// After these, parts double for each thousand, so that S3's 10,000 parts hold about a TiB.
const EVEN_PARTS: usize = 4000;

/// Joining the parts is given the time that sending this many may take: half an hour.
const JOINED_PARTS: usize = 28;

pub struct Draft {
    place: Place,
    cancel: CancelToken,
    part: Vec<u8>,
    upload: Option<MultipartId>,
    parts: Vec<PartId>,
}

impl Draft {
    pub fn new(place: Place, cancel: CancelToken) -> Self {
        Self {
            place,
            cancel,
            part: Vec::new(),
            upload: None,
            parts: Vec::new(),
        }
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            if self.part.len() == self.part_bytes() {
                self.send_part()?;
            }
            let room = self.part_bytes() - self.part.len();
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.part.extend_from_slice(now);
            bytes = later;
        }
        Ok(())
    }

    pub fn finish(mut self, if_exists: IfExists) -> Result<(), Fault> {
        if self.upload.is_some() {
            self.send_part()?;
        }
        let whole = PutPayload::from(mem::take(&mut self.part));
        let outcome = match if_exists {
            IfExists::Fail => self.create(&whole),
            IfExists::Replace => self.complete(&whole, None),
        };
        outcome.map_err(upload_lost)?;
        self.upload = None;
        Ok(())
    }

    fn create(&self, whole: &PutPayload) -> Result<(), Fault> {
        if let Some(exclusive) = &self.place.client.exclusive {
            match self.complete(whole, Some(exclusive)) {
                // Servers refuse the condition with 400 or 501. Any other such cause comes up again.
                Err(Fault::Invalid(_)) => {}
                outcome => return outcome,
            }
        }
        // With no conditional writes, two writers that race may both succeed.
        match self.place.stat(&self.cancel) {
            Ok(_) => Err(Fault::Exists),
            Err(Fault::NotFound) => self.complete(whole, None),
            Err(fault) => Err(fault),
        }
    }

    /// With the `exclusive` client, it fails if the object exists.
    fn complete(&self, whole: &PutPayload, exclusive: Option<&AmazonS3>) -> Result<(), Fault> {
        let (client, key) = (&self.place.client, self.place.key()?);
        let (mode, completer) = match exclusive {
            Some(exclusive) => (PutMode::Create, exclusive),
            None => (PutMode::Overwrite, &client.store),
        };
        // A server may copy every part to join them.
        let bytes = whole.content_length() + self.parts.len().min(JOINED_PARTS) * FIRST_PART_BYTES;
        client.call_moving(bytes as u64, &self.cancel, || match &self.upload {
            Some(upload) => completer.complete_multipart(&key, upload, self.parts.clone()),
            None => (client.store).put_opts(&key, whole.clone(), mode.clone().into()),
        })?;
        Ok(())
    }

    fn part_bytes(&self) -> usize {
        FIRST_PART_BYTES
            << (self.parts.len() + 1)
                .saturating_sub(EVEN_PARTS)
                .div_ceil(1000)
    }

    fn send_part(&mut self) -> Result<(), Fault> {
        let (client, key) = (&self.place.client, self.place.key()?);
        let upload = match &self.upload {
            Some(upload) => upload,
            None => (self.upload)
                .insert(client.call(&self.cancel, || client.store.create_multipart(&key))?),
        };
        let part = PutPayload::from(mem::take(&mut self.part));
        let sent = client.call_moving(part.content_length() as u64, &self.cancel, || {
            (client.store).put_part(&key, upload, self.parts.len(), part.clone())
        });
        self.parts.push(sent.map_err(upload_lost)?);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let (Some(upload), Ok(key)) = (&self.upload, self.place.key()) {
            Client::call_in_passing(self.place.client.store.abort_multipart(&key, upload));
        }
    }
}

/// A server may forget an upload when it restarts, and does once it has completed it.
fn upload_lost(fault: Fault) -> Fault {
    match fault {
        Fault::NotFound => {
            Fault::Unavailable("the S3 server has lost the upload; try again".into())
        }
        fault => fault,
    }
}
