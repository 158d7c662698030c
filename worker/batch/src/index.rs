//! The index: a record of fixed size for each request, so that a range is found with no search.
//!
//! | bytes | holds, little-endian |
//! | --- | --- |
//! | 0..8 | where the request starts in the plain input |
//! | 8..16 | its line's number |
//! | 16..24 | the number of the first line that has its `custom_id`, or 0 if that is itself |
//! | 24..28 | its length, or one more than the limit if it is too long |
//! | 28..32 | the CRC-32 of its bytes, up to the limit |
//!
//! The file `checksums` holds the SHA-256 of the requests, each with a newline after it, and then the
//! CRC-32 of each record.

use std::io::{self, BufRead, Read};
use std::num::NonZeroU64;

use warmset_core::{Pinned, Range};
use warmset_storage::{Access, Fault, Location, Reader};

use super::folder::Folder;
use super::input::{Line, MAX_LINE_BYTES};
use super::{BatchError, Job};

pub const RECORD_BYTES: u64 = 32;
pub const FIRST_USE_OFFSET: u64 = 16;
pub const DIGEST_BYTES: u64 = 32;
const CHECKSUM_BYTES: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    offset: u64,
    line_number: u64,
    first_use: Option<NonZeroU64>,
    length: u32,
    checksum: u32,
}

impl Record {
    pub fn new(line: &Line, offset: u64) -> Self {
        let length = line.bytes.len() + usize::from(line.is_too_long);
        Self {
            offset,
            line_number: line.number,
            first_use: None,
            length: length.try_into().expect("a line is cut to the limit"),
            checksum: checksum(&line.bytes),
        }
    }

    pub fn to_bytes(self) -> [u8; 32] {
        let tail = u64::from(self.length) | u64::from(self.checksum) << 32;
        let first_use = self.first_use.map_or(0, NonZeroU64::get);
        let words = [self.offset, self.line_number, first_use, tail].map(u64::to_le_bytes);
        std::array::from_fn(|index| words[index / 8][index % 8])
    }

    /// What the file `checksums` holds for it.
    pub fn own_checksum(self) -> [u8; 4] {
        checksum(&self.to_bytes()).to_le_bytes()
    }

    pub fn is_of_same_text(self, other: Self) -> bool {
        (self.length, self.checksum) == (other.length, other.checksum)
    }

    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        Ok(Self {
            offset: u64::from_le_bytes(read_array(source)?),
            line_number: u64::from_le_bytes(read_array(source)?),
            first_use: NonZeroU64::new(u64::from_le_bytes(read_array(source)?)),
            length: u32::from_le_bytes(read_array(source)?),
            checksum: u32::from_le_bytes(read_array(source)?),
        })
    }

    fn stored_bytes(self) -> u64 {
        u64::from(self.length).min(MAX_LINE_BYTES as u64)
    }
}

pub fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut checksum = flate2::Crc::new();
    checksum.update(bytes);
    checksum.sum()
}

/// A line of the input, and the earlier line that has its `custom_id`.
#[derive(Debug, PartialEq, Eq)]
pub struct Indexed {
    pub line: Line,
    pub first_use: Option<NonZeroU64>,
}

/// The lines of a range. Nothing before it or after it is read, unless the index or the copy of the
/// input turns out to be damaged and must be made again.
pub struct Requests {
    job: Job,
    pinned: Pinned,
    unread: Range,
    cursor: Cursor,
}

impl Requests {
    /// `range` is not empty.
    pub fn open(job: &Job, pinned: &Pinned, range: Range) -> Result<Self, BatchError> {
        let cursor = match Cursor::open(job, pinned, range) {
            Err(BatchError::FolderLost(_)) => Cursor::open_repaired(job, pinned, range),
            cursor => cursor,
        };
        Ok(Self {
            job: job.clone(),
            pinned: pinned.clone(),
            unread: range,
            cursor: cursor?,
        })
    }

    pub fn read(&mut self) -> Result<Indexed, BatchError> {
        let request = match self.cursor.read() {
            Err(BatchError::FolderLost(_)) => {
                self.cursor = Cursor::open_repaired(&self.job, &self.pinned, self.unread)?;
                self.cursor.read()
            }
            request => request,
        };
        self.unread.first += 1;
        request
    }
}

/// Fails with [`BatchError::FolderLost`] wherever the index and the text do not agree.
struct Cursor {
    folder: Folder,
    records: Reader,
    checksums: Option<Reader>,
    input: Location,
    text: Reader,
    text_offset: u64,
}

impl Cursor {
    fn open_repaired(job: &Job, pinned: &Pinned, range: Range) -> Result<Self, BatchError> {
        job.repair_index(pinned)?;
        Self::open(job, pinned, range)
    }

    fn open(job: &Job, pinned: &Pinned, range: Range) -> Result<Self, BatchError> {
        let input = job.pinned_input(pinned)?;
        let (folder, index) = (job.folder(pinned), job.folder(pinned).index());
        let stat = (index.try_stat()?)
            .filter(|stat| stat.size_bytes / RECORD_BYTES == pinned.requests)
            .filter(|_| range.end <= pinned.requests)
            .ok_or_else(|| folder.lost())?;
        let records =
            |first, end| index.read_range(&stat, first * RECORD_BYTES..end * RECORD_BYTES);
        let record = |position| {
            Record::read(&mut records(position, position + 1)).map_err(|e| read_error(&folder, e))
        };
        let (first, last) = (record(range.first)?, record(range.end - 1)?);

        let [from, to] = [range.first, range.end].map(|at| DIGEST_BYTES + at * CHECKSUM_BYTES);
        let checksums = folder.checksums();
        let bytes = first.offset..last.offset.saturating_add(last.stored_bytes());
        Ok(Self {
            records: records(range.first, range.end),
            checksums: (checksums.try_stat()?).map(|stat| checksums.read_range(&stat, from..to)),
            input: job.input.clone(),
            text: match folder.plain_input().try_stat()? {
                Some(copy) => folder.plain_input().read_range(&copy, bytes),
                None => job.input.read_range(&input, bytes),
            },
            text_offset: first.offset,
            folder,
        })
    }

    fn read(&mut self) -> Result<Indexed, BatchError> {
        let record = self.read_record();
        let record = record.map_err(|error| read_error(&self.folder, error))?;
        let record = record.ok_or_else(|| self.folder.lost())?;
        let gap =
            (record.offset.checked_sub(self.text_offset)).ok_or_else(|| self.folder.lost())?;
        let read = self.read_text(gap, record.stored_bytes());
        let bytes = match read.map_err(|error| self.input.io_error(Access::Read, error)) {
            // This also finds a change that kept the file's size and time.
            Ok(bytes) if checksum(&bytes) == record.checksum => bytes,
            Err(error) if error.fault != Fault::Changed => return Err(error.into()),
            _ => return Err(self.folder.lost()),
        };
        self.text_offset = record.offset.saturating_add(record.stored_bytes());
        let line = Line {
            number: record.line_number,
            is_too_long: u64::from(record.length) > record.stored_bytes(),
            bytes,
        };
        Ok(Indexed {
            line,
            first_use: record.first_use,
        })
    }

    /// `None` if it does not match its checksum.
    fn read_record(&mut self) -> io::Result<Option<Record>> {
        let record = Record::read(&mut self.records)?;
        let expected = (self.checksums.as_mut().map(read_array)).transpose()?;
        let is_intact = expected.is_none_or(|expected: [u8; 4]| expected == record.own_checksum());
        Ok(is_intact.then_some(record))
    }

    fn read_text(&mut self, gap: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut skipped = self.text.by_ref().take(gap);
        while let count @ 1.. = skipped.fill_buf()?.len() {
            skipped.consume(count);
        }
        let mut bytes = Vec::with_capacity(length.try_into().unwrap_or_default());
        self.text.by_ref().take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

fn read_error(folder: &Folder, error: io::Error) -> BatchError {
    let is_cut_off = error.kind() == io::ErrorKind::UnexpectedEof;
    match folder.index().io_error(Access::Read, error) {
        error if is_cut_off || error.fault == Fault::Changed => folder.lost(),
        error => error.into(),
    }
}
