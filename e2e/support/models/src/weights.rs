//! Random weights, scaled so that every layer matters to the answer.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io, thread};

use half::{bf16, f16};
use safetensors::View;
use serde_json::{Map, json};

use crate::{SeededLlama, Shape};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

/// A tensor whose values are made only when it is written.
struct Tensor {
    shape: Vec<usize>,
    mean: f32,
    deviation: f32,
    dtype: Dtype,
    key: u64,
    /// Its values are those of `bf16`, whatever it is stored as.
    is_coarse: bool,
}

impl Tensor {
    /// Uniform. The generator is spelled out because stored reference answers depend on it.
    fn value(&self, index: usize) -> f32 {
        let z = self
            .key
            .wrapping_add(index as u64)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ (z >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let z = (z ^ (z >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let unit = f32::from((z >> 48) as u16) / 32_768.0 - 1.0;
        let value = self.mean + unit * self.deviation * 3_f32.sqrt();
        if self.is_coarse {
            bf16::from_f32(value).to_f32()
        } else {
            value
        }
    }
}

impl View for &Tensor {
    fn dtype(&self) -> safetensors::Dtype {
        match self.dtype {
            Dtype::Bf16 => safetensors::Dtype::BF16,
            Dtype::F16 => safetensors::Dtype::F16,
            Dtype::F32 => safetensors::Dtype::F32,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = (0..self.shape.iter().product()).map(|index| self.value(index));
        Cow::Owned(match self.dtype {
            Dtype::Bf16 => values
                .flat_map(|v| bf16::from_f32(v).to_le_bytes())
                .collect(),
            Dtype::F16 => values
                .flat_map(|v| f16::from_f32(v).to_le_bytes())
                .collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
        })
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

/// A model's tensors, each seeded by its place in the list.
pub(crate) struct Tensors {
    named: Vec<(String, Tensor)>,
    seed: u64,
    dtype: Dtype,
    is_coarse: bool,
}

impl Tensors {
    pub(crate) fn new(seed: u64, dtype: Dtype) -> Self {
        Self {
            named: Vec::new(),
            seed,
            dtype,
            is_coarse: false,
        }
    }

    /// With the same values in every precision.
    pub(crate) fn coarse(self) -> Self {
        Self {
            is_coarse: true,
            ..self
        }
    }

    /// A matrix's gain is the deviation of its outputs for inputs of deviation 1. A vector's is
    /// its mean.
    #[expect(clippy::cast_precision_loss, reason = "widths are far below 2^24")]
    pub(crate) fn add(&mut self, name: String, shape: &[usize], gain: f32) {
        let (mean, deviation) = match shape {
            [_, inputs] => (0.0, gain / (*inputs as f32).sqrt()),
            _ => (gain, 0.2),
        };
        let tensor = Tensor {
            shape: shape.to_vec(),
            mean,
            deviation,
            dtype: self.dtype,
            key: self.seed << 48 | (self.named.len() as u64 + 1) << 32,
            is_coarse: self.is_coarse,
        };
        self.named.push((name, tensor));
    }
}

fn tensors(model: &SeededLlama) -> Tensors {
    let Shape {
        hidden,
        intermediate,
        vocab,
        ..
    } = model.shape;
    let queries = model.shape.heads * model.shape.head_dim;
    let keys = model.shape.kv_heads * model.shape.head_dim;
    let mut tensors = Tensors::new(model.seed, model.dtype);
    let mut add =
        |name: &str, shape: &[usize], gain| tensors.add(format!("{name}.weight"), shape, gain);
    add("model.embed_tokens", &[vocab, hidden], 2.5);
    for layer in 0..model.shape.layers {
        for (part, shape, gain) in [
            ("input_layernorm", [hidden].as_slice(), 1.0),
            ("self_attn.q_proj", &[queries, hidden], 1.5),
            ("self_attn.k_proj", &[keys, hidden], 1.0),
            ("self_attn.v_proj", &[keys, hidden], 1.0),
            ("self_attn.o_proj", &[hidden, queries], 1.0),
            ("post_attention_layernorm", &[hidden], 1.0),
            ("mlp.gate_proj", &[intermediate, hidden], 1.0),
            ("mlp.up_proj", &[intermediate, hidden], 1.0),
            ("mlp.down_proj", &[hidden, intermediate], 1.5),
        ] {
            add(&format!("model.layers.{layer}.{part}"), shape, gain);
        }
    }
    add("model.norm", &[hidden], 1.0);
    if !model.shape.tied {
        add("lm_head", &[vocab, hidden], 2.5);
    }
    tensors
}

pub(crate) fn write(model: &SeededLlama, folder: &Path) -> io::Result<()> {
    write_shards(&tensors(model), model.shards, folder)
}

pub(crate) fn write_shards(tensors: &Tensors, shards: usize, folder: &Path) -> io::Result<()> {
    let tensors = &tensors.named;
    let file = |shard: usize| match shards {
        1 => "model.safetensors".to_owned(),
        _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
    };
    if shards > 1 {
        let places = tensors.iter().enumerate();
        let map: Map<_, _> = places
            .map(|(at, (name, _))| (name.clone(), file(at % shards).into()))
            .collect();
        let index = json!({"metadata": {}, "weight_map": map});
        fs::write(
            folder.join("model.safetensors.index.json"),
            index.to_string(),
        )?;
    }
    let write_shard = |shard: usize| {
        let mine = tensors.iter().skip(shard).step_by(shards);
        let format = [("format".to_owned(), "pt".to_owned())].into();
        let bytes = safetensors::serialize(mine.map(|(name, tensor)| (name, tensor)), Some(format));
        fs::write(folder.join(file(shard)), bytes.map_err(io::Error::other)?)
    };
    thread::scope(|scope| {
        let writers: Vec<_> = (0..shards)
            .map(|shard| scope.spawn(move || write_shard(shard)))
            .collect();
        writers.into_iter().try_for_each(|writer| {
            writer
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
