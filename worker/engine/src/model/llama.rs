//! The Llama architecture, written once for every back end.

use super::config::Config;
use super::weights::{self, Checkpoint, Header, Precision, Tensor};
use crate::backend::{Backend, OpResult, Select};
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    qkv: B::Matrix,
    attention_out: B::Matrix,
    mlp_norm: B::Vector,
    gate_up: B::Matrix,
    down: B::Matrix,
}

pub(super) struct Llama<B: Backend> {
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: B::Vector,
    /// `None` when the embedding serves as the head too.
    head: Option<B::Matrix>,
}

pub(super) struct Buffers<B: Backend> {
    residual: B::Floats,
    normed: B::Operand,
    qkv: B::Floats,
    attended: B::Operand,
    gated: B::Operand,
    pub logits: B::Floats,
}

impl<B: Backend> Llama<B> {
    pub(super) fn forward(
        &self,
        ops: &B,
        batch: &Batch,
        x: &mut Buffers<B>,
        caches: &mut [B::KvCache],
    ) -> OpResult {
        let (rows, all) = (batch.tokens.len(), Select::AllTokens);
        ops.embed(batch, &self.embedding, &mut x.residual)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            ops.rms_norm(
                batch,
                all,
                &x.residual,
                &layer.attention_norm,
                &mut x.normed,
            )?;
            ops.project(rows, &x.normed, &layer.qkv, &mut x.qkv)?;
            ops.attend(batch, &mut x.qkv, cache, &mut x.attended)?;
            ops.project_add(rows, &x.attended, &layer.attention_out, &mut x.residual)?;

            ops.rms_norm(batch, all, &x.residual, &layer.mlp_norm, &mut x.normed)?;
            ops.project_gated(rows, &x.normed, &layer.gate_up, &mut x.gated)?;
            ops.project_add(rows, &x.gated, &layer.down, &mut x.residual)?;
        }
        if batch.outputs.is_empty() {
            return Ok(());
        }
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        ops.rms_norm(
            batch,
            Select::Outputs,
            &x.residual,
            &self.final_norm,
            &mut x.normed,
        )?;
        ops.project(batch.outputs.len(), &x.normed, head, &mut x.logits)
    }

    pub(super) fn load(
        backend: &mut B,
        config: &Config,
        checkpoint: &Checkpoint,
    ) -> Result<Self, LoadError> {
        let source = Source {
            checkpoint,
            precision: precision(config, checkpoint.headers())?,
        };
        let Config {
            hidden,
            intermediate,
            vocab,
            heads,
            ..
        } = *config;
        let embedding = backend.matrix(&[source.matrix(EMBEDDING, vocab, hidden)?])?;
        let mut layers = Vec::new();
        for layer in 0..config.layers {
            let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
            let matrix = |part, rows, columns| source.matrix(&name(part), rows, columns);
            let norm = |part| source.vector(&name(part), hidden);
            layers.push(Layer {
                attention_norm: backend.vector(&norm("input_layernorm")?)?,
                qkv: backend.matrix(&[
                    matrix("self_attn.q_proj", heads.query_width(), hidden)?,
                    matrix("self_attn.k_proj", heads.kv_width(), hidden)?,
                    matrix("self_attn.v_proj", heads.kv_width(), hidden)?,
                ])?,
                attention_out: backend.matrix(&[matrix(
                    "self_attn.o_proj",
                    hidden,
                    heads.query_width(),
                )?])?,
                mlp_norm: backend.vector(&norm("post_attention_layernorm")?)?,
                gate_up: backend.gated_matrix(&[
                    matrix("mlp.gate_proj", intermediate, hidden)?,
                    matrix("mlp.up_proj", intermediate, hidden)?,
                ])?,
                down: backend.matrix(&[matrix("mlp.down_proj", hidden, intermediate)?])?,
            });
        }
        let final_norm = backend.vector(&source.vector("model.norm.weight", hidden)?)?;
        let head = (!config.tied_embeddings)
            .then(|| backend.matrix(&[source.matrix("lm_head.weight", vocab, hidden)?]))
            .transpose()?;
        Ok(Self {
            embedding,
            layers,
            final_norm,
            head,
        })
    }
}

const EMBEDDING: &str = "model.embed_tokens.weight";

/// A checkpoint whose matrices must all have one precision.
struct Source<'a> {
    checkpoint: &'a Checkpoint<'a>,
    precision: Precision,
}

impl Source<'_> {
    fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Tensor<'_>, LoadError> {
        let tensor = self.checkpoint.tensor(name, &[rows, columns])?;
        if tensor.precision != self.precision {
            return Err(LoadError::Unsupported(format!(
                "{name} is {:?} but the embedding is {:?}; save the model in one precision",
                tensor.precision, self.precision
            )));
        }
        Ok(tensor)
    }

    fn vector(&self, name: &str, length: usize) -> Result<Vec<f32>, LoadError> {
        self.checkpoint.tensor(name, &[length])?.to_f32()
    }
}

impl<B: Backend> Buffers<B> {
    pub(super) fn new(
        backend: &mut B,
        config: &Config,
        limits: StepLimits,
    ) -> Result<Self, DeviceError> {
        let StepLimits { tokens, sequences } = limits;
        Ok(Self {
            residual: backend.floats(tokens, config.hidden)?,
            normed: backend.operand(tokens, config.hidden)?,
            qkv: backend.floats(tokens, config.heads.qkv_width())?,
            attended: backend.operand(tokens, config.heads.query_width())?,
            gated: backend.operand(tokens, config.intermediate)?,
            logits: backend.floats(sequences, config.vocab)?,
        })
    }
}

pub(super) fn precision(config: &Config, headers: &[Header]) -> Result<Precision, LoadError> {
    Ok(weights::find(headers, EMBEDDING, &[config.vocab, config.hidden])?.precision)
}
