//! Finds tensors in safetensors files.

use std::ops::Range;
use std::path::Path;

use safetensors::tensor::{Dtype, Metadata};
use warmset_inference::files::{self, SINGLE_WEIGHT_FILE, WEIGHT_INDEX_FILE};

use super::config::Config;
use super::layout::{Layout, Place};
use super::weights::HEAD;
use super::weights::WeightFile;
use crate::LoadError;
use crate::format::{Format, Shape};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Room for about 500 tensors.
const USUAL_HEADER_BYTES: u64 = 64 << 10;

/// What the start of a safetensors file says of the rest.
pub struct Header {
    name: String,
    file_bytes: u64,
    data_start: u64,
    tensors: Metadata,
}

impl Header {
    /// `read` gives a range of the file. It is called twice only for a very long header.
    pub fn read<E: From<LoadError>>(
        name: &str,
        file_bytes: u64,
        read: impl Fn(Range<u64>) -> Result<Vec<u8>, E>,
    ) -> Result<Self, E> {
        let holds = |needed: u64| {
            (needed <= file_bytes)
                .then_some(())
                .ok_or_else(|| files::cut_off(name, file_bytes, needed))
        };
        let not_safetensors = || LoadError::corrupt(name, "it is not a safetensors file");
        holds(8)?;
        let mut start = read(0..file_bytes.min(USUAL_HEADER_BYTES))?;
        files::refuse_lfs_pointer(name, &start)?;
        let header_bytes = (start.first_chunk().copied().map(u64::from_le_bytes))
            .filter(|&bytes| bytes <= MAX_HEADER_BYTES);
        let data_start = 8 + header_bytes.ok_or_else(not_safetensors)?;
        holds(data_start)?;
        if data_start > start.len() as u64 {
            start.extend(read(start.len() as u64..data_start)?);
        }
        let json = start.get(8..data_start as usize);
        let tensors: Metadata = files::parse_json(name, json.ok_or_else(not_safetensors)?)?;
        holds(data_start.saturating_add(tensors.data_len() as u64))?;
        Ok(Self {
            name: name.to_owned(),
            file_bytes,
            data_start,
            tensors,
        })
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// A tensor of this file, which must have this shape.
    pub(super) fn place(&self, name: &str, shape: &[usize]) -> Result<Place, LoadError> {
        find(std::slice::from_ref(self), name, shape)
    }

    /// Each tensor's name and sizes.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let tensors = self.tensors.tensors().into_iter();
        tensors.map(|(name, info)| (name, info.shape.clone()))
    }
}

pub(super) fn layout(config: &Config, headers: &[Header]) -> Result<Layout, LoadError> {
    let has = |name: &str| headers.iter().any(|of| of.tensors.info(name).is_some());
    if has("embed_tokens.weight") {
        return Err(LoadError::Unsupported(
            "the model is a decoder that was saved without its head, as some embedding models are; \
             choose a language model, or an embedding model of the BERT family"
                .into(),
        ));
    }
    let layout = Layout::find(config, &|name, sizes| {
        let (usual, family) = (&name.in_safetensors, config.family);
        let saved = family.spellings(usual).into_iter().find(|name| has(name));
        find(headers, saved.as_ref().unwrap_or(usual), sizes)
    })?;
    match Vec::from_iter(layout.formats())[..] {
        [one, another, ..] => Err(LoadError::Unsupported(format!(
            "some matrices are {one} and others {another}; save the model in one precision"
        ))),
        _ => Ok(layout),
    }
}

/// The embedding of a tied model, and the head that was saved too, if one was.
pub(super) fn tied_pair(
    config: &Config,
    layout: &Layout,
    headers: &[Header],
) -> Result<Option<[Place; 2]>, LoadError> {
    let has = |name: &str| headers.iter().any(|of| of.tensors.info(name).is_some());
    let is_tied = config.decoder().is_some_and(|own| own.tied_embeddings);
    let mut names = config.family.spellings(HEAD).into_iter();
    let Some(name) = names.find(|name| is_tied && has(name)) else {
        return Ok(None);
    };
    let head = find(headers, &name, &[config.vocab, config.hidden])?;
    Ok(Some([layout.matrices[layout.head().0].parts[0], head]))
}

/// Finds a matrix or a vector, which must have this shape.
fn find(headers: &[Header], name: &str, shape: &[usize]) -> Result<Place, LoadError> {
    let mut shards = headers.iter().enumerate();
    let (shard, info) = shards
        .find_map(|(shard, header)| Some((shard, header.tensors.info(name)?)))
        .ok_or_else(|| LoadError::corrupt("the checkpoint", format!("it has no tensor {name}")))?;
    let format = match info.dtype {
        Dtype::BF16 => Format::Bf16,
        Dtype::F16 => Format::F16,
        Dtype::F32 => Format::F32,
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
        return Err(LoadError::corrupt(&headers[shard].name, problem));
    }
    let start = headers[shard].data_start + info.data_offsets.0 as u64;
    Ok(Place::new(shard, start, Shape::of_sizes(format, shape)))
}

/// Opens a folder's weight files.
pub(super) fn open(folder: &Path) -> Result<(Vec<WeightFile>, Vec<Header>), LoadError> {
    // Like transformers, prefer the single file: an index beside it is left from an older save.
    let index = if folder.join(SINGLE_WEIGHT_FILE).exists() {
        None
    } else {
        files::read_optional_text(folder, WEIGHT_INDEX_FILE)?
    };
    let names = match index {
        Some(index) => files::weight_files(index.as_bytes())?,
        None => vec![SINGLE_WEIGHT_FILE.to_owned()],
    };
    let open = |name: &String| {
        let file = WeightFile::open(&folder.join(name))?;
        let header = Header::read(name, file.bytes, |range| file.read(range))?;
        Ok((file, header))
    };
    names.iter().map(open).collect()
}
