//! Reads a header, whose length shows only at its end, and believes no count or length in it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use warmset_inference::files;

use super::value::{ARRAY, Kind, Value};
use crate::LoadError;

/// The largest tokenizers in use make headers of 16 MB.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const FIRST_READ_BYTES: u64 = 1 << 20;
/// Of keys, and of tensors.
pub(super) const MAX_ENTRIES: u64 = 1 << 16;
/// Of a key, and of a tensor's name.
const MAX_NAME_BYTES: u64 = 512;
const MAX_DIMENSIONS: u32 = 4;

/// What the start of a GGUF file says of the rest.
pub struct GgufHeader {
    pub(super) name: String,
    pub(super) file_bytes: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) values: BTreeMap<String, Value>,
    pub(super) tensors: BTreeMap<String, TensorEntry>,
    /// The other files of a split model, whose tensors are among `tensors`.
    pub(super) later_parts: Vec<Part>,
}

pub(super) struct TensorEntry {
    /// The outermost first, which is the reverse of the file's order.
    pub sizes: Vec<u64>,
    pub type_number: u32,
    /// Which file of a split model has it.
    pub part: usize,
    /// From the start of that file's data.
    pub offset: u64,
}

/// Where one file keeps its tensors.
#[derive(Clone)]
pub(super) struct Part {
    pub name: String,
    pub file_bytes: u64,
    pub data_start: u64,
    pub alignment: u64,
}

impl GgufHeader {
    /// `read` gives a range of the file. Each call doubles what has been read.
    pub fn read<E: From<LoadError>>(
        name: &str,
        file_bytes: u64,
        read: impl Fn(Range<u64>) -> Result<Vec<u8>, E>,
    ) -> Result<Self, E> {
        let mut cursor = Cursor {
            name,
            file_bytes,
            read: &read,
            bytes: Vec::new(),
            at: 0,
        };
        cursor.signature()?;
        let tensor_count = cursor.count("tensors", MAX_ENTRIES)?;
        let value_count = cursor.count("keys", MAX_ENTRIES)?;
        let values = cursor.entries(value_count, Cursor::value)?;
        let tensors = cursor.entries(tensor_count, Cursor::tensor)?;
        cursor.bytes.truncate(cursor.at);
        Ok(Self {
            name: name.to_owned(),
            file_bytes,
            bytes: cursor.bytes,
            values,
            tensors,
            later_parts: Vec::new(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn corrupt(&self, problem: impl Display) -> LoadError {
        LoadError::corrupt(&self.name, problem)
    }
}

struct Cursor<'a, E> {
    name: &'a str,
    file_bytes: u64,
    read: &'a dyn Fn(Range<u64>) -> Result<Vec<u8>, E>,
    bytes: Vec<u8>,
    at: usize,
}

impl<E: From<LoadError>> Cursor<'_, E> {
    fn corrupt(&self, problem: impl Display) -> E {
        LoadError::corrupt(self.name, problem).into()
    }

    fn take(&mut self, length: u64) -> Result<&[u8], E> {
        let (start, held) = (self.at, self.bytes.len() as u64);
        let end = length.saturating_add(start as u64);
        if end > held {
            let most = self.file_bytes.min(MAX_HEADER_BYTES);
            if end <= most {
                let wanted = (2 * held).max(FIRST_READ_BYTES).clamp(end, most);
                self.bytes.extend((self.read)(held..wanted)?);
            } else if end <= self.file_bytes {
                let limit = MAX_HEADER_BYTES >> 20;
                return Err(self.corrupt(format!("its header is over the limit of {limit} MiB")));
            }
            if end > self.bytes.len() as u64 {
                return Err(files::cut_off(self.name, self.file_bytes, end).into());
            }
        }
        self.at = end as usize;
        Ok(&self.bytes[start..self.at])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], E> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, E> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, E> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, of: &str, limit: u64) -> Result<u64, E> {
        match self.u64()? {
            count if count <= limit => Ok(count),
            count => Err(self.corrupt(format!("it claims {count} {of}, and the limit is {limit}"))),
        }
    }

    fn signature(&mut self) -> Result<(), E> {
        if self.array()? != *b"GGUF" {
            files::refuse_lfs_pointer(self.name, &self.bytes)?;
            return Err(self.corrupt("it is not a GGUF file"));
        }
        let kind = match self.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => "big-endian".to_owned(),
            version => format!("version {version}"),
        };
        Err(E::from(LoadError::Unsupported(format!(
            "{} is {kind} GGUF; choose a little-endian file of version 2 or 3",
            self.name
        ))))
    }

    fn entries<T>(
        &mut self,
        count: u64,
        entry: impl Fn(&mut Self) -> Result<T, E>,
    ) -> Result<BTreeMap<String, T>, E> {
        let mut entries = BTreeMap::new();
        for _ in 0..count {
            let length = self.count("bytes in a name", MAX_NAME_BYTES)?;
            let name = String::from_utf8_lossy(self.take(length)?).into_owned();
            if entries.contains_key(&name) {
                return Err(self.corrupt(format!("it has {name:?} twice")));
            }
            entries.insert(name, entry(self)?);
        }
        Ok(entries)
    }

    fn value(&mut self) -> Result<Value, E> {
        let (number, length) = match self.u32()? {
            ARRAY => (self.u32()?, Some(self.u64()?)),
            number => (number, None),
        };
        let kind = Kind::of(number)
            .ok_or_else(|| self.corrupt(format!("it has a value of type number {number}")))?;
        let (start, items) = (self.at, length.unwrap_or(1));
        match kind.bytes() {
            Some(item_bytes) => self
                .take(items.saturating_mul(item_bytes as u64))
                .map(drop)?,
            None => (0..items).try_for_each(|_| {
                let length = self.u64()?;
                self.take(length).map(drop)
            })?,
        }
        Ok(Value {
            kind,
            length: length.map(|length| length as usize),
            bytes: start..self.at,
        })
    }

    fn tensor(&mut self) -> Result<TensorEntry, E> {
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(self.corrupt(format!("it has a tensor of {dimensions} dimensions")));
        }
        let sizes = (0..dimensions).map(|_| self.u64());
        let mut sizes: Vec<u64> = sizes.collect::<Result<_, _>>()?;
        sizes.reverse();
        Ok(TensorEntry {
            sizes,
            type_number: self.u32()?,
            part: 0,
            offset: self.u64()?,
        })
    }
}
