//! Reads tensors from a model's files, in the form that a back end is to have them.
//!
//! Files are read, not mapped: back ends copy the weights anyway, and a mapped file that shrinks
//! kills the process.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use half::{bf16, f16};
use warmset_inference::files::CONFIG_FILE;

use super::layout::{Layout, Place};
use crate::LoadError;
use crate::format::{Format, Shape};

pub(super) const HEAD: &str = "lm_head.weight";

/// Weights are converted about this many bytes at a time, while they are still in the cache.
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct WeightFile {
    pub name: String,
    pub bytes: u64,
    file: File,
}

impl WeightFile {
    pub(super) fn open(path: &Path) -> Result<Self, LoadError> {
        let name = path.file_name().unwrap_or_default().display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, file) = opened.map_err(|error| LoadError::io(&name, error))?;
        Ok(Self { name, bytes, file })
    }

    pub(super) fn read(&self, range: Range<u64>) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_into(range.start, &mut bytes).map(|()| bytes)
    }

    fn read_into(&self, start: u64, bytes: &mut [u8]) -> Result<(), LoadError> {
        (self.file.read_exact_at(bytes, start)).map_err(|error| LoadError::io(&self.name, error))
    }
}

/// A model's weight files.
pub(crate) struct Checkpoint<'a> {
    files: Vec<WeightFile>,
    on_read: &'a (dyn Fn() + Sync),
    blend: Option<Box<Blended<'a>>>,
    /// An embedding and a head that the config says are the same.
    pub(super) tied_pair: Option<[Place; 2]>,
}

/// Another model's weights, and their share in each of this one's.
struct Blended<'a> {
    checkpoint: Checkpoint<'a>,
    /// Where it has each tensor, by the file and the start of this one's.
    places: HashMap<(usize, u64), Place>,
    alpha: f32,
}

impl<'a> Checkpoint<'a> {
    pub(super) fn new(files: Vec<WeightFile>, on_read: &'a (dyn Fn() + Sync)) -> Self {
        Self {
            files,
            on_read,
            blend: None,
            tied_pair: None,
        }
    }

    /// Only the embedding of a tied model is loaded, but transformers uses a head that differs.
    pub(super) fn check_tied_head(&self) -> Result<(), LoadError> {
        if let Some([embedding, head]) = self.tied_pair
            && !self.tensor(embedding).is_stored_as(self.tensor(head))?
        {
            return Err(LoadError::Unsupported(format!(
                "tie_word_embeddings is true in {CONFIG_FILE}, but the {HEAD} in {} differs from \
                 the embedding; set it to false to use that head",
                self.files[head.file].name
            )));
        }
        (self.blend.as_ref()).map_or(Ok(()), |blend| blend.checkpoint.check_tied_head())
    }

    /// From now on each tensor is read as a blend with `other`'s. The layouts, this one's and then
    /// the other's, have passed [`Outline::check_blend`](super::Outline::check_blend).
    pub(super) fn blend(&mut self, other: Self, [ours, theirs]: [&Layout; 2], alpha: f32) {
        let keys = ours.places().map(|place| (place.file, place.start));
        self.blend = Some(Box::new(Blended {
            checkpoint: other,
            places: keys.zip(theirs.places().copied()).collect(),
            alpha,
        }));
    }

    pub(crate) fn tensor(&self, place: Place) -> Tensor<'_> {
        Tensor {
            checkpoint: self,
            place,
            format: place.shape.format,
            rows: place.shape.rows,
            columns: place.shape.columns,
        }
    }
}

/// A row-major matrix that is yet to be read.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    checkpoint: &'a Checkpoint<'a>,
    place: Place,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor<'_> {
    pub(crate) fn shape(&self) -> Shape {
        self.place.shape
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.shape().row_bytes()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape().bytes()
    }

    /// Fills `rows` with whole rows in [`Self::format`], from `first_row`.
    pub(crate) fn read_rows(&self, first_row: usize, rows: &mut [u8]) -> Result<(), LoadError> {
        (self.checkpoint.on_read)();
        if self.format == self.place.stored && self.checkpoint.blend.is_none() {
            return self.read_stored(first_row, rows);
        }
        let (row_bytes, piece_rows) = (self.row_bytes(), self.piece_rows());
        let mut piece = Piece::default();
        for (number, rows) in rows.chunks_mut(piece_rows * row_bytes).enumerate() {
            let first_row = first_row + number * piece_rows;
            self.read_blended(first_row, rows.len() / row_bytes, &mut piece)?;
            if self.format == self.place.stored {
                rows.copy_from_slice(&piece.stored);
            } else {
                self.place
                    .stored
                    .dequantize(&piece.stored, &mut piece.values);
                self.format.quantize(&piece.values, rows);
            }
        }
        Ok(())
    }

    /// Reads it all, and keeps none of it.
    pub(super) fn check_finite(&self) -> Result<(), LoadError> {
        let (piece_rows, mut piece) = (self.piece_rows(), Piece::default());
        for first_row in (0..self.rows).step_by(piece_rows) {
            (self.checkpoint.on_read)();
            self.read_blended(first_row, piece_rows.min(self.rows - first_row), &mut piece)?;
            self.place
                .stored
                .dequantize(&piece.stored, &mut piece.values);
            // With no early exit, this takes vector instructions.
            if !(piece.values.iter()).fold(true, |all, value| all & value.is_finite()) {
                let name = &self.checkpoint.files[self.place.file].name;
                let file = match self.checkpoint.blend {
                    Some(_) => &format!("{name}, or what is blended with it,"),
                    None => name,
                };
                return Err(LoadError::corrupt(file, "a weight is a NaN or an infinity"));
            }
        }
        Ok(())
    }

    /// Whether the files hold the same values for both, which have the same sizes.
    fn is_stored_as(&self, other: Self) -> Result<bool, LoadError> {
        let (piece_rows, mut piece) = (self.piece_rows(), Piece::default());
        for first_row in (0..self.rows).step_by(piece_rows) {
            (self.checkpoint.on_read)();
            let rows = piece_rows.min(self.rows - first_row);
            for (tensor, stored, values) in [
                (self, &mut piece.stored, &mut piece.values),
                (&other, &mut piece.other_stored, &mut piece.other_values),
            ] {
                stored.resize(rows * tensor.stored_row_bytes(), 0);
                values.resize(rows * tensor.columns, 0.0);
                tensor.read_stored(first_row, stored)?;
                tensor.place.stored.dequantize(stored, values);
            }
            if piece.stored != piece.other_stored && piece.values != piece.other_values {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn piece_rows(&self) -> usize {
        PIECE_BYTES.div_ceil(self.stored_row_bytes())
    }

    /// Leaves in `piece.stored` what a file would hold of these rows if the blend had been saved in
    /// this model's precision, and gives `piece.values` their size.
    fn read_blended(
        &self,
        first_row: usize,
        rows: usize,
        piece: &mut Piece,
    ) -> Result<(), LoadError> {
        piece.stored.resize(rows * self.stored_row_bytes(), 0);
        piece.values.resize(rows * self.columns, 0.0);
        self.read_stored(first_row, &mut piece.stored)?;
        let Some(blend) = &self.checkpoint.blend else {
            return Ok(());
        };
        let other = (blend.checkpoint).tensor(blend.places[&(self.place.file, self.place.start)]);
        piece
            .other_stored
            .resize(rows * other.stored_row_bytes(), 0);
        piece.other_values.resize(rows * self.columns, 0.0);
        other.read_stored(first_row, &mut piece.other_stored)?;
        (other.place.stored).dequantize(&piece.other_stored, &mut piece.other_values);
        self.place
            .stored
            .dequantize(&piece.stored, &mut piece.values);
        for (value, other) in piece.values.iter_mut().zip(&piece.other_values) {
            *value = (1.0 - blend.alpha) * *value + blend.alpha * other;
        }
        round(self.place.stored, &piece.values, &mut piece.stored);
        Ok(())
    }

    fn stored_row_bytes(&self) -> usize {
        self.place.stored.row_bytes(self.columns)
    }

    fn read_stored(&self, first_row: usize, rows: &mut [u8]) -> Result<(), LoadError> {
        let (file, row_bytes) = (
            &self.checkpoint.files[self.place.file],
            self.stored_row_bytes(),
        );
        let start = |row: usize| self.place.start + (row * row_bytes) as u64;
        let Some(head_rows) = self.place.interleaved_head_rows else {
            return file.read_into(start(first_row), rows);
        };
        let first = first_row / head_rows * head_rows;
        let end = (first_row + rows.len() / row_bytes).next_multiple_of(head_rows);
        let heads = file.read(start(first)..start(end.min(self.rows).max(first)))?;
        for (row, bytes) in (first_row - first..).zip(rows.chunks_mut(row_bytes)) {
            let (head, within, half) = (row / head_rows, row % head_rows, head_rows / 2);
            let stored_row = head * head_rows + within % half * 2 + within / half;
            bytes.copy_from_slice(&heads[stored_row * row_bytes..][..row_bytes]);
        }
        Ok(())
    }

    pub(crate) fn to_f32(self) -> Result<Vec<f32>, LoadError> {
        let (mut bytes, mut values) = (vec![0; self.bytes()], vec![0.0; self.rows * self.columns]);
        self.read_rows(0, &mut bytes)?;
        self.format.dequantize(&bytes, &mut values);
        Ok(values)
    }
}

/// Some rows of a tensor, and the same rows of the one that is blended with it.
#[derive(Default)]
struct Piece {
    stored: Vec<u8>,
    values: Vec<f32>,
    other_stored: Vec<u8>,
    other_values: Vec<f32>,
}

/// `format` is one of floats, since nothing else is blended.
fn round(format: Format, values: &[f32], bytes: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], bytes: &mut [u8], round: impl Fn(f32) -> [u8; N]) {
        for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            *bytes = round(value);
        }
    }
    match format {
        Format::Bf16 => each(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
        Format::F16 => each(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
        _ => each(values, bytes, f32::to_le_bytes),
    }
}
