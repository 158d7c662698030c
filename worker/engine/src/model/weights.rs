//! Finds tensors in safetensors files.
//!
//! Files are read, not mapped: back ends copy the weights anyway, and a mapped file that shrinks
//! kills the process.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::Deserialize;

use super::files::{self, SINGLE_WEIGHT_FILE, WEIGHT_INDEX_FILE};
use crate::LoadError;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Precision {
    Bf16,
    F16,
    F32,
}

impl Precision {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The value that `bytes` starts with.
    pub(crate) fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }
}

/// The weight files that a `model.safetensors.index.json` lists.
pub fn weight_files(index_json: &[u8]) -> Result<Vec<String>, LoadError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let index: Index = files::parse_json(WEIGHT_INDEX_FILE, index_json)?;
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    let is_plain = |name: &String| {
        Path::new(name)
            .file_name()
            .is_some_and(|file| file == &**name)
    };
    if let Some(name) = names.iter().find(|name| !is_plain(name)) {
        let problem = format!("it lists {name:?}, which is not a file beside it");
        return Err(LoadError::corrupt(WEIGHT_INDEX_FILE, problem));
    }
    Ok(names.into_iter().collect())
}

struct Shard {
    name: String,
    file: File,
    data_start: u64,
    header: Metadata,
}

impl Shard {
    fn open(folder: &Path, name: &str) -> Result<Self, LoadError> {
        let io = |error| LoadError::io(name, error);
        let file = File::open(folder.join(name)).map_err(io)?;
        let length = file.metadata().map_err(io)?.len();
        let cut_off = |needed: u64| {
            LoadError::corrupt(
                name,
                format!("it is cut off at {length} bytes, and needs {needed}"),
            )
        };
        let read = |offset: u64, bytes: u64| {
            if offset + bytes > length {
                return Err(cut_off(offset + bytes));
            }
            let mut buffer = vec![0; bytes as usize];
            file.read_exact_at(&mut buffer, offset).map_err(io)?;
            Ok(buffer)
        };
        files::refuse_lfs_pointer(name, &read(0, length.min(64))?)?;
        let header_bytes = u64::from_le(bytemuck::pod_read_unaligned(&read(0, 8)?));
        if header_bytes > MAX_HEADER_BYTES {
            return Err(LoadError::corrupt(name, "it is not a safetensors file"));
        }
        let header: Metadata = files::parse_json(name, &read(8, header_bytes)?)?;
        let data_start = 8 + header_bytes;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if needed > length {
            return Err(cut_off(needed));
        }
        Ok(Self {
            name: name.to_owned(),
            file,
            data_start,
            header,
        })
    }
}

/// A model's weight files, with their headers checked.
pub(crate) struct Checkpoint {
    shards: Vec<Shard>,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        // Like transformers, prefer the single file: an index beside it is left from an older save.
        let index = if folder.join(SINGLE_WEIGHT_FILE).exists() {
            None
        } else {
            files::read_optional_text(folder, WEIGHT_INDEX_FILE)?
        };
        let names = match index {
            Some(index) => weight_files(index.as_bytes())?,
            None => vec![SINGLE_WEIGHT_FILE.to_owned()],
        };
        let shards = names.iter().map(|name| Shard::open(folder, name));
        Ok(Self {
            shards: shards.collect::<Result<_, _>>()?,
        })
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        let mut shards = self.shards.iter();
        shards.find_map(|shard| Some((shard, shard.header.info(name)?)))
    }

    /// A matrix or a vector, which must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, LoadError> {
        let Some((shard, info)) = self.find(name) else {
            return Err(LoadError::corrupt(
                "the checkpoint",
                format!("it has no tensor {name}"),
            ));
        };
        let precision = match info.dtype {
            Dtype::BF16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            Dtype::F32 => Precision::F32,
            other => {
                return Err(LoadError::Unsupported(format!(
                    "{name} is stored as {other}; choose BF16, F16 or F32 weights"
                )));
            }
        };
        if info.shape != shape {
            let problem = format!(
                "{name} has shape {:?}, but the config needs {shape:?}",
                info.shape
            );
            return Err(LoadError::corrupt(&shard.name, problem));
        }
        Ok(Tensor {
            shard,
            start: shard.data_start + info.data_offsets.0 as u64,
            precision,
            rows: shape[0],
            columns: shape.get(1).copied().unwrap_or(1),
        })
    }
}

/// Where a row-major tensor lies in its file.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    shard: &'a Shard,
    start: u64,
    pub precision: Precision,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor<'_> {
    pub(crate) fn bytes(&self) -> usize {
        self.rows * self.columns * self.precision.bytes()
    }

    /// Fills `buffer`, from `offset` bytes into the tensor.
    pub(crate) fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<(), LoadError> {
        self.shard
            .file
            .read_exact_at(buffer, self.start + offset as u64)
            .map_err(|error| LoadError::io(&self.shard.name, error))
    }

    pub(crate) fn to_f32(self) -> Result<Vec<f32>, LoadError> {
        let mut bytes = vec![0; self.bytes()];
        self.read(0, &mut bytes)?;
        let values = bytes.chunks(self.precision.bytes());
        Ok(values.map(|value| self.precision.decode(value)).collect())
    }
}
