//! A model that `llama-gguf-split` has split. The first part has the settings and the tokenizer, and
//! each part has a header of its own for the tensors in it.

use super::GgufHeader;
use super::header::{MAX_ENTRIES, Part};
use crate::LoadError;

const USUAL_ALIGNMENT_BYTES: usize = 32;

impl GgufHeader {
    /// Takes in the tensors of the model's next part.
    pub fn append(&mut self, next: Self) -> Result<(), LoadError> {
        let number = self.later_parts.len() + 1;
        if next.get("split.no")? != Some(number) || next.part_count()? != self.part_count()? {
            let (first, place) = (&self.name, number + 1);
            return Err(next.corrupt(format!("it is not part {place} of {first}")));
        }
        self.later_parts.push(next.part(0)?);
        for (name, mut tensor) in next.tensors {
            tensor.part = number;
            if self.tensors.insert(name.clone(), tensor).is_some() {
                let problem = format!("it has {name:?}, and so has an earlier part");
                return Err(LoadError::corrupt(&next.name, problem));
            }
        }
        if self.tensors.len() as u64 > MAX_ENTRIES {
            return Err(self.corrupt(format!("its parts have over {MAX_ENTRIES} tensors")));
        }
        Ok(())
    }

    pub(super) fn check_has_all_parts(&self) -> Result<(), LoadError> {
        match self.part_count()? {
            count if count == self.later_parts.len() + 1 => Ok(()),
            count => Err(LoadError::Unsupported(format!(
                "{} is one part of a model that is split in {count}; keep the names that \
                 llama-gguf-split gave to the parts, and name the one that ends in \
                 -00001-of-{count:05}.gguf",
                self.name
            ))),
        }
    }

    /// Part 0 is this header's own file.
    pub(super) fn part(&self, number: usize) -> Result<Part, LoadError> {
        if let Some(later) = number.checked_sub(1) {
            return Ok(self.later_parts[later].clone());
        }
        let alignment = (self.get("general.alignment")?).unwrap_or(USUAL_ALIGNMENT_BYTES) as u64;
        if !alignment.is_power_of_two() {
            return Err(self.corrupt(format!("its alignment of {alignment} is no power of two")));
        }
        Ok(Part {
            name: self.name.clone(),
            file_bytes: self.file_bytes,
            data_start: (self.bytes.len() as u64).next_multiple_of(alignment),
            alignment,
        })
    }

    /// The size of all the parts together.
    pub(super) fn total_bytes(&self) -> u64 {
        let later = self.later_parts.iter().map(|part| part.file_bytes);
        later.fold(self.file_bytes, u64::saturating_add)
    }

    /// A file that was split and merged again has a count of 0.
    fn part_count(&self) -> Result<usize, LoadError> {
        Ok(self.get::<usize>("split.count")?.unwrap_or(1).max(1))
    }
}
