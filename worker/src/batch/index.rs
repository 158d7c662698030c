//! The index: a record of fixed size for each request, so that a range is found with no search.
//!
//! | bytes | holds, little-endian |
//! | --- | --- |
//! | 0..8 | where the request starts in the plain input |
//! | 8..16 | its line's number |
//! | 16..24 | the number of the first line that has its `custom_id`, or 0 if that is itself |
//! | 24..28 | its length, or one more than the limit if it is too long |
//! | 28..32 | the CRC-32 of its bytes, up to the limit |

use std::io::{self, BufRead, Read};
use std::num::NonZeroU64;

use warmset_core::{Pinned, Range};

use super::folder::Folder;
use super::input::{Line, MAX_LINE_BYTES};
use super::{BatchError, Job};
use crate::storage::{Access, Fault, Location, Reader};

pub const RECORD_BYTES: u64 = 32;
pub const FIRST_USE_OFFSET: u64 = 16;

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

    fn read(source: &mut impl Read) -> io::Result<Self> {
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

/// The lines of a range. Nothing before it or after it is read.
pub struct Requests {
    folder: Folder,
    records: Reader,
    input: Location,
    /// Whether `text` is the folder's copy, and not the input itself.
    is_copy: bool,
    text: Reader,
    text_offset: u64,
}

impl Requests {
    /// `range` is not empty.
    pub fn open(job: &Job, pinned: &Pinned, range: Range) -> Result<Self, BatchError> {
        let input = job.pinned_input(pinned)?;
        let (folder, index) = (job.folder(pinned), job.folder(pinned).index());
        let stat = (index.try_stat()?)
            .filter(|stat| stat.size_bytes / RECORD_BYTES == pinned.requests)
            .filter(|_| range.end <= pinned.requests)
            .ok_or_else(|| folder.lost())?;
        let records =
            |first, end| index.read_range(&stat, first * RECORD_BYTES..end * RECORD_BYTES);
        let record = |position| read_record(&folder, &mut records(position, position + 1));
        let (first, last) = (record(range.first)?, record(range.end - 1)?);

        let bytes = first.offset..last.offset.saturating_add(last.stored_bytes());
        let copy = folder.plain_input().try_stat()?;
        Ok(Self {
            records: records(range.first, range.end),
            input: job.input.clone(),
            is_copy: copy.is_some(),
            text: match &copy {
                Some(copy) => folder.plain_input().read_range(copy, bytes),
                None => job.input.read_range(&input, bytes),
            },
            text_offset: first.offset,
            folder,
        })
    }

    pub fn read(&mut self) -> Result<Indexed, BatchError> {
        let record = read_record(&self.folder, &mut self.records)?;
        let gap =
            (record.offset.checked_sub(self.text_offset)).ok_or_else(|| self.folder.lost())?;
        let read = self.read_text(gap, record.stored_bytes());
        let bytes = match read.map_err(|error| self.input.io_error(Access::Read, error)) {
            // This also finds a change that kept the file's size and time.
            Ok(bytes) if checksum(&bytes) == record.checksum => bytes,
            Err(error) if error.fault != Fault::Changed => return Err(error.into()),
            _ if self.is_copy => return Err(self.folder.lost()),
            _ => return Err(BatchError::InputChanged(self.input.to_string())),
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

fn read_record(folder: &Folder, records: &mut Reader) -> Result<Record, BatchError> {
    Record::read(records).map_err(|error| match folder.index().io_error(Access::Read, error) {
        error if error.fault == Fault::Changed => folder.lost(),
        error => error.into(),
    })
}
