//! A model's shape and options, as a header gives them.

use warmset_inference::excerpt;

use super::GgufHeader;
use super::tokenizer::TOKENS;
use crate::LoadError;
use crate::model::config::{
    Activation, Config, DecoderConfig, Family, Heads, LayerConfig, Role, Rope, within,
};

/// Mistral's files call themselves llama, and have no sliding window.
const ARCHITECTURES: [(&str, Family); 4] = [
    ("llama", Family::Llama),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("gemma3", Family::Gemma3),
];

/// One in so many of Gemma 3's layers attends to everything.
const GEMMA_PERIOD: usize = 6;
/// Gemma 3 27B, whose queries are not scaled by its head size. Its files do not say so.
const GEMMA_27B_LAYERS: usize = 62;

impl GgufHeader {
    pub(super) fn config(&self) -> Result<Config, LoadError> {
        self.check_has_all_parts()?;
        let name: &str = self.require("general.architecture")?;
        let Some(&(architecture, family)) = ARCHITECTURES.iter().find(|known| known.0 == name)
        else {
            return Err(LoadError::Unsupported(format!(
                "the architecture {:?} is not supported in a GGUF file; choose one of {}, or the \
                 model's safetensors weights (see docs/engine.md)",
                excerpt(name),
                ARCHITECTURES.map(|known| known.0).join(", ")
            )));
        };
        if self.get("general.type")? == Some("adapter") {
            return Err(self.unsupported("an adapter in place of weights"));
        }
        let settings = Settings {
            header: self,
            architecture,
        };
        let config = settings.config(family)?;
        match family {
            Family::Gemma3 => settings.of_gemma(config),
            _ => Ok(config),
        }
    }
}

/// The keys that begin with the architecture's name.
struct Settings<'a> {
    header: &'a GgufHeader,
    architecture: &'static str,
}

impl Settings<'_> {
    fn config(&self, family: Family) -> Result<Config, LoadError> {
        let header = self.header;
        if let Some(1_usize..) = header.get(&self.key("expert_count"))? {
            return Err(header.unsupported("a mixture of experts"));
        }
        if header.values.contains_key(&self.key("pooling_type")) {
            return Err(header.unsupported("a decoder that embeds"));
        }
        if header.get(&self.key("attention.causal"))? == Some(false) {
            return Err(header.unsupported("attention that is not causal"));
        }
        let hidden = self.size("embedding_length", None, Config::MAX_HIDDEN)?;
        let heads = self.heads(hidden)?;
        let layer = LayerConfig {
            window: None,
            rope: Some(0),
        };
        let vocab = header.length(TOKENS)?;
        Ok(Config {
            family,
            hidden,
            intermediate: self.size("feed_forward_length", None, Config::MAX_INTERMEDIATE)?,
            vocab: within(&header.name, TOKENS, vocab, Config::MAX_VOCAB)?,
            heads,
            max_positions: self.size("context_length", None, Config::MAX_POSITIONS)?,
            norm_epsilon: self.positive("attention.layer_norm_rms_epsilon", None)?,
            activation: Activation::Silu,
            embedding_scale: 1.0,
            ropes: vec![self.rope(heads.dim)?],
            layers: vec![layer; self.size("block_count", None, Config::MAX_LAYERS)?],
            role: Role::Decoder(DecoderConfig {
                tied_embeddings: !header.tensors.contains_key("output.weight"),
                end_tokens: Vec::new(),
                query_scale: 1.0,
                // The converter has added Gemma's.
                norm_offset: 0.0,
                short_context: None,
            }),
        })
    }

    fn of_gemma(&self, mut config: Config) -> Result<Config, LoadError> {
        let capping: Option<f32> = self.header.get(&self.key("final_logit_softcapping"))?;
        if capping.is_some_and(|cap| cap != 0.0) {
            return Err(self.header.unsupported("final_logit_softcapping"));
        }
        let window = self.size("attention.sliding_window", None, Config::MAX_POSITIONS)?;
        let pattern = "attention.sliding_window_pattern";
        let period = self.size(pattern, Some(GEMMA_PERIOD), Config::MAX_LAYERS)?;
        for (number, layer) in (1..).zip(&mut config.layers) {
            if number % period != 0 {
                (layer.window, layer.rope) = (Some(window), Some(1));
            }
        }
        let local_theta = self.positive("rope.freq_base_swa", Some(Rope::USUAL_THETA))?;
        config
            .ropes
            .push(self.plain_rope(local_theta, config.heads.dim)?);
        config.activation = Activation::GeluTanh;
        config.embedding_scale = (config.hidden as f32).sqrt();
        if let Role::Decoder(decoder) = &mut config.role
            && config.layers.len() == GEMMA_27B_LAYERS
        {
            decoder.query_scale = (config.heads.query_width() as f32 / config.hidden as f32).sqrt();
        }
        Ok(config)
    }

    fn heads(&self, hidden: usize) -> Result<Heads, LoadError> {
        let query = self.size("attention.head_count", None, Heads::MAX_QUERY)?;
        let kv = self.size("attention.head_count_kv", Some(query), query)?;
        let dim = self.size("attention.key_length", Some(hidden / query), Heads::MAX_DIM)?;
        let widths = [
            "attention.value_length",
            "rope.dimension_count",
            "rope.dimension_count_swa",
        ];
        for key in widths.map(|name| self.key(name)) {
            if let Some(other) = self.header.get(&key)?.filter(|&other: &usize| other != dim) {
                let feature = format!("{key} of {other} with heads of {dim}");
                return Err(self.header.unsupported(&feature));
            }
        }
        Heads { query, kv, dim }.checked(&self.header.name)
    }

    fn rope(&self, head_dim: usize) -> Result<Rope, LoadError> {
        let header = self.header;
        let theta = self.positive("rope.freq_base", Some(Rope::USUAL_THETA))?;
        let factor = self.key("rope.scaling.factor");
        let stated: Option<f32> =
            (header.get(&factor)?).or(header.get(&self.key("rope.scale_linear"))?);
        let divisor = match header.get(&self.key("rope.scaling.type"))? {
            Some("none") => 1.0,
            // A factor of zero stands for none.
            None | Some("linear") => stated.filter(|&factor| factor != 0.0).unwrap_or(1.0),
            Some(other) => {
                let feature = format!("RoPE scaling of type {:?}", excerpt(other));
                return Err(header.unsupported(&feature));
            }
        };
        let divisor = self.above_zero(&factor, divisor)?;
        Ok(self.plain_rope(theta, head_dim)?.slowed(|_, _| divisor))
    }

    fn plain_rope(&self, theta: f32, head_dim: usize) -> Result<Rope, LoadError> {
        Ok(Rope {
            magnitude: self.positive("rope.scaling.attn_factor", Some(1.0))?,
            ..Rope::new(theta, head_dim)
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn size(&self, name: &str, usual: Option<usize>, limit: usize) -> Result<usize, LoadError> {
        let key = self.key(name);
        let value =
            (self.header.get(&key)?.or(usual)).map_or_else(|| self.header.require(&key), Ok)?;
        within(&self.header.name, &key, value, limit)
    }

    fn positive(&self, name: &str, usual: Option<f32>) -> Result<f32, LoadError> {
        let key = self.key(name);
        let value =
            (self.header.get(&key)?.or(usual)).map_or_else(|| self.header.require(&key), Ok)?;
        self.above_zero(&key, value)
    }

    fn above_zero(&self, key: &str, value: f32) -> Result<f32, LoadError> {
        let problem = || format!("{key} is {value}, but must be above zero");
        ((value.is_normal() && value > 0.0).then_some(value))
            .ok_or_else(|| self.header.corrupt(problem()))
    }
}
