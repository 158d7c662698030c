//! A decoder's tensors. Each family is Llama with a few more of them, or with some joined.

use super::builder::{Builder, Name};
use super::tensors::{MatrixId, Stack, VectorId, VectorLayout};
use crate::LoadError;
use crate::model::config::{Config, DecoderConfig, Family};

#[derive(Debug, Clone)]
pub(crate) struct Decoder {
    pub embedding: MatrixId,
    pub layers: Vec<Layer>,
    pub final_norm: VectorId,
    /// The embedding again, if the two are tied.
    pub head: MatrixId,
}

#[derive(Debug, Clone)]
pub(crate) struct Layer {
    pub attention_norm: VectorId,
    pub qkv: MatrixId,
    pub qkv_bias: Option<VectorId>,
    /// For queries, and for keys.
    pub head_norms: Option<[VectorId; 2]>,
    pub attention_out: Output,
    pub mlp_norm: VectorId,
    pub gate_up: MatrixId,
    pub down: Output,
    pub(super) projections: [Vec<Projection>; 4],
}

/// The end of a branch, whose result is added to the residual stream.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Output {
    pub matrix: MatrixId,
    pub norm: Option<VectorId>,
}

/// A linear module of transformers' model, which is some consecutive rows of a matrix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Projection {
    /// The first of its [`Family::spellings`], such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
}

impl Decoder {
    pub(super) fn find(
        config: &Config,
        own: &DecoderConfig,
        builder: &mut Builder,
    ) -> Result<Self, LoadError> {
        let mut finder = Finder {
            config,
            own,
            builder,
        };
        let embedding = finder.table(Name::new("model.embed_tokens", "token_embd"))?;
        let layers = (0..config.layers.len()).map(|number| finder.layer(number));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: finder.norm(&Name::new("model.norm", "output_norm"))?,
            head: if own.tied_embeddings {
                embedding
            } else {
                finder.table(Name::new("lm_head", "output"))?
            },
        })
    }
}

struct Finder<'a, 'b> {
    config: &'a Config,
    own: &'a DecoderConfig,
    builder: &'a mut Builder<'b>,
}

impl Finder<'_, '_> {
    fn layer(&mut self, number: usize) -> Result<Layer, LoadError> {
        let Config {
            family,
            hidden,
            intermediate,
            heads,
            ..
        } = *self.config;
        let layer = Name::new(format!("model.layers.{number}"), format!("blk.{number}"));
        let module =
            |in_safetensors, in_gguf, outputs| (layer.child(in_safetensors, in_gguf), outputs);
        let (qkv, gate_up) = match family {
            Family::Phi3 => (
                vec![module("self_attn.qkv_proj", "attn_qkv", heads.qkv_width())],
                vec![module("mlp.gate_up_proj", "ffn_up", 2 * intermediate)],
            ),
            _ => (
                vec![
                    module("self_attn.q_proj", "attn_q", heads.query_width()),
                    module("self_attn.k_proj", "attn_k", heads.kv_width()),
                    module("self_attn.v_proj", "attn_v", heads.kv_width()),
                ],
                vec![
                    module("mlp.gate_proj", "ffn_gate", intermediate),
                    module("mlp.up_proj", "ffn_up", intermediate),
                ],
            ),
        };
        let out = [module("self_attn.o_proj", "attn_output", hidden)];
        let down = [module("mlp.down_proj", "ffn_down", hidden)];
        // Gemma gives this name to a norm that follows attention within its branch.
        let (mlp_norm, [after_attention, after_mlp]) = match family {
            Family::Gemma3 => (
                "pre_feedforward_layernorm",
                [
                    Some(layer.child("post_attention_layernorm", "post_attention_norm")),
                    Some(layer.child("post_feedforward_layernorm", "post_ffw_norm")),
                ],
            ),
            _ => ("post_attention_layernorm", [None, None]),
        };
        Ok(Layer {
            attention_norm: self.norm(&layer.child("input_layernorm", "attn_norm"))?,
            qkv: self.builder.matrix(&qkv, hidden)?,
            qkv_bias: (family == Family::Qwen2)
                .then(|| self.builder.biases(&qkv))
                .transpose()?,
            head_norms: matches!(family, Family::Qwen3 | Family::Gemma3)
                .then(|| self.head_norms(&layer))
                .transpose()?,
            attention_out: self.output(&out, heads.query_width(), after_attention)?,
            mlp_norm: self.norm(&layer.child(mlp_norm, "ffn_norm"))?,
            gate_up: self.gated(&gate_up)?,
            down: self.output(&down, intermediate, after_mlp)?,
            projections: [
                projections(&qkv, hidden),
                projections(&out, heads.query_width()),
                projections(&gate_up, hidden),
                projections(&down, intermediate),
            ],
        })
    }

    fn table(&mut self, name: Name) -> Result<MatrixId, LoadError> {
        (self.builder).matrix(&[(name, self.config.vocab)], self.config.hidden)
    }

    fn gated(&mut self, modules: &[(Name, usize)]) -> Result<MatrixId, LoadError> {
        let rows = self.config.intermediate;
        let mut parts = self.builder.weights(modules, self.config.hidden)?;
        if let [joined] = parts[..] {
            parts = vec![joined.rows(0..rows), joined.rows(rows..2 * rows)];
        }
        let is_gated = true;
        Ok(self.builder.add_matrix(Stack { parts, is_gated }))
    }

    fn output(
        &mut self,
        module: &[(Name, usize)],
        inputs: usize,
        norm: Option<Name>,
    ) -> Result<Output, LoadError> {
        Ok(Output {
            matrix: self.builder.matrix(module, inputs)?,
            norm: norm.map(|name| self.norm(&name)).transpose()?,
        })
    }

    /// The scale of the queries goes into their norm, so that no back end need know of it.
    fn head_norms(&mut self, layer: &Name) -> Result<[VectorId; 2], LoadError> {
        let dim = self.config.heads.dim;
        let queries = layer.child("self_attn.q_norm", "attn_q_norm");
        let keys = layer.child("self_attn.k_norm", "attn_k_norm");
        Ok([
            self.scaled_norm(&queries, dim, self.own.query_scale)?,
            self.scaled_norm(&keys, dim, 1.0)?,
        ])
    }

    fn norm(&mut self, name: &Name) -> Result<VectorId, LoadError> {
        self.scaled_norm(name, self.config.hidden, 1.0)
    }

    fn scaled_norm(
        &mut self,
        name: &Name,
        width: usize,
        factor: f32,
    ) -> Result<VectorId, LoadError> {
        let stored = VectorLayout::of(vec![self.builder.weight(name, &[width])?]);
        Ok(self.builder.add_vector(VectorLayout {
            offset: self.own.norm_offset,
            factor,
            ..stored
        }))
    }
}

fn projections(modules: &[(Name, usize)], inputs: usize) -> Vec<Projection> {
    let projection = |(name, outputs): &(Name, usize)| Projection {
        name: name.in_safetensors.clone(),
        outputs: *outputs,
        inputs,
    };
    modules.iter().map(projection).collect()
}
