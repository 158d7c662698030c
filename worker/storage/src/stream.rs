//! Files as streams, in bounded memory. [`Location::io_error`] recovers their errors.

use std::io::{self, BufRead, Read, Write};
use std::ops::Range;

use bytes::{Buf, Bytes};
use warmset_core::IfExists;

use super::{Access, Fault, Location, Place, Stat, StorageError, disk, s3};

/// Each block is a request of its own, so a reader may pause for any time and a failure costs little.
const S3_BLOCK_BYTES: u64 = 8 << 20;
const DISK_BLOCK_BYTES: u64 = 256 << 10;

/// A range of one version of a file.
pub struct Reader {
    location: Location,
    stat: Stat,
    unfetched: Range<u64>,
    block: Bytes,
}

impl Reader {
    pub(super) fn new(location: Location, stat: Stat, bytes: Range<u64>) -> Self {
        Self {
            location,
            unfetched: bytes.start..bytes.end.min(stat.size_bytes),
            stat,
            block: Bytes::new(),
        }
    }

    fn fetch(&mut self) -> Result<Bytes, StorageError> {
        let Range { start, end } = self.unfetched;
        let block = |most_bytes| start..end.min(start.saturating_add(most_bytes));
        let fetched = self.location.apply(
            Access::Read,
            |disk| disk.read(&self.stat, block(DISK_BLOCK_BYTES)),
            |s3, cancel| s3.read(&self.stat, block(S3_BLOCK_BYTES), cancel),
        );
        let block = fetched.map_err(|error| match error.fault {
            Fault::NotFound => self.location.error(Access::Read, Fault::Changed),
            _ => error,
        })?;
        self.unfetched.start += block.len() as u64;
        Ok(block)
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.block.is_empty() && !self.unfetched.is_empty() {
            self.block = Bytes::new();
            self.block = self.fetch().map_err(io::Error::other)?;
        }
        Ok(&self.block)
    }

    fn consume(&mut self, count: usize) {
        self.block.advance(count);
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// A file that appears only on [`Self::finish`]. Dropping it instead leaves nothing behind.
pub struct Writer {
    location: Location,
    if_exists: IfExists,
    draft: Draft,
}

enum Draft {
    Disk(disk::Draft),
    S3(s3::Draft),
}

impl Writer {
    pub(super) fn new(
        location: Location,
        staging: &Location,
        if_exists: IfExists,
    ) -> Result<Self, StorageError> {
        let on_disk = |disk: &disk::Place| match &staging.place {
            Place::Disk(staging) => disk.draft(staging).map(Draft::Disk),
            Place::S3(_) => Err(Fault::Invalid("it cannot be staged in a bucket".into())),
        };
        let in_s3 = |s3: &s3::Place, cancel: &_| Ok(Draft::S3(s3.draft(cancel)));
        Ok(Self {
            draft: location.apply(Access::Write, on_disk, in_s3)?,
            location,
            if_exists,
        })
    }

    /// With [`IfExists::Fail`] it fails with [`Fault::Exists`] if the name is taken. After a lost
    /// reply, what took it may be this very file.
    pub fn finish(self) -> Result<(), StorageError> {
        let finished = self
            .location
            .cancel
            .check()
            .map_err(Fault::from)
            .and_then(|()| match self.draft {
                Draft::Disk(draft) => draft.finish(self.if_exists),
                Draft::S3(draft) => draft.finish(self.if_exists),
            });
        finished.map_err(|fault| self.location.error(Access::Write, fault))
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match &mut self.draft {
            Draft::Disk(draft) => draft.append(bytes),
            Draft::S3(draft) => draft.append(bytes),
        };
        written.map_err(|fault| io::Error::other(self.location.error(Access::Write, fault)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
