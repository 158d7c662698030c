//! A model's shape and options, and how `config.json` gives them.

mod decoder;
mod encoder;
mod family;
mod fields;
mod modules;
mod rope;
mod shape;
#[cfg(test)]
mod tests;

use serde::de::IgnoredAny;
use warmset_inference::files::{CONFIG_FILE, SINGLE_WEIGHT_FILE, WEIGHT_INDEX_FILE};

use self::fields::Fields;
use crate::LoadError;

pub(crate) use self::family::Family;
pub(crate) use self::fields::within;
pub(crate) use self::rope::Rope;
pub(crate) use self::shape::{
    Activation, Config, DecoderConfig, EncoderConfig, Heads, LayerConfig, Pooling, Role, TokenIds,
    TokenizerOptions,
};

impl Config {
    pub(crate) fn parse(json: &[u8]) -> Result<Self, LoadError> {
        let fields = Fields::parse(CONFIG_FILE, json)?;
        let family = Family::of(&fields)?;
        if fields.get::<IgnoredAny>("quantization_config")?.is_some() {
            return Err(LoadError::Unsupported(
                "quantised safetensors checkpoints are not supported; choose the model's BF16, \
                 F16 or F32 weights, or a GGUF file"
                    .into(),
            ));
        }
        // These send transformers to other files than those that are read here.
        fields.refuse_any(&["configuration_files"])?;
        let weights: Option<String> = fields.get("transformers_weights")?;
        if weights.is_some_and(|name| name != SINGLE_WEIGHT_FILE && name != WEIGHT_INDEX_FILE) {
            return Err(fields.unsupported("transformers_weights"));
        }
        if family.is_encoder() {
            encoder::parse(family, fields)
        } else {
            decoder::parse(family, &fields)
        }
    }
}
