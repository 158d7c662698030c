//! A model's files, and its forward pass.

pub(crate) mod adapter;
mod blend;
mod buffers;
pub(crate) mod config;
mod costs;
mod decoder;
mod encoder;
mod footprint;
pub(crate) mod layout;
mod loaded;
mod quantization;
mod shards;
mod source;
mod store;
mod update;
pub(crate) mod weights;

pub use adapter::{AdapterFootprint, AdapterOutline, adapter_rank, check_adapter};
pub use blend::Blend;
pub(crate) use costs::Costs;
pub use footprint::{Footprint, Outline};
pub(crate) use loaded::Loaded;
pub use quantization::Quantization;
pub use shards::Header;
pub use source::{Source, recommended_sampling};
pub use update::Update;

use self::weights::Checkpoint;
use crate::allowance::Allowance;
use crate::schedule::{Batch, StepLimits};
use crate::{DeviceError, LoadError};

/// Says whether the engine runs the model that a `config.json` describes, before its weights are
/// fetched.
pub fn check_config(config_json: &[u8]) -> Result<(), LoadError> {
    config::Config::parse(config_json).map(drop)
}

/// A model loaded on a device.
pub(crate) trait Model: Send {
    fn limits(&self) -> StepLimits;
    fn resident_bytes(&self) -> usize;
    fn parked_bytes(&self) -> usize;
    fn rest(&mut self);
    fn park(&mut self) -> Result<(), DeviceError>;
    /// This and the next two are for a model at rest. It has no adapter when one is loaded.
    fn load_adapter(
        &mut self,
        adapter: AdapterOutline,
        checkpoint: &Checkpoint,
    ) -> Result<(), LoadError>;
    fn remove_adapter(&mut self);
    /// `newer` has the model's shapes and formats. After a failure the model does not wake.
    fn overwrite(&mut self, newer: &Outline, checkpoint: &Checkpoint) -> Result<(), LoadError>;
    /// Makes the model ready to run, and returns its KV cache's pages. A failure changes nothing.
    fn wake(&mut self, allowance: Allowance) -> Result<usize, DeviceError>;
    /// Starts a decoder's step. A GPU may still be at it when this returns.
    fn forward(&mut self, batch: &Batch) -> Result<(), DeviceError>;
    /// Processes the logits of that step, and draws a token for each of its outputs.
    fn draw(&mut self, batch: &Batch, drawn: &mut [u32]) -> Result<(), DeviceError>;
    /// Runs an encoder's step. `out` gets a row for each span: pooled, but not yet normalised.
    fn embed(&mut self, batch: &Batch, out: &mut [f32]) -> Result<(), DeviceError>;
    /// The logits behind one output of the last step, as its logits processors left them.
    fn logits(&self, output: usize) -> Result<Vec<f32>, DeviceError>;
}
