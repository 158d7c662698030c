//! A model's tensors, as a header gives them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use warmset_inference::files;

use super::{GgufHeader, tokenizer, types};
use crate::LoadError;
use crate::format::{Format, Shape};
use crate::model::config::{Config, Family};
use crate::model::layout::{Layout, Place};

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// A header that has been found to describe a model that the engine runs.
pub(crate) struct Description {
    /// Its first rope's frequencies are yet to be divided by `rope_divisors`.
    pub config: Config,
    pub layout: Layout,
    pub tensors: BTreeMap<String, Vec<usize>>,
    pub rope_divisors: Option<Place>,
    pub file_bytes: u64,
    pub tokenizer_bytes: u64,
}

impl GgufHeader {
    pub(crate) fn describe(&self) -> Result<Description, LoadError> {
        let config = self.config()?;
        let tokenizer_bytes = tokenizer::json_bytes(self)?;
        let unused: RefCell<BTreeSet<&String>> = RefCell::new(self.tensors.keys().collect());
        let find = |name: &String, sizes: &[usize]| {
            unused.borrow_mut().remove(name);
            let is_rotated = name.ends_with("attn_q.weight") || name.ends_with("attn_k.weight");
            // The converter reorders these rows for Llama alone.
            let is_interleaved = is_rotated && config.family == Family::Llama;
            Ok(Place {
                interleaved_head_rows: is_interleaved.then_some(config.heads.dim),
                ..self.place(name, sizes)?
            })
        };
        let layout = Layout::find(&config, &|name, sizes| find(&name.in_gguf, sizes))?;
        let rope_divisors = (self.tensors.contains_key(ROPE_DIVISORS))
            .then(|| find(&ROPE_DIVISORS.to_owned(), &[config.heads.dim / 2]))
            .transpose()?;
        if let Some(name) = unused.borrow().first() {
            return Err(self.unsupported(&format!("the tensor {name:?}")));
        }
        self.check_apart(layout.places().chain(&rope_divisors))?;
        let gated = layout.matrices.iter().filter(|stack| stack.is_gated);
        for (number, stack) in gated.enumerate() {
            let (gate, up) = (stack.parts[0].stored, stack.parts[1].stored);
            if gate != up {
                let mix = format!("ffn_gate in {gate} and ffn_up in {up}, in block {number}");
                return Err(self.unsupported(&mix));
            }
        }
        let tensors = self.tensors.iter().map(|(name, entry)| {
            let sizes = entry.sizes.iter().map(|&size| size as usize);
            (name.clone(), sizes.collect())
        });
        Ok(Description {
            config,
            layout,
            tensors: tensors.collect(),
            rope_divisors,
            file_bytes: self.total_bytes(),
            tokenizer_bytes,
        })
    }

    /// Finds a tensor, which must have these sizes and lie whole within the file.
    pub(super) fn place(&self, name: &str, sizes: &[usize]) -> Result<Place, LoadError> {
        let entry = (self.tensors.get(name))
            .ok_or_else(|| self.corrupt(format!("it has no tensor {name}")))?;
        let format = types::format(entry.type_number).map_err(|stored| {
            let supported = Format::ALL.map(Format::name).join(", ");
            LoadError::Unsupported(format!(
                "{name} is stored as {stored}, and the types that run are {supported}; choose a \
                 file such as Q8_0, Q5_K_M or Q4_K_M"
            ))
        })?;
        if !(sizes.iter().map(|&size| size as u64)).eq(entry.sizes.iter().copied()) {
            let found = &entry.sizes;
            let problem = format!("{name} has shape {found:?}, but the settings need {sizes:?}");
            return Err(self.corrupt(problem));
        }
        let shape = Shape::of_sizes(format, sizes);
        if !shape.columns.is_multiple_of(format.block_values()) {
            return Err(self.corrupt(format!("a row of {name} is not whole blocks of {format}")));
        }
        let part = self.part(entry.part)?;
        if !entry.offset.is_multiple_of(part.alignment) {
            let problem = format!("{name} is not aligned to {} bytes", part.alignment);
            return Err(LoadError::corrupt(&part.name, problem));
        }
        let start = part.data_start.saturating_add(entry.offset);
        let place = Place::new(entry.part, start, shape);
        if place.end() > part.file_bytes {
            return Err(files::cut_off(&part.name, part.file_bytes, place.end()));
        }
        Ok(place)
    }

    /// Tensors that shared their bytes would let a small file ask for any amount of memory.
    fn check_apart<'a>(&self, places: impl Iterator<Item = &'a Place>) -> Result<(), LoadError> {
        let mut places: Vec<_> = places.collect();
        places.sort_unstable_by_key(|place| (place.file, place.start));
        for (one, next) in places.iter().zip(places.iter().skip(1)) {
            if one.file == next.file && one.end() > next.start {
                let problem = format!("two tensors share byte {}", next.start);
                return Err(LoadError::corrupt(&self.part(one.file)?.name, problem));
            }
        }
        Ok(())
    }

    pub(super) fn unsupported(&self, feature: &str) -> LoadError {
        LoadError::Unsupported(format!(
            "{} has {feature}, which is not supported; choose a model without it",
            self.name
        ))
    }
}
