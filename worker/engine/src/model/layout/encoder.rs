//! The tensors of BERT and its like. They come only from safetensors files.

use super::builder::{Builder, Name};
use super::tensors::{MatrixId, VectorId, VectorLayout};
use crate::LoadError;
use crate::model::config::{Config, EncoderConfig};

/// A layer norm's scale and shift.
pub(crate) type Norm = [VectorId; 2];

#[derive(Debug, Clone)]
pub(crate) struct Encoder {
    pub embedding: MatrixId,
    /// A row for each position, with the embedding of the first type of token added.
    pub positions: VectorId,
    pub embedding_norm: Norm,
    pub layers: Vec<Layer>,
}

#[derive(Debug, Clone)]
pub(crate) struct Layer {
    pub qkv: Linear,
    pub attention_out: Linear,
    pub attention_norm: Norm,
    pub up: Linear,
    pub down: Linear,
    pub mlp_norm: Norm,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Linear {
    pub matrix: MatrixId,
    pub bias: VectorId,
}

impl Encoder {
    pub(super) fn find(
        config: &Config,
        own: &EncoderConfig,
        builder: &mut Builder,
    ) -> Result<Self, LoadError> {
        let hidden = config.hidden;
        let name = |part| Name::new(format!("embeddings.{part}"), "");
        let embedding = builder.matrix(&[(name("word_embeddings"), config.vocab)], hidden)?;
        let positions =
            builder.weight(&name("position_embeddings"), &[own.position_rows, hidden])?;
        let types = builder.weight(&name("token_type_embeddings"), &[own.token_types, hidden])?;
        let used_positions = positions.rows(own.first_position_row..own.position_rows);
        Ok(Self {
            embedding,
            positions: builder.add_vector(VectorLayout {
                added_row: Some(types.rows(0..1)),
                ..VectorLayout::of(vec![used_positions])
            }),
            embedding_norm: norm(builder, name("LayerNorm"), hidden)?,
            layers: (0..config.layers.len())
                .map(|number| layer(config, number, builder))
                .collect::<Result<_, _>>()?,
        })
    }
}

fn layer(config: &Config, number: usize, builder: &mut Builder) -> Result<Layer, LoadError> {
    let (hidden, inner, attended) = (
        config.hidden,
        config.intermediate,
        config.heads.query_width(),
    );
    let name = |part: &str| Name::new(format!("encoder.layer.{number}.{part}"), "");
    let qkv =
        ["query", "key", "value"].map(|part| (name(&format!("attention.self.{part}")), attended));
    Ok(Layer {
        qkv: linear(builder, &qkv, hidden)?,
        attention_out: linear(
            builder,
            &[(name("attention.output.dense"), hidden)],
            attended,
        )?,
        attention_norm: norm(builder, name("attention.output.LayerNorm"), hidden)?,
        up: linear(builder, &[(name("intermediate.dense"), inner)], hidden)?,
        down: linear(builder, &[(name("output.dense"), hidden)], inner)?,
        mlp_norm: norm(builder, name("output.LayerNorm"), hidden)?,
    })
}

fn linear(
    builder: &mut Builder,
    modules: &[(Name, usize)],
    inputs: usize,
) -> Result<Linear, LoadError> {
    Ok(Linear {
        matrix: builder.matrix(modules, inputs)?,
        bias: builder.biases(modules)?,
    })
}

fn norm(builder: &mut Builder, name: Name, width: usize) -> Result<Norm, LoadError> {
    let scale = VectorLayout::of(vec![builder.weight(&name, &[width])?]);
    Ok([builder.add_vector(scale), builder.biases(&[(name, width)])?])
}
