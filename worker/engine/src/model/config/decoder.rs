//! A decoder's `config.json`.

use warmset_inference::excerpt;
use warmset_inference::files::CONFIG_FILE;

use super::family::Family;
use super::fields::Fields;
use super::rope::Rotation;
use super::shape::{Activation, Config, DecoderConfig, Heads, LayerConfig, Role, TokenIds};
use crate::LoadError;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

const UNSUPPORTED: [&str; 6] = [
    "attention_bias",
    "mlp_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "per_layer_config",
];

pub(super) fn parse(family: Family, whole: &Fields) -> Result<Config, LoadError> {
    // A model that also reads images keeps its language model's settings apart.
    let text = whole.nested("text_config")?;
    let fields = (text.unwrap_or_else(|| whole.clone())).with_defaults(&family.defaults());
    fields.refuse_any(&UNSUPPORTED)?;
    fields.refuse_other_than("is_causal", &true.into())?;

    let hidden = fields.size("hidden_size", Config::MAX_HIDDEN)?;
    let heads = heads(&fields, hidden)?;
    let rotation = Rotation::read(family, &fields, FULL, heads.dim)?;
    let mut ropes = vec![rotation.rope];
    let (mut sliding_rope, mut embedding_scale, mut query_scale) = (0, 1.0, 1.0);
    if family == Family::Gemma3 {
        let local = Rotation::read_local(&fields, SLIDING, heads.dim)?;
        sliding_rope = ropes.len();
        ropes.push(local.rope);
        embedding_scale = (hidden as f32).sqrt();
        query_scale = (heads.dim as f32 / fields.require_positive("query_pre_attn_scalar")?).sqrt();
    }
    let layer = |window: Option<usize>| LayerConfig {
        window: window.filter(|&window| window < rotation.max_positions),
        rope: Some(window.map_or(0, |_| sliding_rope)),
    };
    let end_tokens = (whole.get("eos_token_id")?).or(fields.get("eos_token_id")?);
    let tied = (whole.get("tie_word_embeddings")?).or(fields.get("tie_word_embeddings")?);
    Ok(Config {
        family,
        hidden,
        intermediate: fields.size("intermediate_size", Config::MAX_INTERMEDIATE)?,
        vocab: fields.size("vocab_size", Config::MAX_VOCAB)?,
        heads,
        max_positions: rotation.max_positions,
        norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
        activation: activation(family, &fields)?,
        embedding_scale,
        ropes,
        layers: windows(family, &fields)?.into_iter().map(layer).collect(),
        role: Role::Decoder(DecoderConfig {
            tied_embeddings: tied.unwrap_or(false),
            end_tokens: end_tokens.map(TokenIds::into_vec).unwrap_or_default(),
            query_scale,
            norm_offset: if family == Family::Gemma3 { 1.0 } else { 0.0 },
            short_context: rotation.short_context,
        }),
    })
}

fn heads(fields: &Fields, hidden: usize) -> Result<Heads, LoadError> {
    let query = fields.size("num_attention_heads", Heads::MAX_QUERY)?;
    let kv = fields.size_or("num_key_value_heads", query, query)?;
    let dim = fields.size_or("head_dim", hidden / query, Heads::MAX_DIM)?;
    Heads { query, kv, dim }.checked(CONFIG_FILE)
}

fn activation(family: Family, fields: &Fields) -> Result<Activation, LoadError> {
    let field = match family {
        Family::Gemma3 => "hidden_activation",
        _ => "hidden_act",
    };
    let name: String = fields.get(field)?.unwrap_or_else(|| "silu".into());
    Activation::named(&name)
        .filter(|&activation| activation != Activation::Gelu)
        .ok_or_else(|| fields.unsupported(&format!("the activation {:?}", excerpt(&name))))
}

/// Each layer's sliding window, if it has one.
fn windows(family: Family, fields: &Fields) -> Result<Vec<Option<usize>>, LoadError> {
    let layers = fields.size("num_hidden_layers", Config::MAX_LAYERS)?;
    let may_slide = match family {
        Family::Llama => false,
        Family::Qwen2 | Family::Qwen3 => fields.is_on("use_sliding_window")?,
        _ => true,
    };
    if !may_slide || fields.get::<usize>("sliding_window")?.is_none() && family != Family::Gemma3 {
        return Ok(vec![None; layers]);
    }
    let window = fields.size("sliding_window", Config::MAX_POSITIONS)?;
    let slides: Vec<bool> = match (fields.get::<Vec<String>>("layer_types")?, family) {
        (Some(types), _) => listed_slides(fields, &types, layers)?,
        (None, Family::Qwen2 | Family::Qwen3) => {
            let first: usize = fields.require("max_window_layers")?;
            (0..layers).map(|layer| layer >= first).collect()
        }
        (None, Family::Gemma3) => {
            let period = fields.size("sliding_window_pattern", Config::MAX_LAYERS)?;
            (1..=layers).map(|layer| layer % period != 0).collect()
        }
        (None, _) => vec![true; layers],
    };
    Ok(slides
        .iter()
        .map(|slides| slides.then_some(window))
        .collect())
}

fn listed_slides(fields: &Fields, types: &[String], layers: usize) -> Result<Vec<bool>, LoadError> {
    if types.len() != layers {
        let problem = format!("layer_types has {} items for {layers} layers", types.len());
        return Err(fields.corrupt(problem));
    }
    let slides = |name: &String| match name.as_str() {
        FULL => Ok(false),
        SLIDING => Ok(true),
        other => Err(fields.unsupported(&format!("a layer of type {:?}", excerpt(other)))),
    };
    types.iter().map(slides).collect()
}
