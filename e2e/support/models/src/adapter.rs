//! Seeded low-rank adapters, saved as PEFT would save them.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value, json};

use crate::weights::{self, Tensors};
use crate::{Dtype, Family, SeededLlama, Shape};

/// Unless it is told otherwise, it has rank 8 on every projection, and changes greedy answers.
#[derive(Debug, Clone)]
#[must_use]
pub struct SeededAdapter {
    /// The base's config.
    base: Value,
    /// What the names of the base's layers start with.
    layers_path: &'static str,
    ranks: Vec<(&'static str, usize)>,
    options: Map<String, Value>,
    seed: u64,
    dtype: Dtype,
}

impl SeededAdapter {
    /// For a [`SeededLlama`] of this shape.
    pub fn new(shape: Shape) -> Self {
        Self::for_config(SeededLlama::new(shape).config())
    }

    pub fn of(family: Family) -> Self {
        match family {
            Family::Gemma3Vision => Self {
                layers_path: "model.language_model.layers",
                ..Self::for_config(family.config()["text_config"].take())
            },
            _ => Self::for_config(family.config()),
        }
    }

    fn for_config(base: Value) -> Self {
        let targets: &[_] = if base["model_type"] == "phi3" {
            &["qkv_proj", "gate_up_proj"]
        } else {
            &["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
        };
        let targets = targets.iter().chain(&["o_proj", "down_proj"]);
        Self {
            base,
            layers_path: "model.layers",
            ranks: targets.map(|&target| (target, 8)).collect(),
            options: Map::new(),
            seed: 0,
            dtype: Dtype::F32,
        }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    /// Adapts only these projections, at these ranks.
    pub fn ranks(self, ranks: &[(&'static str, usize)]) -> Self {
        Self {
            ranks: ranks.to_vec(),
            ..self
        }
    }

    /// Sets fields of its config. Of these, the weights follow only `layers_to_transform`.
    pub fn with(mut self, fields: &Value) -> Self {
        (self.options).extend(fields.as_object().cloned().unwrap_or_default());
        self
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let config = self.config();
        let layers: Option<Vec<usize>> =
            serde_json::from_value(config["layers_to_transform"].clone())?;
        // No model has a seed so high, so no factor repeats a model's values.
        let mut tensors = Tensors::new(self.seed + (1 << 15), self.dtype);
        for layer in layers.unwrap_or_else(|| (0..self.size("num_hidden_layers")).collect()) {
            for &(target, rank) in &self.ranks {
                let (block, [outputs, inputs]) = self.projection(target);
                let module = format!(
                    "base_model.model.{}.{layer}.{block}.{target}",
                    self.layers_path
                );
                tensors.add(format!("{module}.lora_A.weight"), &[rank, inputs], 1.0);
                tensors.add(format!("{module}.lora_B.weight"), &[outputs, rank], 0.25);
            }
        }
        fs::write(folder.join("adapter_config.json"), format!("{config:#}"))?;
        weights::write_shards(&tensors, 1, folder)?;
        let saved = folder.join("adapter_model.safetensors");
        fs::rename(folder.join("model.safetensors"), saved)
    }

    fn config(&self) -> Value {
        let usual = self.ranks[0].1;
        let others = self.ranks.iter().filter(|(_, rank)| *rank != usual);
        let others: Map<_, _> = (others.map(|&(name, rank)| (name.into(), rank.into()))).collect();
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": usual,
            "lora_alpha": 16,
            "lora_dropout": 0.05,
            "bias": "none",
            "init_lora_weights": true,
            "modules_to_save": null,
            "use_dora": false,
            "target_modules": self.ranks.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            "rank_pattern": others,
        });
        for (name, value) in &self.options {
            config[name] = value.clone();
        }
        config
    }

    fn size(&self, field: &str) -> usize {
        serde_json::from_value(self.base[field].clone()).expect("the base states this size")
    }

    /// The block that it is in, and its shape.
    fn projection(&self, target: &str) -> (&'static str, [usize; 2]) {
        let (hidden, inner) = (self.size("hidden_size"), self.size("intermediate_size"));
        let heads = self.size("num_attention_heads");
        let dim = match self.base["head_dim"] {
            Value::Null => hidden / heads,
            _ => self.size("head_dim"),
        };
        let (queries, keys) = (heads * dim, self.size("num_key_value_heads") * dim);
        match target {
            "q_proj" => ("self_attn", [queries, hidden]),
            "k_proj" | "v_proj" => ("self_attn", [keys, hidden]),
            "qkv_proj" => ("self_attn", [queries + 2 * keys, hidden]),
            "o_proj" => ("self_attn", [hidden, queries]),
            "gate_proj" | "up_proj" => ("mlp", [inner, hidden]),
            "gate_up_proj" => ("mlp", [2 * inner, hidden]),
            "down_proj" => ("mlp", [hidden, inner]),
            _ => panic!("no decoder has a {target}"),
        }
    }
}
