//! Opens a model's files, of either kind.

use std::path::Path;

use warmset_inference::files::{self, CONFIG_FILE, TOKENIZER_FILE};

use super::config::Config;
use super::weights::{Checkpoint, WeightFile};
use super::{Blend, Outline, Quantization, shards};
use crate::gguf::GgufHeader;
use crate::text::TextFiles;
use crate::{LoadError, Sampling};

/// A model on this machine, and how to load it. A path alone is the model as it is stored.
#[derive(Debug, Clone, Copy)]
pub struct Source<'a> {
    /// A folder as transformers saves it, or a GGUF file, which is the first part of a split one.
    pub path: &'a Path,
    pub quantization: Option<Quantization>,
    /// It comes before the quantization.
    pub blend: Option<Blend<'a>>,
}

impl<'a, P: AsRef<Path> + ?Sized> From<&'a P> for Source<'a> {
    fn from(path: &'a P) -> Self {
        Self {
            path: path.as_ref(),
            quantization: None,
            blend: None,
        }
    }
}

type Opened<'a> = (Outline, Checkpoint<'a>, TextFiles<'a>);

impl<'a> Source<'a> {
    /// `on_read` is called for each block of a matrix that is read, now or later.
    pub(crate) fn open(self, on_read: &'a (dyn Fn() + Sync)) -> Result<Opened<'a>, LoadError> {
        let (outline, checkpoint, text) = self.open_headers(on_read)?;
        checkpoint.check_tied_head()?;
        Ok((outline, checkpoint, text))
    }

    /// Reads no matrix.
    pub(super) fn open_headers(
        self,
        on_read: &'a (dyn Fn() + Sync),
    ) -> Result<Opened<'a>, LoadError> {
        let open = |path: &'a Path| {
            if path.is_file() {
                open_gguf(path, on_read)
            } else {
                open_folder(path, on_read)
            }
        };
        let (outline, mut checkpoint, text) = open(self.path)?;
        if let Some(Blend { path, alpha }) = self.blend {
            let (other, other_checkpoint, _) = open(path)?;
            outline.check_blend(&other)?;
            checkpoint.blend(other_checkpoint, [&outline.layout, &other.layout], alpha);
        }
        Ok((outline.quantized(self.quantization)?, checkpoint, text))
    }
}

fn open_folder<'a>(
    folder: &'a Path,
    on_read: &'a (dyn Fn() + Sync),
) -> Result<Opened<'a>, LoadError> {
    let config = Config::parse(files::read_text(folder, CONFIG_FILE)?.as_bytes())?;
    let (files, headers) = shards::open(folder)?;
    let tokenizer = (folder.join(TOKENIZER_FILE).metadata())
        .map_err(|error| LoadError::io(TOKENIZER_FILE, error))?;
    let outline = Outline::of_shards(config, &headers, tokenizer.len())?.with_modules(|name| {
        files::read_optional_text(folder, name).map(|text| text.map(String::into_bytes))
    })?;
    let mut checkpoint = Checkpoint::new(files, on_read);
    checkpoint.tied_pair = shards::tied_pair(&outline.config, &outline.layout, &headers)?;
    Ok((outline, checkpoint, TextFiles::Folder(folder)))
}

fn open_gguf<'a>(path: &Path, on_read: &'a (dyn Fn() + Sync)) -> Result<Opened<'a>, LoadError> {
    let first = WeightFile::open(path)?;
    let (mut header, names) = (gguf_header(&first)?, files::gguf_parts(&first.name));
    let mut parts = vec![first];
    for name in &names[1..] {
        let part = WeightFile::open(&path.with_file_name(name))?;
        header.append(gguf_header(&part)?)?;
        parts.push(part);
    }
    let mut description = header.describe()?;
    let checkpoint = Checkpoint::new(parts, on_read);
    if let Some(place) = description.rope_divisors {
        let divisors = checkpoint.tensor(place).to_f32()?;
        let rope = &mut description.config.ropes[0];
        *rope = rope.clone().slowed(|pair, _| divisors[pair]);
        if !rope.is_finite() {
            let problem = "rope_freqs.weight holds a zero, or something that is no number";
            return Err(LoadError::corrupt(header.name(), problem));
        }
    }
    Ok((description.into(), checkpoint, TextFiles::Gguf(header)))
}

/// The sampling settings that the model in a folder or a GGUF file recommends, which may be none.
pub fn recommended_sampling(path: &Path) -> Result<Sampling, LoadError> {
    if !path.is_file() {
        return Sampling::of_folder(path);
    }
    gguf_header(&WeightFile::open(path)?)?.sampling()
}

fn gguf_header(file: &WeightFile) -> Result<GgufHeader, LoadError> {
    GgufHeader::read(&file.name, file.bytes, |range| file.read(range))
}

impl Outline {
    /// For a model on this machine. No matrix is read.
    pub fn read<'a>(source: impl Into<Source<'a>>) -> Result<Self, LoadError> {
        Ok(source.into().open_headers(&|| {})?.0)
    }
}
