//! An encoder's `config.json`.

use warmset_inference::excerpt;
use warmset_inference::files::CONFIG_FILE;

use super::family::Family;
use super::fields::{Fields, within};
use super::shape::{
    Activation, Config, EncoderConfig, Heads, LayerConfig, Pooling, Role, TokenizerOptions,
};
use crate::LoadError;

/// A step holds a whole text. The longest in use have 8,192 tokens.
const MAX_POSITION_ROWS: usize = 1 << 15;
const MAX_TOKEN_TYPES: usize = 1 << 10;

/// It embeds as sentence-transformers does with a model that has none of its files.
pub(super) fn parse(family: Family, fields: Fields) -> Result<Config, LoadError> {
    let fields = fields.with_defaults(&family.defaults());
    // A model that comes with code of its own may use the same names for other arithmetic.
    fields.refuse_any(&[
        "is_decoder",
        "is_causal",
        "add_cross_attention",
        "per_layer_config",
        "auto_map",
    ])?;
    let positions: Option<String> = fields.get("position_embedding_type")?;
    if let Some(kind) = positions.filter(|kind| kind != "absolute") {
        return Err(fields.unsupported(&format!("positions of type {:?}", excerpt(&kind))));
    }
    let name: String = fields.require("hidden_act")?;
    let activation = Activation::named(&name)
        .filter(|&activation| activation != Activation::Silu)
        .ok_or_else(|| fields.unsupported(&format!("the activation {:?}", excerpt(&name))))?;

    let hidden = fields.size("hidden_size", Config::MAX_HIDDEN)?;
    let query = fields.size("num_attention_heads", Heads::MAX_QUERY)?;
    let dim = within(CONFIG_FILE, "the head size", hidden / query, Heads::MAX_DIM)?;
    let position_rows = fields.size("max_position_embeddings", MAX_POSITION_ROWS)?;
    let first_position_row = match family {
        Family::Roberta => fields.require::<usize>("pad_token_id")?.saturating_add(1),
        _ => 0,
    };
    if first_position_row >= position_rows {
        return Err(fields.corrupt("pad_token_id leaves no position for a text"));
    }
    let layer = LayerConfig {
        window: None,
        rope: None,
    };
    let kv = query;
    Ok(Config {
        family,
        hidden,
        intermediate: fields.size("intermediate_size", Config::MAX_INTERMEDIATE)?,
        vocab: fields.size("vocab_size", Config::MAX_VOCAB)?,
        heads: Heads { query, kv, dim }.checked(CONFIG_FILE)?,
        max_positions: position_rows - first_position_row,
        norm_epsilon: fields.require_positive("layer_norm_eps")?,
        activation,
        embedding_scale: 1.0,
        ropes: Vec::new(),
        layers: vec![layer; fields.size("num_hidden_layers", Config::MAX_LAYERS)?],
        role: Role::Encoder(EncoderConfig {
            position_rows,
            first_position_row,
            token_types: fields.size("type_vocab_size", MAX_TOKEN_TYPES)?,
            pooling: Pooling::Mean,
            normalizes: false,
            lowercases: false,
            prompt: String::new(),
            pools_prompt: true,
            dimensions: hidden,
            tokenizer: TokenizerOptions::default(),
        }),
    })
}
