//! A model on a device, and how much of the device it holds.

use super::adapter::Lora;
use super::buffers::Buffers;
use super::config::Config;
use super::decoder::Pass;
use super::layout::Network;
use super::store::Store;
use super::weights::Checkpoint;
use super::{AdapterOutline, Model, Outline};
use crate::allowance::Allowance;
use crate::backend::{Backend, OpResult};
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

/// What a model needs only while it runs.
struct Workspace<B: Backend> {
    buffers: Buffers<B>,
    caches: Vec<B::KvCache>,
    kv_pages: usize,
    bytes: usize,
}

pub(crate) struct Loaded<B: Backend> {
    backend: B,
    config: Config,
    network: Network,
    store: Store<B>,
    adapter: Option<Lora<B>>,
    /// Its weights are partly one revision's and partly another's.
    is_torn: bool,
    weight_bytes: usize,
    workspace: Option<Workspace<B>>,
}

impl<B: Backend> Loaded<B> {
    /// The model starts at rest.
    pub(crate) fn new(
        mut backend: B,
        outline: &Outline,
        checkpoint: &Checkpoint,
    ) -> Result<Self, LoadError> {
        let store = Store::load(&mut backend, &outline.layout, checkpoint)?;
        backend.rest();
        Ok(Self {
            weight_bytes: backend.bytes_ever_allocated(),
            backend,
            config: outline.config.clone(),
            network: outline.layout.network.clone(),
            store,
            adapter: None,
            is_torn: false,
            workspace: None,
        })
    }

    fn new_workspace(&mut self, allowance: Allowance) -> Result<Workspace<B>, DeviceError> {
        let bytes_before = self.backend.bytes_ever_allocated();
        self.backend.take_scratch(allowance.limits)?;
        let buffers = Buffers::new(&mut self.backend, &self.config, allowance.limits)?;
        if let Some(adapter) = &mut self.adapter {
            adapter.wake(&mut self.backend, allowance.limits)?;
        }
        let kv_pages = match self.config.caches() {
            0 => 0,
            // Where even the least does not fit, asking for it gives the device's own refusal.
            _ => (allowance.most_kv_pages)
                .min(self.backend.kv_pages_available()?)
                .max(allowance.least_kv_pages),
        };
        let caches = (0..self.config.caches()).map(|_| self.backend.kv_cache(kv_pages));
        Ok(Workspace {
            buffers,
            caches: caches.collect::<Result<_, _>>()?,
            kv_pages,
            bytes: self.backend.bytes_ever_allocated() - bytes_before,
        })
    }
}

fn at_rest() -> DeviceError {
    DeviceError::Failed("the model was run while at rest".into())
}

impl<B: Backend> Model for Loaded<B> {
    fn limits(&self) -> StepLimits {
        B::limits(&self.config)
    }

    fn resident_bytes(&self) -> usize {
        let workspace_bytes = self
            .workspace
            .as_ref()
            .map_or(0, |workspace| workspace.bytes);
        let adapter_bytes = self.adapter.as_ref().map_or(0, Lora::weight_bytes);
        self.weight_bytes - self.parked_bytes() + adapter_bytes + workspace_bytes
    }

    fn parked_bytes(&self) -> usize {
        self.backend.parked_bytes()
    }

    fn rest(&mut self) {
        self.backend.rest();
        self.workspace = None;
        self.adapter.iter_mut().for_each(Lora::rest);
    }

    fn park(&mut self) -> OpResult {
        self.rest();
        self.backend.park()
    }

    fn load_adapter(
        &mut self,
        adapter: AdapterOutline,
        checkpoint: &Checkpoint,
    ) -> Result<(), LoadError> {
        let loaded = Lora::load(&mut self.backend, adapter, checkpoint);
        self.backend.rest();
        self.adapter = Some(loaded?);
        Ok(())
    }

    fn remove_adapter(&mut self) {
        self.adapter = None;
    }

    fn overwrite(&mut self, newer: &Outline, checkpoint: &Checkpoint) -> Result<(), LoadError> {
        let outcome = (self.store).overwrite(&mut self.backend, &newer.layout, checkpoint);
        self.backend.rest();
        self.is_torn = outcome.is_err();
        outcome
    }

    fn wake(&mut self, allowance: Allowance) -> Result<usize, DeviceError> {
        if let Some(workspace) = &self.workspace {
            return Ok(workspace.kv_pages);
        }
        if self.is_torn {
            let problem = "an update of the model's weights was cut off; load the model again";
            return Err(DeviceError::Failed(problem.into()));
        }
        let woken = self
            .backend
            .unpark()
            .and_then(|()| self.new_workspace(allowance));
        self.backend.settle(woken.is_ok());
        if woken.is_err() {
            self.adapter.iter_mut().for_each(Lora::rest);
        }
        Ok(self.workspace.insert(woken?).kv_pages)
    }

    fn forward(&mut self, batch: &Batch) -> OpResult {
        let Workspace {
            buffers, caches, ..
        } = self.workspace.as_mut().ok_or_else(at_rest)?;
        let store = &self.store;
        self.backend.run(batch, |ops| match &self.network {
            Network::Decoder(decoder) => {
                let adapter = self.adapter.as_mut();
                let mut pass = Pass {
                    ops,
                    store,
                    adapter,
                    batch,
                };
                pass.run(decoder, &self.config.layers, buffers, caches)
            }
            Network::Encoder(encoder) => encoder.forward(ops, &self.config, store, batch, buffers),
        })
    }

    fn draw(&mut self, batch: &Batch, drawn: &mut [u32]) -> OpResult {
        let logits = &mut self.workspace.as_mut().ok_or_else(at_rest)?.buffers.outputs;
        if !batch.logit_edits.is_empty() {
            self.backend.process_logits(batch, logits)?;
        }
        self.backend.sample(batch, logits, drawn)
    }

    fn embed(&mut self, batch: &Batch, out: &mut [f32]) -> OpResult {
        let no_encoder = || DeviceError::Failed("a decoder was asked to embed".into());
        let pooling = self.config.encoder().ok_or_else(no_encoder)?.pooling;
        self.forward(batch)?;
        let x = &mut self.workspace.as_mut().ok_or_else(at_rest)?.buffers;
        (self.backend).pool(batch, pooling, &x.residual, &mut x.outputs, out)
    }

    fn logits(&self, output: usize) -> Result<Vec<f32>, DeviceError> {
        let logits = &self.workspace.as_ref().ok_or_else(at_rest)?.buffers.outputs;
        let mut row = vec![0.0; self.config.vocab];
        self.backend
            .read_rows(logits, output, &mut row)
            .map(|()| row)
    }
}
